"""`audit` in the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainvet.commands.audit.run import AuditResult
from trainvet.core.paths import path_text
from trainvet.core.text import listing, rounded, shape_text
from trainvet.loaders.fields import Field
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.loader import draw_about, duration
from trainvet.report.terminal import Line, Terminal, bars
from trainvet.report.tree.cells import fault_spans, figures_of, is_whole_dtype

_MOST_FIELDS = 40
_MOST_CLASSES = 10
_MOST_SHAPES = 4
TITLES = ("", "role", "dtype", "shape", "min", "max", "mean", "std")


def draw(result: AuditResult, terminal: Terminal) -> Iterator[Line]:
    yield from draw_about(result.about, terminal)
    for title, fields in (("samples", result.fields), ("collated", result.batch_fields)):
        if fields:
            yield []
            yield from _table(title, fields, terminal)
    yield []
    for title, text in behaviour(result):
        yield from terminal.wrap(text, 11, lead=[(f"  {title:<9}", "dim")])
    yield from draw_findings(result, terminal)
    yield from draw_verdict(result, terminal)


def behaviour(result: AuditResult) -> Iterator[tuple[str, str]]:
    timing, speeds = result.timing, []
    if timing.samples_per_second:
        speeds.append(f"{float(rounded(timing.samples_per_second, 2)):,.10g} samples/s")
    if timing.first_batch_seconds is not None:
        speeds.append(f"first batch after {duration(timing.first_batch_seconds)}")
    if timing.next_epoch_seconds is not None:
        speeds.append(f"in the next epoch after {duration(timing.next_epoch_seconds)}")
    if speeds:
        yield "speed", ", ".join(speeds)
    if slowest := timing.slowest[:3]:
        slow = (
            f"{s.sample} ({', '.join(filter(None, [duration(s.seconds), s.file]))})"
            for s in slowest
        )
        yield "slowest", ", ".join(slow)
    if result.random_fields is not None:
        names = [path_text(path) or "the sample" for path in result.random_fields]
        yield (
            "random",
            listing(names) or "no field was seen to change when a sample is loaded again",
        )


def cells(field: Field) -> list[str]:
    """As TITLES."""
    extents = [
        shape_text([a if a == b else f"{a}..{b}" for a, b in zip(*ends, strict=True)])
        for _, ends in sorted(field.extents.items())
    ]
    figures: Sequence[str] = [""] * 4
    if field.summary and field.summary.finite:
        figures = figures_of(field.summary, is_whole=is_whole_dtype(field.dtypes[0]))
    role = "" if field.role == "tag" else field.role
    return [
        path_text(field.path) or "(sample)",
        role,
        "|".join(field.dtypes),
        "|".join(extents),
        *figures,
    ]


def details(fields: Sequence[Field], shows_all: bool) -> list[list[str]]:
    """The lines under each field."""
    shapes = _shape_lines(fields)
    return [[*shapes.get(field, ()), *_value_lines(field, shows_all)] for field in fields]


def _shape_lines(fields: Sequence[Field]) -> dict[Field, list[str]]:
    """Siblings whose shapes vary alike, as the columns of one collection do, share a line."""
    alike: dict[tuple[str, str], list[Field]] = {}
    for field in fields:
        if 1 < len(shapes := field.shapes) <= _MOST_SHAPES:
            text = ", ".join(f"{shape_text(shape)} ({n:,})" for shape, n in shapes)
            alike.setdefault((path_text(field.path[:-1]), text), []).append(field)
    lines = {}
    for (_, text), (first, *others) in alike.items():
        names = listing([path_text(other.path[-1:]) for other in others])
        lines[first] = [f"shapes {text}; the same in {names}" if others else f"shapes {text}"]
    return lines


def _value_lines(field: Field, shows_all: bool) -> Iterator[str]:
    channels = field.channels or ()
    if len(channels) > 1 and all(channel.std is not None for channel in channels):
        means = ", ".join(rounded(channel.mean or 0, 4) for channel in channels)
        stds = ", ".join(rounded(channel.std or 0, 4) for channel in channels)
        yield f"by channel: mean ({means}), std ({stds})"
    if classes := field.classes:
        if len(classes) <= _MOST_CLASSES or shows_all:
            yield "classes " + ", ".join(
                f"{label}: {classes[label]:,}" for label in sorted(classes)
            )
        else:
            ranked = sorted(classes, key=lambda label: (-classes[label], label))
            ends = [f"{classes[label]:,} of class {label}" for label in (ranked[0], ranked[-1])]
            yield f"{len(classes):,} classes, from {ends[0]} to {ends[1]}"
    if field.example:
        yield f"such as {field.example[:70]!r}"


def _table(title: str, fields: Sequence[Field], terminal: Terminal) -> Iterator[Line]:
    shown = fields if terminal.shows_all else fields[:_MOST_FIELDS]
    rows = [[(title, "bold"), *((text, "dim") for text in TITLES[1:]), ("", "")]]
    for field in shown:
        name, *rest = cells(field)
        styles = ("dim", "dim", "", "", "", "", "")
        histogram = field.histogram(8)
        chart = (bars(histogram) if histogram and any(histogram) else "", "chart")
        rows.append([(f"  {name}", ""), *zip(rest, styles, strict=True), chart])
    lines = list(terminal.table(rows, right=range(4, 8)))
    for dropped in (8, 1):  # the histogram, then the role, where they do not fit
        if terminal.measure_line(lines[0]) - 2 > terminal.width:
            rows = [row[:dropped] + row[dropped + 1 :] for row in rows]
            lines = list(terminal.table(rows, right=range(len(rows[0]) - 4, len(rows[0]))))
    yield lines[0]
    for field, line, texts in zip(
        shown, lines[1:], details(shown, terminal.shows_all), strict=True
    ):
        yield line
        for text, style in fault_spans(field.summary, "warning") if field.summary else ():
            yield from terminal.wrap(text, 4, style)
        for text in texts:
            yield from terminal.wrap(text, 4, "dim")
    if rest_count := len(fields) - len(shown):
        yield [(f"  … {rest_count:,} more (--all)", "dim")]
