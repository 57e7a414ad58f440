"""An outline as a table that folds. Dotted names fold too, by their modules."""

import math
import os
from collections.abc import Iterator, Sequence
from itertools import groupby

from trainvet.contents.outline import Entry, Outline, summarize_numbers
from trainvet.contents.tensor_table import TensorEntry
from trainvet.core.paths import key_text, path_text
from trainvet.core.text import count, shape_text
from trainvet.report.blocks import Cell, Column, Histogram, Row, Tree, number
from trainvet.report.links import path_key
from trainvet.report.terminal import Terminal
from trainvet.report.tree.cells import description, remark_on, tiny_values_text
from trainvet.report.values import figure_cells, non_finite_cell

_MIN_ENTRIES_NESTED = 40
_MAX_DOTS = 12
_MAX_TEXT_WIDTH = 300
TREE_COLUMNS = (
    Column("name"),
    Column("dtype", is_minor=True),
    Column("shape"),
    Column("device", is_minor=True),
    *(Column(title, True) for title in ("min", "max")),
    *(Column(title, True, True) for title in ("mean", "std")),
    Column("histogram", is_minor=True),
    Column("NaN, Inf"),
)
Named = tuple[str, int]  # a label, and the number of its node
_Placed = tuple[int, str, int | None, int]  # depth, label, node or None for a prefix, and entries
_Content = tuple[Sequence[Cell], str, Sequence[Cell]]  # a row's cells, note and hidden cells


def _first_part(label: str) -> str | None:
    part, _, rest = label.partition(".")
    return part if rest else None


def _nested(named: Sequence[Named], depth: int, dots: int = 0) -> Iterator[_Placed]:
    for prefix, grouped in groupby(named, lambda pair: _first_part(pair[0])):
        run = list(grouped)
        if prefix is None or len(run) < 2 or dots > _MAX_DOTS:
            yield from ((depth, label, node, 1) for label, node in run)
            continue
        # As much as all have in common, where that leaves each of them a name.
        shared = os.path.commonprefix([label[:-1] for label, _ in run])  # noqa: RUF071
        prefix = shared.rpartition(".")[0]
        yield depth, prefix, None, len(run)
        inner = [(label[len(prefix) + 1 :], node) for label, node in run]
        yield from _nested(inner, depth + 1, dots + 1)


def tree_rows(tree: Tree) -> Iterator[Row]:
    outline, severities = tree.outline, tree.outline.severities(tree.findings)
    root = outline[outline.root]
    whole: _Placed = 0, "(the whole)", outline.root, 1
    shows_root = not root.children or root.kind == "object"
    stack = [iter([whole]) if shows_root else _below(outline, root, 0)]
    while stack:
        if (found := next(stack[-1], None)) is None:
            stack.pop()
            continue
        depth, label, node, entries = found
        if node is None:
            yield Row(label, note=count(entries, "entry"), depth=depth)
            continue
        entry, style = outline[node], severities.get(node, "")
        cells, note, hidden = _tensor_row(entry.tensor) if entry.tensor else _value_row(entry)
        yield Row(
            label,
            cells,
            note=note,
            style=style,
            depth=depth,
            full_name=path_text(entry.path) or label,
            hidden_cells=hidden,
            key=path_key(entry.path, tree.batch, tree.stage) if style else None,
        )
        if entry.children:
            stack.append(_below(outline, entry, depth + 1))


def _below(outline: Outline, entry: Entry, depth: int) -> Iterator[_Placed]:
    named = list(zip(map(key_text, outline.keys_in(entry)), entry.children, strict=True))
    if len(named) >= _MIN_ENTRIES_NESTED:
        return _nested(named, depth)
    return ((depth, label, child, 1) for label, child in named)


def _value_row(entry: Entry) -> _Content:
    note = "".join(text for text, _ in description([entry], _MAX_TEXT_WIDTH, Terminal(), ""))
    summary = entry.numbers
    if entry.kind == "value" and isinstance(entry.start[0], float):
        summary = summarize_numbers(entry.values)
    if not (summary and (summary.nan or summary.inf)):
        return (), note, ()
    blanks = [""] * (len(TREE_COLUMNS) - 2)
    return (), note, [*blanks, non_finite_cell(summary)]


def _tensor_row(tensor: TensorEntry) -> _Content:
    measured, size = tensor.measured, math.prod(tensor.shape)
    form: list[Cell] = [tensor.dtype, number(size, shape_text(tensor.shape)), tensor.device]
    values = tensor.unreadable if measured.values is None else tiny_values_text(tensor)
    note = " ".join(filter(None, [values, remark_on(tensor)]))
    if not (summary := measured.summary) or not size:
        return form, note, ()
    figures = figure_cells(summary, tensor.dtype)
    histogram = Histogram(lambda _: measured.histogram, measured.is_sampled)
    statistics = [*figures, histogram if summary.finite else "", non_finite_cell(summary)]
    if values and size == 1 and summary.finite:  # its value says it all
        return form, note, statistics
    return form + statistics, note, ()
