"""An outline as a table that folds. Dotted names fold too, by their modules."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from trainvet.contents.outline import Entry, TensorEntry, summarize_numbers
from trainvet.core.paths import key_text, path_text
from trainvet.core.text import count
from trainvet.report.blocks import Cell, Column, Histogram, Row, Tree, number
from trainvet.report.links import path_key, severities_by_path
from trainvet.report.terminal import Terminal
from trainvet.report.tree.cells import description, tensor_cells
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
Named = tuple[str, Entry]
# A row's depth, its label, and its entry or the number of entries that share this prefix.
_Placed = tuple[int, str, Entry | int]


def _first_part(named: Named) -> str | None:
    return named[0].partition(".")[0] if "." in named[0][:-1] else None


def _nested(named: Sequence[Named], depth: int, dots: int = 0) -> Iterator[_Placed]:
    for prefix, grouped in groupby(named, _first_part):
        run = list(grouped)
        if prefix is None or len(run) < 2 or dots > _MAX_DOTS:
            yield from ((depth, label, entry) for label, entry in run)
            continue
        parts = []
        while prefix is not None:
            parts.append(prefix)
            run = [(label[len(prefix) + 1 :], entry) for label, entry in run]
            starts = set(map(_first_part, run))
            prefix = starts.pop() if len(starts) == 1 else None
        yield depth, ".".join(parts), len(run)
        yield from _nested(run, depth + 1, dots + 1)


def tree_rows(tree: Tree) -> Iterator[Row]:
    root, severities = tree.root, severities_by_path(tree.findings)
    shows_root = not root.children or root.kind == "object"
    stack = [iter([(0, "(the whole)", root)]) if shows_root else _below(root, 0)]
    while stack:
        if (found := next(stack[-1], None)) is None:
            stack.pop()
            continue
        depth, label, entry = found
        if isinstance(entry, int):
            yield Row(label, note=count(entry, "entry"), depth=depth)
            continue
        row = _tensor_row(label, entry.tensor) if entry.tensor else _value_row(label, entry)
        yield row._replace(
            style=severities.get(repr(entry.path), ""),
            depth=depth,
            full_name=path_text(entry.path) or label,
            key=path_key(entry.path, tree.batch, tree.stage),
        )
        if entry.children:
            stack.append(_below(entry, depth + 1))


def _below(entry: Entry, depth: int) -> Iterator[_Placed]:
    named = [(key_text(child.path[-1]), child) for child in entry.children]
    if len(named) >= _MIN_ENTRIES_NESTED:
        return _nested(named, depth)
    return ((depth, label, child) for label, child in named)


def _value_row(label: str, entry: Entry) -> Row:
    note = "".join(text for text, _ in description([entry], _MAX_TEXT_WIDTH, Terminal(), ""))
    summary = entry.numbers
    if entry.kind == "value" and isinstance(entry.values[0], float):
        summary = summarize_numbers(entry.values)
    if not (summary and (summary.nan or summary.inf)):
        return Row(label, note=note)
    blanks = [""] * (len(TREE_COLUMNS) - 2)
    return Row(label, note=note, hidden_cells=[*blanks, non_finite_cell(summary)])


def _tensor_row(label: str, tensor: TensorEntry) -> Row:
    cells, measured, size = tensor_cells([tensor]), tensor.measured, math.prod(tensor.shape)
    form: list[Cell] = [cells.dtype, number(size, cells.shape), cells.device]
    note = " ".join(filter(None, [cells.values[0] if cells.values else "", cells.remark]))
    if not (summary := measured.summary) or not size:
        return Row(label, form, note=note)
    figures = figure_cells(summary, tensor.dtype)
    histogram = Histogram(lambda _: measured.histogram, measured.is_sampled)
    statistics = [*figures, histogram if summary.finite else "", non_finite_cell(summary)]
    if cells.values and size == 1 and summary.finite:  # its value says it all
        return Row(label, form, note=note, hidden_cells=statistics)
    return Row(label, [*form, *statistics], note=note)
