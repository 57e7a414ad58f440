"""Facts and tables as aligned lines, cut to their limit and fitted to the terminal's width."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from trainvet.core.text import listing
from trainvet.report.blocks import Block, Cell, Column, Facts, Histogram, Number, Pair, Row, Table
from trainvet.report.terminal import Line, Terminal, bars, more, with_all_hint

_MAX_LABEL_WIDTH = 60  # of facts
_MIN_CUT_LABEL_WIDTH = 16
_HISTOGRAM_BINS = 8
_INDENT = "  "  # of a table
_MARKERS = {"error": "! ", "good": "* "}
DrawBlocks = Callable[[Iterable[Block], Terminal], Iterator[Line]]  # for a row's details


class _FilledColumn(NamedTuple):
    column: Column
    spans: Line  # the header, then a span for each row
    width: int  # with the gap before it


def draw_facts(facts: Facts, terminal: Terminal, draw_blocks: DrawBlocks) -> Iterator[Line]:
    rows, indent = terminal.first(facts.rows, facts.limit), " " * facts.indent
    widest = max(terminal.measure(row.label) for row in rows)
    width = min(widest, _MAX_LABEL_WIDTH, terminal.width * 3 // 5)
    for row in rows:
        label, text = row.label, _text(row, terminal)
        if len(label) > width and not terminal.shows_all:
            label = "…" + label[terminal.measure("…") - width :]  # a dotted name's end says most
        lead = (f"{indent}{terminal.left(label, width)}  ", facts.label_style)
        if facts.wraps:
            yield from terminal.wrap(text + row.note, facts.indent + width + 2, "", lead)
        else:
            line = [lead, (text, ""), (row.note, "dim")]
            yield line if terminal.shows_all else terminal.fit(line)
        yield from draw_blocks(row.details, terminal)
    if rest := len(facts.rows) - len(rows):
        yield more(rest, facts.noun, facts.indent)


def draw_table(table: Table, terminal: Terminal, draw_blocks: DrawBlocks) -> Iterator[Line]:
    rows = list(terminal.first(table.rows, table.limit))
    beyond = table.rows[len(rows) :] if table.keeps_flagged else ()
    flagged = [row for row in beyond if row.style in ("error", "warning")]
    kept = terminal.first(flagged, table.limit)
    rows += kept
    columns = _filled_columns(table, rows, terminal)
    has_header = any(filled.spans[0][0] for filled in columns)
    header_row = Row(table.columns[0].title if has_header else "", style="dim")
    room, dropped = _fit(table, [header_row, *rows], columns, terminal)
    labels = [_label(table, row, room, terminal) for row in (header_row, *rows)]
    spans = [labels, *(column.spans for column in columns)]
    right = [index for index, filled in enumerate(columns, 1) if filled.column.is_number]
    header, *lines = terminal.align(list(zip(*spans, strict=True)), right)
    if has_header:
        yield header
    for row, line in zip(rows, lines, strict=True):
        has_own_line = table.long_labels == "own line" and terminal.measure(row.label) > room
        if has_own_line:
            yield from terminal.break_lines(_INDENT + row.label, row.style)
        if columns or not has_own_line:
            yield line
        yield from draw_blocks(row.details, terminal)
    if rest := len(table.rows) - len(rows):
        has_no_findings = table.keeps_flagged and len(kept) == len(flagged)
        yield more(rest, indent=len(_INDENT), has_no_findings=has_no_findings)
    if dropped:
        remark = with_all_hint(f"No room for {listing(dropped, 8)}")
        yield from terminal.wrap(f"{remark}.", 0, "dim")


def _filled_columns(table: Table, rows: Sequence[Row], terminal: Terminal) -> list[_FilledColumn]:
    filled = []
    cells = [list(row.cells) or [_text(row, terminal)] for row in rows]
    for index, column in enumerate(table.columns[1:]):
        own = [row[index] if index < len(row) else "" for row in cells]
        spans = [_span(cell, column) for cell in own]
        if terminal.medium in column.media and any(text for text, _ in spans):
            has_title = not any(isinstance(cell, Histogram) for cell in own)
            spans.insert(0, (column.title if has_title else "", "dim"))
            width = 2 + max(terminal.measure(text) for text, _ in spans)
            filled.append(_FilledColumn(column, spans, width))
    return filled


def _fit(
    table: Table, rows: Sequence[Row], columns: list[_FilledColumn], terminal: Terminal
) -> tuple[int, list[str]]:
    """Drop columns that do not fit. Return the labels' room, and the dropped numbers' titles."""

    def room() -> int:
        return terminal.width - len(_INDENT) - sum(filled.width for filled in columns)

    needed = max(terminal.measure(row.label) for row in rows)
    if table.long_labels == "cut" and not terminal.shows_all:  # labels shrink before columns go
        needed = min(needed, max(terminal.width // 3, _MIN_CUT_LABEL_WIDTH))
    dropped: list[str] = []
    for filled in sorted(columns, key=lambda filled: filled.column.drop_order):
        if filled.column.drop_order and room() < needed and not terminal.shows_all:
            columns.remove(filled)
            if filled.column.is_number:
                dropped.insert(0, filled.column.title)
    return room() if table.long_labels == "own line" else max(room(), needed), dropped


def _label(table: Table, row: Row, room: int, terminal: Terminal) -> tuple[str, str]:
    label = row.label
    if terminal.measure(label) > room:
        label = "…" + label[3 - room :] if table.long_labels == "cut" else ""
    indent = _MARKERS.get(row.style, _INDENT) if table.has_markers else _INDENT
    return indent + label, row.style


def _span(cell: Cell, column: Column) -> tuple[str, str]:
    if isinstance(cell, Histogram):
        counts = cell.counts(_HISTOGRAM_BINS)
        return bars(counts) if counts and any(counts) else "", "chart"
    if isinstance(cell, Number):
        return cell.text, cell.style or column.style
    return cell, column.style


def _text(row: Row, terminal: Terminal) -> str:
    if not isinstance(row.text, Pair):
        return row.text
    room = terminal.width if terminal.shows_all else max(terminal.width // 3 - 4, 12)
    return terminal.cut_pair(row.text, room)
