"""The report of `audit`."""

from collections.abc import Iterator, Sequence

from trainvet.commands.audit.gallery import flagged_samples
from trainvet.commands.audit.run import AuditResult
from trainvet.commands.scripts.layout import script_sections
from trainvet.conventions.field_roles import field_text
from trainvet.core.paths import path_text
from trainvet.core.text import listing, rounded, shape_text
from trainvet.loaders.samples.fields import Field
from trainvet.report import blocks
from trainvet.report.blocks import Column, Medium, Paragraph, Report, Row, Section, Table
from trainvet.report.links import path_key, severities_by_path
from trainvet.report.loaders import config_section, duration, loader_facts
from trainvet.report.tokens import total_blocks
from trainvet.report.values import FIGURES, figure_cells, non_finite_cell, non_finite_text

_MAX_FIELDS = 40
_MAX_CLASSES = 10
_MAX_CLASS_BARS = 300
_MAX_SHAPES = 4
_COLUMNS = (
    Column("field"),
    Column("role", is_minor=True, drop_order=2, style="dim"),
    Column("kind", is_minor=True, style="dim"),
    Column("dtype", is_minor=True, style="dim"),
    Column("shape"),
    *(Column(title, True, title in ("mean", "std")) for title in FIGURES),
    Column("histogram", is_minor=True, drop_order=1),
    Column("NaN, Inf", media=Medium.PAGE),
)


def layout(result: AuditResult) -> Report:
    note = "loaded again, so an augmentation may differ"
    timing = blocks.Facts(list(_speed_and_randomness(result)), label_style="dim", wraps=True)
    sections = [
        Section("samples to look at", flagged_samples(result), note, Medium.PAGE),
        Section("fields", [_table(result.fields, result)]),
        Section("distributions", _distributions(result.fields), media=Medium.PAGE),
        Section("after collating", [_table(result.batch_fields, result)]),
        Section("tokens", total_blocks(result.tokens, result.tokenizer)),
        Section("speed and randomness", [timing], has_text_title=False, key=("code", "slow-start")),
        *script_sections(result),
        config_section(result.description),
    ]
    return Report(result.description.target, [loader_facts(result.description)], sections)


def _speed_and_randomness(result: AuditResult) -> Iterator[Row]:
    timing, speeds = result.timing, []
    if timing.samples_per_second:
        speeds.append(f"{float(rounded(timing.samples_per_second, 2)):,.10g} samples/s")
    if timing.first_batch_seconds is not None:
        speeds.append(f"first batch after {duration(timing.first_batch_seconds)}")
    if timing.next_epoch_seconds is not None:
        speeds.append(f"in the next epoch after {duration(timing.next_epoch_seconds)}")
    if speeds:
        yield Row("speed", text=", ".join(speeds))
    if slowest := [
        f"sample {slow.sample} ({', '.join(filter(None, [duration(slow.seconds), slow.file]))})"
        for slow in timing.slowest[:3]
    ]:
        yield Row("slowest", text=", ".join(slowest))
    if result.random_fields is not None:
        names = [field_text(path) or "the sample" for path in result.random_fields]
        none = "no field was seen to change when a sample is loaded again"
        yield Row("random", text=listing(names) or none)


def _table(fields: Sequence[Field], result: AuditResult) -> Table:
    severities, shapes = severities_by_path(result.findings), _shape_lines(fields)
    rows = [
        Row(
            path_text(field.path) or "(sample)",
            _cells(field),
            style=severities.get(repr(field.path), ""),
            details=_details(field, shapes.get(field)),
            key=path_key(field.path),
        )
        for field in fields
    ]
    return Table(_COLUMNS, rows, _MAX_FIELDS, long_labels="overflow")


def _cells(field: Field) -> Iterator[blocks.Cell]:
    yield "" if field.role == "tag" else field.role
    yield field.kind or ""
    yield "|".join(field.dtypes)
    yield "|".join(
        shape_text([a if a == b else f"{a}..{b}" for a, b in zip(*ends, strict=True)])
        for _, ends in sorted(field.shape_ranges.items())
    )
    yield from figure_cells(field.summary, next(iter(field.dtypes), ""))
    yield blocks.Histogram(field.histogram, is_sampled=True)
    yield non_finite_cell(field.summary)


def _shape_lines(fields: Sequence[Field]) -> dict[Field, str]:
    """Sibling fields whose shapes vary together, like the columns of a table, share a line."""
    siblings: dict[tuple[str, str], list[Field]] = {}
    for field in fields:
        if 1 < len(shapes := field.shapes) <= _MAX_SHAPES:
            text = ", ".join(f"{shape_text(shape)} ({n:,})" for shape, n in shapes)
            siblings.setdefault((path_text(field.path[:-1]), text), []).append(field)
    lines = {}
    for (_, text), (first, *others) in siblings.items():
        names = listing([path_text(other.path[-1:]) for other in others])
        lines[first] = f"shapes {text}; the same in {names}" if others else f"shapes {text}"
    return lines


def _details(field: Field, shapes: str | None) -> Iterator[blocks.Block]:
    def line(text: str) -> Paragraph:
        return Paragraph(text, "dim", 4)

    if non_finite := non_finite_text(field.summary):
        yield blocks.Only(Medium.TEXT, [Paragraph(non_finite, "warning", 4)])
    if shapes:
        yield line(shapes)
    if field.box_format:
        yield line(f"read as {field.box_format}")
    channels = field.channels or ()
    if len(channels) > 1 and all(channel.std is not None for channel in channels):
        means = ", ".join(rounded(channel.mean or 0, 4) for channel in channels)
        stds = ", ".join(rounded(channel.std or 0, 4) for channel in channels)
        yield line(f"by channel: mean ({means}), std ({stds})")
    if classes := field.classes:
        counts = ", ".join(f"{label}: {classes[label]:,}" for label in sorted(classes))
        lists_each = Medium.ANY if len(classes) <= _MAX_CLASSES else Medium.FULL_TEXT
        yield blocks.Only(lists_each, [line(f"classes {counts}")])
        ranked = sorted(classes, key=lambda label: (-classes[label], label))
        ends = " to ".join(f"{classes[c]:,} of class {c}" for c in (ranked[0], ranked[-1]))
        yield blocks.Only(~lists_each, [line(f"{len(classes):,} classes, from {ends}")])
    if field.example:
        yield line(f"such as {field.example[:70]!r}")


def _distributions(fields: Sequence[Field]) -> Iterator[blocks.Charts]:
    yield blocks.Charts([chart for field in fields if (chart := _distribution(field))])


def _distribution(field: Field) -> blocks.Bars | None:
    name, classes = field_text(field.path) or "the sample", field.classes
    if classes and max(classes) - min(classes) < _MAX_CLASS_BARS:
        labels = range(min(classes), max(classes) + 1)
        heights = [classes[label] for label in labels]
        tips = [f"class {label}: {classes[label]:,}" for label in labels]
        low, high = labels[0] - 0.5, labels[-1] + 0.5
        title = f"{name}: count by class"
        return blocks.Bars(title, "class", low, high, heights, tips, is_integer=True)
    if field.summary and (counts := field.histogram()) and any(counts):
        shares = [100 * n / sum(counts) for n in counts]
        tips = [f"{rounded(share, 2)}%" for share in shares]
        title = f"{name}: % of values{', from a sample' if field.summary.level > 0 else ''}"
        return blocks.Bars(title, "value", field.summary.min, field.summary.max, shares, tips)
    return None
