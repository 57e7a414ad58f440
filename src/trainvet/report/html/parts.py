"""A report's blocks as the parts that the template draws, with ids for findings to link to."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from trainvet.core.text import count, printable
from trainvet.findings import Finding
from trainvet.report import blocks
from trainvet.report.blocks import Block, Medium, Paragraph, Report, Row, Table, blocks_for
from trainvet.report.html.charts import plot
from trainvet.report.links import keys_of, path_key
from trainvet.report.terminal import Terminal
from trainvet.report.tree.html import TREE_COLUMNS, tree_rows

_MAX_CHARTS = 24
_ROWS_PER_BATCH = 1000  # A table takes far less memory as JSON than as objects.
_MAX_VALUE_WIDTH = 600
_HISTOGRAM_BINS = _HISTOGRAM_HEIGHT = 16


class Part(NamedTuple):
    kind: Literal["paragraph", "facts", "footnotes", "table", "charts", "pictures", "tokens"]
    data: Any
    id: str = ""


class Page:
    def __init__(self, report: Report) -> None:
        self._ids: dict[Hashable, str] = {}
        self._linked_parts = 0
        self.summary = self._parts(report.summary)
        self.sections: list[dict[str, Any]] = []
        for section in report.sections:
            if Medium.PAGE not in section.media or not (parts := self._parts(section.blocks)):
                continue
            if not (title := section.title):
                self.summary += parts
                continue
            if not section.title_is_name:
                title = title[0].upper() + title[1:]
            id = f"s{len(self.sections)}"
            self._ids.setdefault(section.key, id)
            self.sections.append({"id": id, "title": title, "note": section.note, "parts": parts})

    def link(self, finding: Finding) -> str | None:
        """Return the id of what a finding is about, or None if the page does not show it."""
        return next((self._ids[key] for key in keys_of(finding) if key in self._ids), None)

    def _parts(self, content: Iterable[Block]) -> list[Part]:
        return [part for block in blocks_for(Medium.PAGE, content) for part in self._convert(block)]

    def _convert(self, block: Block) -> Iterator[Part]:
        match block:
            case Paragraph():
                yield Part("paragraph", block)
            case blocks.Omitted(shown, total, noun):
                yield Part("paragraph", Paragraph(f"Showing {shown:,} of {count(total, noun)}."))
            case blocks.Names():
                keys = [path_key(path) for path in block.paths] or [None] * len(block.names)
                rows = [Row(name, key=key) for name, key in zip(block.names, keys, strict=True)]
                yield from self._table([blocks.Column("name")], rows)
            case blocks.Facts() | Table() if not any(column.title for column in block.columns):
                yield Part("facts", list(_pairs(block.rows)))
            case blocks.Facts() | Table():
                yield from self._table(block.columns, block.rows)
            case blocks.Tree():
                yield from self._table(TREE_COLUMNS, tree_rows(block))
            case blocks.Charts():
                plots = [plot(chart, block.is_large) for chart in block.charts[:_MAX_CHARTS]]
                yield Part("charts", plots)
                yield from self._parts([blocks.Omitted(len(plots), len(block.charts), "chart")])
            case blocks.Pictures():
                yield Part("pictures", block, self._new_id(block.keys))
            case blocks.Tokens():
                yield Part("tokens", block)
                yield from self._parts([blocks.Omitted(len(block.rows), block.total, "row")])

    def _table(self, columns: Sequence[blocks.Column], rows: Iterable[Row]) -> Iterator[Part]:
        """Yield a table as the JSON from which the script draws it, and then its footnotes."""
        id, footnotes = self._new_id(), list[tuple[str, str]]()
        numbered, batches = enumerate(_with_details(rows, footnotes)), []
        while batch := list(islice(numbered, _ROWS_PER_BATCH)):
            batches.append(_script_json([_row_data(row) for _, row in batch]))
            for index, row in batch:
                if row.key is not None:
                    self._ids.setdefault(row.key, f"{id}-{index}")
        header = [(printable(c.title), c.is_number, c.is_minor) for c in columns]
        yield Part("table", [_script_json(header), *batches], id)
        yield Part("footnotes", footnotes)

    def _new_id(self, keys: Sequence[Hashable] = ()) -> str:
        """Return an id for a table or for pictures, and note the ids of its panels."""
        id = f"t{self._linked_parts}"
        self._linked_parts += 1
        for index, key in enumerate(keys):
            self._ids.setdefault(key, f"{id}-{index}")
        return id


def _with_details(rows: Iterable[Row], footnotes: list[tuple[str, str]]) -> Iterator[Row]:
    """Yield each row and the names under it, and add its paragraphs to the footnotes."""
    for row in rows:
        yield row
        for detail in blocks_for(Medium.PAGE, row.details) if row.details else ():
            if isinstance(detail, Paragraph):
                footnotes.append((row.label, detail.text))
            elif isinstance(detail, blocks.Names):
                yield from (Row(name, depth=row.depth + 1) for name in detail.names)


def _script_json(value: object) -> str:
    """Return JSON that is safe inside a script element, as the template's `tojson` would."""
    from jinja2.utils import htmlsafe_json_dumps

    return htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False)


def _pairs(rows: Iterable[Row]) -> Iterator[tuple[str, str]]:
    for row in rows:
        cells = [cell.text if isinstance(cell, blocks.Number) else str(cell) for cell in row.cells]
        yield row.label, _text(row) or ", ".join(map(str.strip, cells))
        for detail in blocks_for(Medium.PAGE, row.details):
            if isinstance(detail, blocks.Facts):
                yield from _pairs(detail.rows)
            elif isinstance(detail, Paragraph):
                yield "", detail.text
            elif isinstance(detail, blocks.Names):
                yield "", ", ".join(detail.names)


def _row_data(row: Row) -> list[Any]:
    """Return the list that `rowOf` in page.js reads, without the empty fields at its end."""
    cells = list(map(_cell, row.cells))
    path = "" if row.full_name == row.label else printable(row.full_name)
    note, hidden = printable(row.note if cells else _text(row)), list(map(_cell, row.hidden_cells))
    data = [printable(row.label), row.depth, path, cells, row.style, note, hidden]
    while len(data) > 1 and not data[-1]:
        data.pop()
    return data


def _text(row: Row) -> str:
    if isinstance(row.text, blocks.Pair):
        return Terminal().cut_pair(row.text, _MAX_VALUE_WIDTH) + row.note
    return row.text + row.note


def _cell(cell: blocks.Cell) -> Any:
    """A number becomes a list of its text, its value and its share, if it has one."""
    if isinstance(cell, str):
        return cell and printable(cell)
    if isinstance(cell, blocks.Number):
        # NaN and Inf sort to the far end, where one looks for trouble.
        data = printable(cell.text), cell.value if abs(cell.value) < 1e308 else 1.7e308
        return data if cell.share is None else (*data, round(cell.share, 3))
    counts = cell.counts(_HISTOGRAM_BINS)
    if not (counts and (top := max(counts))):
        return ""
    bins = [math.ceil(_HISTOGRAM_HEIGHT * n / top) for n in counts]
    return {"bins": bins, "sampled": True} if cell.is_sampled else {"bins": bins}
