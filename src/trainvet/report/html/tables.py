"""Tables as the JSON from which the page's script draws the rows that are in view."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from trainvet.report import blocks
from trainvet.report.blocks import Medium, Paragraph, Row, blocks_for
from trainvet.report.terminal import Terminal

_HISTOGRAM_BINS = _HISTOGRAM_HEIGHT = 16
_MAX_VALUE_WIDTH = 600
# Control characters and changes of writing direction become escapes, as in the terminal.
visible = Terminal().safe


class TableData:
    def __init__(self, columns: Sequence[blocks.Column], rows: Iterable[Row]) -> None:
        self.columns = [[visible(c.title), c.is_number, c.is_minor] for c in columns]
        self.rows: list[dict[str, Any]] = []
        self.keys: list[Hashable] = []  # for each row
        self.footnotes: list[tuple[str, str]] = []  # a row's label, and a paragraph about it
        for row in rows:
            self._add(row)

    def _add(self, row: Row) -> None:
        cells = [_cell(cell) for cell in row.cells]
        optional = {
            "cells": cells,
            "depth": row.depth,
            "path": "" if row.full_name == row.label else visible(row.full_name),
            "note": visible(row.note if cells else text_of(row)),
            "mark": row.style,
        }
        self.rows.append({"label": visible(row.label), **{k: v for k, v in optional.items() if v}})
        self.keys.append(row.key)
        if row.details:
            self._add_details(row)

    def _add_details(self, row: Row) -> None:
        for detail in blocks_for(Medium.PAGE, row.details):
            if isinstance(detail, Paragraph):
                self.footnotes.append((row.label, detail.text))
            elif isinstance(detail, blocks.Names):
                for name in detail.names:
                    self._add(Row(name, depth=row.depth + 1))


def text_of(row: Row) -> str:
    if isinstance(row.text, blocks.Pair):
        return Terminal().cut_pair(row.text, _MAX_VALUE_WIDTH) + row.note
    return row.text + row.note


def _cell(cell: blocks.Cell) -> Any:
    if isinstance(cell, blocks.Number):
        # NaN and Inf sort to the far end, where one looks for trouble.
        value = cell.value
        is_finite = abs(value) < 1e308 if isinstance(value, int) else math.isfinite(value)
        data = {"text": visible(cell.text), "value": value if is_finite else 1.7e308}
        return data if cell.share is None else {**data, "share": round(cell.share, 3)}
    if isinstance(cell, blocks.Histogram):
        counts = cell.counts(_HISTOGRAM_BINS)
        if not (counts and (top := max(counts))):
            return ""
        bins = [math.ceil(_HISTOGRAM_HEIGHT * n / top) for n in counts]
        return {"bins": bins, "sampled": cell.is_sampled}
    return visible(cell)
