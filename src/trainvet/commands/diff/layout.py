"""The report of `diff`."""

import math
from collections.abc import Iterator, Sequence

from trainvet.commands.diff.run import Change, DiffResult, Unequal
from trainvet.core.paths import key_text, path_text
from trainvet.core.text import count, listing, natural_key, rounded, shape_text
from trainvet.core.tree import Path
from trainvet.report import blocks
from trainvet.report.blocks import Column, Medium, Paragraph, Report, Row, Section, Table, number
from trainvet.report.links import path_key
from trainvet.report.values import path_label, value_text

_MAX_ROWS = 25
_MAX_STATE_ROWS = 4
_MAX_UNCHANGED_ROWS = 8
_MAX_BARS = 400
_MAX_LAYERS_WITHOUT_CHART = 30
_CHANGE_COLUMNS = (
    Column("tensor"),
    Column("max abs", True),
    Column("rel L2", True),
    Column("cosine", True, is_minor=True),
    Column("NaN/Inf", True, style="error"),
)


def layout(result: DiffResult) -> Report:
    a, b = (file or "a live object" for file in (result.a, result.b))
    title = " → ".join(file.rstrip("/").rpartition("/")[2] for file in (a, b))
    summary = [Paragraph(text, "bold", overflow="break") for text in (f"A  {a}", f"B  {b}")]
    summary += map(Paragraph, _how_matched(result))
    return Report(title, summary, _sections(result), has_text_title=False)


def _how_matched(result: DiffResult) -> Iterator[str]:
    if result.weights:
        a, b = (f"at {path_text(path)}" if path else "at the top" for path in result.weights)
        yield f"The weights are {a} in A, and {b} in B."
    for rename in result.renames:
        prefixes = ((rename.strip, "A"), (rename.add, "B"))
        parts = [f"the prefix {prefix!r} in {side}" for prefix, side in prefixes if prefix]
        if rename.inner:
            parts.append(f"{listing([repr(wrapper) for wrapper in rename.inner])} within them")
        yield f"Names were matched without {' and '.join(parts)}."


def _sections(result: DiffResult) -> Iterator[Section]:
    weights = [change for change in result.changed if repr(change.path) not in result.states]
    states = [change for change in result.changed if repr(change.path) in result.states]
    note = "the largest relative change of each layer's tensors"
    yield Section("change by layer", _by_layer(weights, result), note, Medium.PAGE)
    for what, changes, limit in (
        ("changed", weights, _MAX_ROWS),
        ("of optimizer state changed", states, _MAX_STATE_ROWS if weights else _MAX_ROWS),
    ):
        title = f"{count(len(changes), 'tensor')} {what}, the most first"
        yield Section(title, [Table(_CHANGE_COLUMNS, _change_rows(changes, result), limit)])
    for title, entries, describe in (
        ("other dtype or shape", result.mismatched, _dtypes_and_shapes),
        ("other values", result.values, _two_values),
    ):
        rows = [Row(path_label(e.path), text=describe(e), key=path_key(e.path)) for e in entries]
        yield Section(title, [Table([Column("path"), Column("")], rows, _MAX_ROWS)])
    for side, paths in (("A", result.only_a), ("B", result.only_b)):
        yield Section(f"{len(paths):,} only in {side}", _names(paths, _MAX_ROWS))
    yield Section(
        f"{count(result.identical, 'tensor')} {result.sameness}",
        _names(result.unchanged, _MAX_UNCHANGED_ROWS),
        media=Medium.ANY if result.differs else Medium.PAGE,
    )


def _names(paths: Sequence[Path], limit: int) -> Iterator[blocks.Names]:
    yield blocks.Names([path_label(path) for path in paths], limit, folds=True, paths=paths)


def _change_rows(changes: Sequence[Change], result: DiffResult) -> list[Row]:
    top = max((c.rel_l2 for c in changes if c.rel_l2 and math.isfinite(c.rel_l2)), default=1)
    rows = []
    for change in changes:
        path, parameter = change.path, result.states.get(repr(change.path))
        name = f"{key_text(path[-1])} of {parameter}" if parameter else path_label(path)
        style = "error" if change.non_finite else ""
        rows.append(Row(name, _change_cells(change, top), style=style, key=path_key(path)))
    return rows


def _change_cells(change: Change, top: float) -> Iterator[blocks.Cell]:
    yield number(change.max_abs, digits=3)
    yield "" if change.rel_l2 is None else _bar(change.rel_l2, top)
    yield number(change.cosine, digits=6)
    yield number(change.non_finite or None)


def _bar(value: float, top: float) -> blocks.Number:
    return blocks.Number(rounded(value, 3), value, share=value / top if math.isfinite(value) else 0)


def _dtypes_and_shapes(entry: Unequal) -> str | blocks.Pair:
    return " → ".join(f"{side['dtype']} {shape_text(side['shape'])}" for side in (entry.a, entry.b))


def _two_values(entry: Unequal) -> str | blocks.Pair:
    """Return both values, with enough digits to tell them apart."""
    digits = 17 if value_text(entry.a) == value_text(entry.b) else 6
    return blocks.Pair(value_text(entry.a, digits), value_text(entry.b, digits))


def _by_layer(changes: Sequence[Change], result: DiffResult) -> Iterator[blocks.Block]:
    def layer(path: Path) -> str:
        return path_text(path).rpartition(".")[0] or path_text(path)

    largest: dict[str, float] = {}
    for change in changes:
        if change.rel_l2 is not None and math.isfinite(change.rel_l2):
            largest[layer(change.path)] = max(largest.get(layer(change.path), 0), change.rel_l2)
    if not any(largest.values()):
        return
    # Unchanged layers of the same model are listed too, to show which ones were frozen.
    parents = {change.path[:-1] for change in changes}
    largest = {layer(path): 0.0 for path in result.unchanged if path[:-1] in parents} | largest
    names, top = sorted(largest, key=natural_key), max(largest.values())
    if len(names) > _MAX_LAYERS_WITHOUT_CHART:
        step = math.ceil(len(names) / _MAX_BARS)
        intervals = (names[start : start + step] for start in range(0, len(names), step))
        peaks = [max(interval, key=largest.__getitem__) for interval in intervals]
        heights = [largest[name] for name in peaks]
        tips = [f"{name}: {rounded(largest[name])}" for name in peaks]
        chart = blocks.Bars("relative L2", "layer, by name", 0, len(names), heights, tips)
        yield blocks.Charts([chart])
    rows = [Row(name or "(the whole)", [_bar(largest[name], top)]) for name in names]
    yield Table([Column("layer"), Column("relative L2", True)], rows)
