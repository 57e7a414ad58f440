"""The report of `diff`."""

import math
from collections.abc import Iterable, Iterator, Sequence

from trainvet.commands.diff.differences import Change, Differences, Mismatch, PairedTensors, Unequal
from trainvet.commands.diff.layers import LayerChange, changes_by_layer
from trainvet.commands.diff.result import DiffResult
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, rounded, shape_text
from trainvet.core.tree import Path
from trainvet.report import blocks
from trainvet.report.blocks import Column, Medium, Paragraph, Report, Row, Section, Table, number
from trainvet.report.lazy import Mapped
from trainvet.report.links import path_key
from trainvet.report.values import path_label, value_text
from trainvet.stats.pairs.difference import NON_FINITE, SUM_AA

_MAX_ROWS = 25
_MAX_LESSER_ROWS = 4
_MAX_UNCHANGED_ROWS = 8
_MAX_BARS = 400
_MAX_LAYERS_WITHOUT_CHART = 30
_NON_FINITE_COLUMN = Column("NaN/Inf", True, style="error")
_CHANGE_COLUMNS = (
    Column("tensor"),
    Column("max abs", True),
    Column("rel L2", True),
    Column("cosine", True, is_minor=True),
    _NON_FINITE_COLUMN,
)
_LAYER_COLUMNS = (Column("layer"), Column("rel L2", True), _NON_FINITE_COLUMN)
_FROM_ZERO = blocks.Number("from 0", math.inf, share=0)
_TITLES = {
    "non-finite": "{} changed to or from NaN or Inf",
    "parameter": "{} changed, the most first",
    "from zero": "{} changed from all zero, the most first",
    "other": "{} changed besides the parameters, such as buffers",
    "optimizer": "{} of optimizer state changed, the most first",
}


def layout(result: DiffResult) -> Report:
    a, b = (file or "a live object" for file in (result.a, result.b))
    title = " → ".join(file.rstrip("/").rpartition("/")[2] for file in (a, b))
    summary = [Paragraph(text, "bold", overflow="break") for text in (f"A  {a}", f"B  {b}")]
    summary += map(Paragraph, _how_matched(result))
    if names := [path_label(result.tensors.paths[n]) for n in result.tensors.non_finite_in_both]:
        text = f"A and B have the same NaN or Inf in {count(len(names), 'tensor')}"
        summary.append(Paragraph(f"{text}, which counts as equal: {listing(names, 3)}.", "warning"))
    return Report(title, summary, _sections(result), has_text_title=False)


def _how_matched(result: DiffResult) -> Iterator[str]:
    if result.merge:
        yield f"B is compared with A plus the adapter {result.merge.adapter or 'given'}."
    if result.effects:
        layers = count(len(result.effects), "adapted layer")
        yield f"Compared by their effect, scaling × B @ A, each as one tensor: {layers}."
    if result.scaled:
        yield f"The FP8 scales of {count(len(result.scaled), 'tensor')} were applied."
    if result.casts:
        yield f"Equal but for a cast to another dtype: {count(len(result.casts), 'tensor')}."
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
    found, note = result.reported, "the largest relative change of each layer's parameters"
    yield Section("change by layer", _by_layer(found), note, Medium.PAGE)
    groups = _groups(found.tensors)
    limit = most = _rows_of_a_long_section(found, groups)
    for group, numbers in groups.items():
        title = _TITLES[group].format(count(len(numbers), "tensor"))
        yield Section(title, [Table(_CHANGE_COLUMNS, _change_rows(numbers, found.tensors), limit)])
        if numbers and group != "non-finite":
            limit = _MAX_LESSER_ROWS
    for title, rows in (
        ("other dtype or shape", Mapped(_mismatch_row, found.mismatches)),
        ("other values", Mapped(_value_row, found.values)),
    ):
        yield Section(title, [Table([Column("path"), Column("")], rows, most)])
    for side, paths in (("A", found.only_a), ("B", found.only_b)):
        yield Section(f"{len(paths):,} only in {side}", _names(paths, most))
    yield Section(
        f"{count(found.identical, 'tensor')} {result.sameness}",
        _names(found.unchanged, min(most, _MAX_UNCHANGED_ROWS)),
        media=Medium.ANY if found.differs and not result.merge else Medium.PAGE,
    )


def _groups(tensors: PairedTensors) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {group: [] for group in _TITLES}
    non_finite, norms = tensors.figures.column(NON_FINITE), tensors.figures.column(SUM_AA)
    for n in tensors.changed:
        group: str = "non-finite" if non_finite[n] else tensors.roles[n].kind
        is_from_zero = group == "parameter" and not norms[n] and tensors.change(n).is_from_zero
        groups["from zero" if is_from_zero else group].append(n)
    return groups


def _rows_of_a_long_section(found: Differences, groups: dict[str, list[int]]) -> int:
    """The sections that are too long to show share one screen."""
    non_finite, *changes = groups.values()
    first = next(filter(None, changes), ())
    lists = non_finite, first, found.mismatches, found.values, found.only_a, found.only_b
    long = sum(len(entries) > _MAX_ROWS + 1 for entries in lists)
    return max(_MAX_ROWS // max(long, 1), _MAX_LESSER_ROWS)


def _names(paths: Sequence[Path], limit: int) -> Iterator[blocks.Names]:
    yield blocks.Names([path_label(path) for path in paths], limit, folds=True, paths=paths)


def _change_rows(numbers: Sequence[int], tensors: PairedTensors) -> Sequence[Row]:
    rel_l2s = tensors.figures.rel_l2s() if numbers else ()
    top = _largest(rel_l2s[n] for n in numbers if not tensors.roles[n].is_counter)

    def row(n: int) -> Row:
        change, role, path = tensors.change(n), tensors.roles[n], tensors.paths[n]
        cells = [number(change.max_abs, digits=3)] if role.is_counter else _cells(change, top)
        style = "error" if change.non_finite else ""
        return Row(role.label(path) or path_label(path), cells, style=style, key=path_key(path))

    return Mapped(row, numbers)


def _cells(change: Change, top: float) -> Iterator[blocks.Cell]:
    yield number(change.max_abs, digits=3)
    yield _FROM_ZERO if change.is_from_zero else _bar(change.rel_l2, top)
    yield number(change.cosine, digits=6)
    yield number(change.non_finite or None)


def _largest(values: Iterable[float | None]) -> float:
    return max((value for value in values if value and math.isfinite(value)), default=1)


def _bar(value: float | None, top: float) -> blocks.Cell:
    if value is None:
        return ""
    return blocks.Number(rounded(value, 3), value, share=value / top if math.isfinite(value) else 0)


def _mismatch_row(entry: Mismatch) -> Row:
    a, b = shape_text(entry.shape_a), shape_text(entry.shape_b)
    text = f"{entry.dtype_a} {a} → {entry.dtype_b} {b}"
    return Row(path_label(entry.path), text=text, key=path_key(entry.path))


def _value_row(entry: Unequal) -> Row:
    """Show both values, with enough digits to tell them apart."""
    digits = 17 if value_text(entry.a) == value_text(entry.b) else 6
    text = blocks.Pair(value_text(entry.a, digits), value_text(entry.b, digits))
    return Row(path_label(entry.path), text=text, key=path_key(entry.path))


def _by_layer(found: Differences) -> Iterator[blocks.Block]:
    layers = changes_by_layer(found)
    if len(layers) > _MAX_LAYERS_WITHOUT_CHART:
        yield blocks.Charts([_layer_chart(layers)])
    top = _largest(layer.rel_l2 for layer in layers)
    yield Table(_LAYER_COLUMNS, Mapped(lambda layer: _layer_row(layer, top), layers))


def _layer_row(layer: LayerChange, top: float) -> Row:
    change, note = _bar(layer.rel_l2, top), ""
    if layer.rel_l2 is not None:
        note = f"and {count(layer.from_zero, 'tensor')} from 0" if layer.from_zero else ""
    elif layer.from_zero:
        change = _FROM_ZERO
    elif layer.non_finite:
        change = blocks.Number("nan", math.nan, share=0)
    elif not layer.unmeasured:
        change, note = _bar(0, top), "only buffers changed" if layer.buffers else ""
    notes = (
        note,
        f"{count(layer.unmeasured, 'tensor')} not compared" if layer.unmeasured else "",
        "NaN or Inf in both" if layer.has_old_non_finite else "",
    )
    cells = [change, number(layer.non_finite or None)]
    style = "error" if layer.non_finite else "warning" if layer.has_old_non_finite else ""
    return Row(layer.name or "(the whole)", cells, note=", ".join(filter(None, notes)), style=style)


def _layer_chart(layers: Sequence[LayerChange]) -> blocks.Bars:
    def bar(layer: LayerChange) -> tuple[float, str]:
        if layer.non_finite or layer.has_old_non_finite:
            return math.nan, f"{layer.name}: NaN or Inf"
        if layer.from_zero and layer.rel_l2 is None:
            return math.inf, f"{layer.name}: from 0"
        return layer.rel_l2 or 0, f"{layer.name}: {rounded(layer.rel_l2 or 0)}"

    step = math.ceil(len(layers) / _MAX_BARS)
    intervals = (map(bar, layers[start : start + step]) for start in range(0, len(layers), step))
    peaks = (max(bars, key=lambda bar: (math.isnan(bar[0]), bar[0])) for bars in intervals)
    heights, tips = zip(*peaks, strict=True)
    keys = ((math.isnan, "A cross marks NaN or Inf."), (math.isinf, "A pale bar was all zero."))
    caption = " ".join(text for applies, text in keys if any(map(applies, heights)))
    return blocks.Bars("rel L2", "layer, by name", 0, len(layers), heights, tips, caption=caption)
