"""The tree as aligned lines.

To fit a narrow terminal it drops, in this order: a device column that never varies, long dtype
names, and the repeating of dotted prefixes. A name is never cut.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from trainvet.contents.outline import Outline
from trainvet.findings import Finding
from trainvet.report.terminal import Line, Terminal, with_all_hint
from trainvet.report.tree.cells import SAMPLED, TensorCells, description, tensor_cells
from trainvet.report.tree.folding import TreeRow, rows_of
from trainvet.report.values import FIGURES

_TITLES = ("dtype", "shape", "device", *FIGURES)
_MIN_LABEL_WIDTH = 12
_MAX_LABEL_WIDTH = 90
_MAX_COLUMN_WIDTH = 20  # a rare wider cell shifts only its own line
_REASON_WIDTH = 36  # of why a tensor is damaged
_FOLDED_NOTE = "×N: that many entries alike, with their figures taken together; --all unfolds."
_PREFIX = re.compile(r"(\{[^}]*\}|[^.])+\.(?=.)")


@dataclass(frozen=True, slots=True)
class _Widths:
    label: int
    columns: tuple[int, ...]  # a width for each of _TITLES, or 0 to leave it out
    histogram: int
    gap: int
    short_dtypes: bool

    @property
    def cells(self) -> int:
        return sum(width + self.gap for width in self.columns if width) + self.histogram


def draw_tree(outline: Outline, findings: Sequence[Finding], terminal: Terminal) -> Iterator[Line]:
    styles = outline.severities(findings)
    rows = rows_of(outline, styles, terminal)
    of_tensors = [row.members for row in rows if row.members and not outline.other(row.members[0])]
    cells = {members[0]: tensor_cells(outline.tensors, members) for members in of_tensors}
    layout = _fit(rows, list(cells.values()), terminal)
    rows = list(_with_prefix_headings(outline, rows, layout.label, terminal))
    widths = (terminal.measure(_label(row, terminal)) for row in rows if row.members)
    layout = replace(layout, label=max((w for w in widths if w <= layout.label), default=0))
    if cells:
        titles = TensorCells(*_TITLES[:3], figures=_TITLES[3:])
        line = _tensor_line(titles, layout, terminal)
        yield [(" " * layout.label + "".join(text for text, _ in line), "dim")]
    for row in rows:
        if row.members:
            own, style = cells.get(row.members[0]), styles.get(row.members[0], "")
            yield from _draw_row(outline, row, own, style, layout, terminal)
        else:
            remark = row.remark and with_all_hint(f"… {row.remark}")
            yield from terminal.break_lines(_label(row, terminal) + remark, "dim" if remark else "")

    notes = []
    if any(row.repeats > 1 for row in rows):
        notes.append(_FOLDED_NOTE)
    if any(entry.histogram.endswith(SAMPLED) for entry in cells.values()):
        notes.append(f"{SAMPLED} marks a histogram from a sample; the figures cover every value.")
    if notes:
        yield []
    for note in notes:
        yield from terminal.wrap(note, 0, "dim")


def _label(row: TreeRow, terminal: Terminal) -> str:
    indent = min(2 * max(row.depth, 0), terminal.width // 3)
    return " " * indent + row.label + (f" ×{row.repeats:,}" if row.repeats > 1 else "")


def _short_dtype(dtype: str) -> str:
    return re.sub(r"^(b?f)loat|^(u)int|^(i)nt|^(c)omplex", lambda m: m[m.lastindex or 0], dtype)


def _fit(rows: list[TreeRow], cells: list[TensorCells], terminal: Terminal) -> _Widths:
    labels = [terminal.measure(_label(row, terminal)) for row in rows if row.members]
    wanted = min(max(labels, default=0), _MAX_LABEL_WIDTH)
    if not cells:
        return _Widths(min(wanted, terminal.width // 2), (), 0, 2, False)

    def widest(texts: list[str], title: str) -> int:
        widths = (n for n in map(terminal.measure, set(texts)) if n <= _MAX_COLUMN_WIDTH)
        return max([len(title), *widths]) if texts else 0

    with_figures = [entry.figures for entry in cells if entry.figures]
    figures = [widest([entry[n] for entry in with_figures], _TITLES[3 + n]) for n in range(4)]
    shape = widest([entry.shape for entry in cells], "shape")
    devices = list({entry.device for entry in cells})
    dtypes = list({entry.dtype for entry in cells})
    histogram = max(len(entry.histogram) for entry in cells)
    if not with_figures and any(entry.values and entry.values[1] == "error" for entry in cells):
        histogram = _REASON_WIDTH  # There are no figures whose room the reason could take.
    non_finite = max(terminal.measure(entry.non_finite) for entry in cells)
    for gap, short_dtypes, shows_device, spare in (
        (2, False, True, non_finite and non_finite + 2),
        (1, False, True, non_finite and non_finite + 1),
        (1, False, True, 0),
        (1, False, False, 0),
        (1, True, False, 0),
    ):
        dtype = widest([_short_dtype(name) if short_dtypes else name for name in dtypes], "dtype")
        device = widest(devices, "device") if shows_device or len(devices) > 1 else 0
        columns = (dtype, shape, device, *figures)
        layout = _Widths(wanted, columns, histogram and histogram + gap - 1, gap, short_dtypes)
        if wanted + layout.cells + spare <= terminal.width:
            return layout
    if terminal.width - layout.cells < _MIN_LABEL_WIDTH:
        layout = replace(layout, histogram=0)
    return replace(layout, label=min(wanted, max(terminal.width - layout.cells, 0)))


def _with_prefix_headings(
    outline: Outline, rows: Sequence[TreeRow], width: int, terminal: Terminal
) -> Iterator[TreeRow]:
    """Where dotted names are too long, make their common prefix a heading."""

    def start(row: TreeRow) -> tuple[int, str]:
        is_leaf = row.members and not outline.children_of(row.members[0])
        match = _PREFIX.match(row.label[:300]) if is_leaf and row.depth < 50 else None
        return row.depth, match[0] if match else ""

    for (depth, prefix), grouped in groupby(rows, start):
        run = list(grouped)
        widths = (terminal.measure(_label(row, terminal)) for row in run)
        if not prefix or len(run) < 2 or max(widths) <= width:
            yield from run
            continue
        heading = ""
        while prefix:
            heading += prefix
            run = [replace(row, label=row.label[len(prefix) :]) for row in run]
            starts = {start(row)[1] for row in run}
            prefix = starts.pop() if len(starts) == 1 else ""
        # A count that is the same for all belongs to the heading, if its numbers are there.
        has_own_numbers = any("{" in row.label for row in run)
        is_shared = len({row.repeats for row in run}) == 1 and not has_own_numbers
        yield TreeRow(depth, heading, (), run[0].repeats if is_shared else 1)
        inner = [replace(r, depth=depth + 1, repeats=1 if is_shared else r.repeats) for r in run]
        yield from _with_prefix_headings(outline, inner, width, terminal)


def _draw_row(
    outline: Outline,
    row: TreeRow,
    cells: TensorCells | None,
    style: str,
    layout: _Widths,
    terminal: Terminal,
) -> Iterator[Line]:
    label = _label(row, terminal)
    label_style = style or ("bold" if outline.children_of(row.members[0]) else "")
    start = max(terminal.measure(label), layout.label)
    # A long name shifts its line if there is room, and otherwise gets a line to itself.
    figures = _tensor_line(cells, layout, terminal) if cells else [(" " * 24, "")]
    if start > layout.label and start + terminal.measure_line(figures) > terminal.width:
        yield from terminal.break_lines(label, label_style)
        label, start = "", layout.label
    line = [(terminal.left(label, start), label_style)]
    if cells:
        yield from _with_extras(line + figures, cells, style, layout, terminal)
        return
    members = [outline[number] for number in row.members]
    if row.depth < 0:  # the whole source is one value, or an object of this class
        yield terminal.fit(description(members, terminal.width, terminal, style))
        return
    room = terminal.width - start - layout.gap
    rest = description(members, room, terminal, style)
    if parameter := _parameter_of(outline, row):
        rest = [(f"state of {parameter}", "dim")]
    yield terminal.fit([*line, (" " * layout.gap, ""), *rest])


def _parameter_of(outline: Outline, row: TreeRow) -> str | None:
    """Return the parameter whose optimizer state this row holds, if any."""
    first = outline[row.members[0]]
    if len(row.members) > 1 or first.path[-2:-1] != ("state",):
        return None
    tensors = (outline[child].tensor for child in first.children)
    parameter = next((tensor.parameter for tensor in tensors if tensor), None)
    return None if parameter == first.path[-1] else parameter


def _tensor_line(cells: TensorCells, layout: _Widths, terminal: Terminal) -> Line:
    gap = " " * layout.gap
    dtype = _short_dtype(cells.dtype) if layout.short_dtypes else cells.dtype
    spans = ((dtype, "dim"), (cells.shape, ""), (cells.device, "dim"))
    columns = zip(spans, layout.columns, strict=False)
    line = [(gap + terminal.left(text, width), style) for (text, style), width in columns if width]
    if cells.values:
        text, style = cells.values
        room = terminal.width - layout.label - terminal.measure_line(line) - layout.gap
        room = min(room, max(sum(layout.columns[3:]) + 3 * layout.gap + layout.histogram, 40))
        if not cells.figures or terminal.measure(text) <= room:
            return [*line, (gap + text, style)]
    figures = zip(cells.figures, layout.columns[3:], strict=False)
    line.append(("".join([gap + text.rjust(width) for text, width in figures if width]), ""))
    if layout.histogram and cells.figures:
        line.append(((" " * (layout.gap - 1) + cells.histogram).ljust(layout.histogram), "chart"))
    return line


def _with_extras(
    line: Line, cells: TensorCells, style: str, layout: _Widths, terminal: Terminal
) -> Iterator[Line]:
    """NaN counts and remarks follow the figures, or take a line of their own."""
    if not (cells.non_finite or cells.remark):
        yield terminal.fit(line)
        return
    spans = ((cells.non_finite, style), (cells.remark, "dim"))
    extras = [(" " * layout.gap + text, own_style) for text, own_style in spans if text]
    # A count of NaN is worth more than the histogram, and takes its place if that is enough.
    for kept in (line, line[:-1] if cells.non_finite and line[-1][1] == "chart" else line):
        if terminal.measure_line([*kept, *extras]) <= terminal.width:
            yield terminal.fit([*kept, *extras])
            return
    yield terminal.fit(line)
    indent = max(0, min(layout.label, terminal.width - terminal.measure_line(extras)))
    yield terminal.fit([(" " * indent, ""), *extras])
