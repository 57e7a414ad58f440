"""A long series as a chart of a few rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainvet.core.text import rounded
from trainvet.report.terminal import BARS, Line, Terminal

_ROWS = 6
_MOST_COLUMNS = 72


def draw_chart(values: Sequence[float], unit: str, terminal: Terminal) -> Iterator[Line]:
    """From 0 up. Where a column's values go both up and down, their range is shaded."""
    top = max(values)
    labels = {_ROWS - 1: rounded(top), 0: "0"}
    margin = max(map(len, labels.values()))
    width = min(_MOST_COLUMNS, terminal.width - margin - 4)
    width -= width % len(values) if len(values) < width else 0
    columns = [_column(values, place, width, top) for place in range(width)]
    shade = "░" if terminal.unicode else ":"
    for row in reversed(range(_ROWS)):
        cells = "".join(
            shade if low < row + 0.5 < high else _bar(low - row, is_floor=row == 0)
            for low, high in columns
        )
        yield [(f"  {labels.get(row, ''):>{margin}} ", "dim"), (cells, "chart")]
    end = f"{unit} {len(values) - 1:,}"
    yield [(f"  {'':{margin}} 0{end:>{width - 1}}", "dim")]


def _column(values: Sequence[float], place: int, width: int, top: float) -> tuple[float, float]:
    """Its solid height and its shaded height, in rows."""
    start = place * len(values) // width
    part = list(values[start : max((place + 1) * len(values) // width, start + 1)])
    low, high, mean = (_ROWS * v / top for v in (min(part), max(part), sum(part) / len(part)))
    is_one_way = sorted(part) in (part, part[::-1])
    return (mean, mean) if is_one_way or high - low < 1 else (low, high)


def _bar(height: float, *, is_floor: bool) -> str:
    """Only a value of 0 leaves the lowest row blank."""
    eighths = min(max(round(height * len(BARS)), int(is_floor and height > 0)), len(BARS))
    return BARS[eighths - 1] if eighths else " "
