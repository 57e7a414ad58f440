"""The tree as aligned lines.

To fit a narrow terminal it drops, in this order: a device column that never varies, long dtype
names, and the repeating of dotted prefixes. A name is never cut.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from trainvet.contents.outline import Entry
from trainvet.findings import Finding
from trainvet.report.links import severities_by_path
from trainvet.report.terminal import Line, Terminal, with_all_hint
from trainvet.report.tree.cells import SAMPLED, TensorCells, description, tensor_cells
from trainvet.report.tree.folding import TreeRow, rows_of
from trainvet.report.values import FIGURES

_TITLES = ("dtype", "shape", "device", *FIGURES)
_MIN_LABEL_WIDTH = 12
_MAX_LABEL_WIDTH = 90
_MAX_COLUMN_WIDTH = 20  # a rare wider cell shifts only its own line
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


def draw_tree(root: Entry, findings: Sequence[Finding], terminal: Terminal) -> Iterator[Line]:
    severities = severities_by_path(findings)
    styles: dict[int, str] = {}
    if severities:
        styles = {id(e): found for e in root.preorder() if (found := severities.get(repr(e.path)))}
    rows = list(rows_of(root, styles, terminal.shows_all))
    cells = {
        id(row.members): tensor_cells(tensors)
        for row in rows
        if (tensors := [member.tensor for member in row.members if member.tensor])
    }
    layout = _fit(rows, list(cells.values()), terminal)
    rows = list(_with_prefix_headings(rows, layout.label, terminal))
    widths = (terminal.measure(_label(row, terminal)) for row in rows if row.members)
    layout = replace(layout, label=max((w for w in widths if w <= layout.label), default=0))
    if cells:
        titles = TensorCells(*_TITLES[:3], figures=_TITLES[3:])
        line = _tensor_line(titles, layout, terminal)
        yield [(" " * layout.label + "".join(text for text, _ in line), "dim")]
    for row in rows:
        style = styles.get(id(row.members[0]), "") if row.members else ""
        yield from _draw_row(row, cells.get(id(row.members)), style, layout, terminal)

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
    rows: Sequence[TreeRow], width: int, terminal: Terminal
) -> Iterator[TreeRow]:
    """Where dotted names are too long, make their common prefix a heading."""

    def start(row: TreeRow) -> tuple[int, str]:
        is_leaf = row.members and not row.members[0].children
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
        yield from _with_prefix_headings(inner, width, terminal)


def _draw_row(
    row: TreeRow, cells: TensorCells | None, style: str, layout: _Widths, terminal: Terminal
) -> Iterator[Line]:
    label = _label(row, terminal)
    is_container = bool(row.members and row.members[0].children)
    label_style = style or ("bold" if is_container else "")
    if not row.members:
        remark = row.remark and with_all_hint(f"… {row.remark}")
        yield from terminal.break_lines(label + remark, "dim" if remark else "")
        return
    start = max(terminal.measure(label), layout.label)
    # A long name shifts its line if there is room, and otherwise gets a line to itself.
    needed = terminal.measure_line(_tensor_line(cells, layout, terminal)) if cells else 24
    if start > layout.label and start + needed > terminal.width:
        yield from terminal.break_lines(label, label_style)
        label, start = "", layout.label
    if row.depth < 0 and not cells:  # the whole source is one value, or an object of this class
        yield terminal.fit(description(row.members, terminal.width, terminal, style))
        return
    line = [(terminal.left(label, start), label_style)]
    if cells:
        yield from _with_extras(line, cells, style, layout, terminal)
        return
    room = terminal.width - start - layout.gap
    rest = description(row.members, room, terminal, style)
    if parameter := _parameter_of(row):
        rest = [(f"state of {parameter}", "dim")]
    yield terminal.fit([*line, (" " * layout.gap, ""), *rest])


def _parameter_of(row: TreeRow) -> str | None:
    """Return the parameter whose optimizer state this row holds, if any."""
    first = row.members[0]
    if len(row.members) > 1 or first.path[-2:-1] != ("state",):
        return None
    parameter = next((child.tensor.parameter for child in first.children if child.tensor), None)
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
    line += [(gap + terminal.right(text, width), "") for text, width in figures if width]
    if layout.histogram and cells.figures:
        line.append(((" " * (layout.gap - 1) + cells.histogram).ljust(layout.histogram), "chart"))
    return line


def _with_extras(
    label: Line, cells: TensorCells, style: str, layout: _Widths, terminal: Terminal
) -> Iterator[Line]:
    """NaN counts and remarks follow the figures, or take a line of their own."""
    spans = ((cells.non_finite, style), (cells.remark, "dim"))
    extras = [(" " * layout.gap + text, own_style) for text, own_style in spans if text]
    line = [*label, *_tensor_line(cells, layout, terminal)]
    # A count of NaN is worth more than the histogram, and takes its place if that is enough.
    for kept in (line, line[:-1] if cells.non_finite and line[-1][1] == "chart" else line):
        if not extras or terminal.measure_line([*kept, *extras]) <= terminal.width:
            yield terminal.fit([*kept, *extras])
            return
    yield terminal.fit(line)
    indent = max(0, min(layout.label, terminal.width - terminal.measure_line(extras)))
    yield terminal.fit([(" " * indent, ""), *extras])
