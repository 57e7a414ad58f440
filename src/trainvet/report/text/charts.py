"""Curves as sparklines, or as charts of a few rows."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from trainvet.core.text import rounded
from trainvet.report.blocks import Charts, Curve
from trainvet.report.scales import Scale, scale_for
from trainvet.report.terminal import BARS, Line, Terminal, more
from trainvet.stats.curves.curve_shapes import is_finite, typical

_ROWS = 6
_MAX_COLUMNS = 72
_MAX_SPARKLINE_WIDTH = 30
_STEP_LINE_WIDTH = 36
_MARKS = {"good": "*", "error": "!"}  # as in a table


def draw_charts(block: Charts, terminal: Terminal) -> Iterator[Line]:
    curves = [c for c in block.charts if isinstance(c, Curve) and terminal.medium in c.media]
    if not block.is_large:
        curves = [curve for curve in curves if len(curve.ys) > 1]
    shown = terminal.first(curves, block.limit)
    if block.is_large:
        for index, curve in enumerate(shown):
            if index:
                yield []
            yield from _large_chart(curve, terminal)
    else:
        lines = [_sparkline(curve) for curve in shown if not curve.is_by_step]
        lines += _step_lines([curve for curve in shown if curve.is_by_step])
        yield from map(terminal.fit, terminal.align(lines))
    if rest := len(curves) - len(shown):
        yield more(rest, "curve", indent=0 if block.is_large else 2)


def _sparkline(curve: Curve) -> Line:
    """A long series shows the value of each interval that stands out most. `!` is NaN or Inf."""
    values = curve.ys
    width = min(len(values), _MAX_SPARKLINE_WIDTH)
    usual = typical(values, 0, len(values))
    edges = [n * len(values) // width for n in range(width + 1)]
    shown = [
        max(values[start:end], key=lambda y: abs(y - usual) if math.isfinite(y) else math.inf)
        for start, end in pairwise(edges)
    ]
    ends = f"{rounded(values[0], 4)} → {rounded(values[-1], 4)}"
    return [(f"  {curve.title}", ""), (_bars(shown, scale_for(shown)), "chart"), (ends, "")]


def _step_lines(curves: list[Curve]) -> Iterator[Line]:
    """The lines share their columns, so that the events and the checkpoints line up."""
    for curve in curves:
        group = [curve, *curve.others]
        span = _span(group if curve.others else [c for c in curves if _share_axis(c, curve)])
        columns = [_column_peaks(each, span) for each in group]
        scale = scale_for([y for own in columns for y in own if y is not None])
        if curve.others:
            yield [(f"  {curve.title}", ""), (_axis_text(span), "dim"), (curve.x_title, "dim")]
        for each, peaks in zip(group, columns, strict=True):
            title = f"    {each.label}" if curve.others else f"  {curve.title}"
            yield [(title, ""), (_bars(peaks, scale), "chart"), (_ends(each), "")]
    if curves and not curves[0].others:
        yield from _marker_lines([curve for curve in curves if _share_axis(curve, curves[0])])


def _span(curves: list[Curve]) -> tuple[float, float]:
    ends = [x or 0 for curve in curves if curve.xs for x in (curve.xs[0], curve.xs[-1])]
    return min(ends, default=0), max(ends, default=0)


def _share_axis(a: Curve, b: Curve) -> bool:
    """TensorBoard calls every axis a step, although one may count epochs."""
    low, high = sorted(_span([curve])[1] for curve in (a, b))
    return a.x_title == b.x_title and high <= 2 * abs(low)


def _column_of(x: float | None, span: tuple[float, float]) -> int:
    share = ((x or 0) - span[0]) / ((span[1] - span[0]) or 1)
    return round(min(max(share, 0), 1) * (_STEP_LINE_WIDTH - 1))


def _column_peaks(curve: Curve, span: tuple[float, float]) -> list[float | None]:
    """Return the highest value of each column's steps. One without any repeats the last value."""
    values: dict[int, list[float]] = {}
    for x, y in zip(curve.xs or (), curve.ys, strict=True):
        values.setdefault(_column_of(x, span), []).append(y)
    peaks: list[float | None] = []
    last = None
    for column in range(max(values) + 1):
        own = values.get(column)
        peaks.append(last if own is None else max(own) if is_finite(own) else math.nan)
        last = own[-1] if own else last
    return peaks


def _ends(curve: Curve) -> str:
    text = f"{rounded(curve.ys[0])} → {rounded(curve.ys[-1])}"
    peak = max(filter(math.isfinite, curve.ys), default=0)
    if all(peak > 2 * abs(y) for y in (curve.ys[0], curve.ys[-1]) if math.isfinite(y)) and peak:
        text += f", peak {rounded(peak)}"
    return text


def _marker_lines(curves: list[Curve]) -> Iterator[Line]:
    curve, span = curves[0], _span(curves)
    marks = [" "] * _STEP_LINE_WIDTH
    for marker in sorted(curve.markers, key=lambda marker: bool(marker.label)):
        if not marker.is_event:
            marks[_column_of(marker.x, span)] = _MARKS.get(marker.style, "^")
    if "".join(marks).strip():
        yield [("  checkpoints", ""), ("".join(marks), "dim"), ("", "")]
    events = {m.label: m for curve in reversed(curves) for m in curve.markers if m.is_event}
    for marker in events.values():
        arrow = " " * _column_of(marker.x, span) + "^"
        yield [(f"  {marker.label}", marker.style), (arrow, marker.style), ("", "")]
    yield [(f"  {curve.x_title}", "dim"), (_axis_text(span), "dim"), ("", "")]


def _axis_text(span: tuple[float, float]) -> str:
    first, last = (f"{x:,.0f}" for x in span)
    return first + last.rjust(_STEP_LINE_WIDTH - len(first))


def _bars(values: Sequence[float | None], scale: Scale) -> str:
    """The highest bar is kept for values that are off the scale, if there are any."""
    low, high = scale.height(scale.low) / 2, scale.height(scale.high) / 2  # no overflow
    top = len(BARS) - (4 if scale.is_cut else 1)

    def bar(value: float) -> str:
        if not math.isfinite(value):
            return "!"
        if value > scale.high:
            return BARS[-1]
        return BARS[round((scale.height(value) / 2 - low) / ((high - low) or 1) * top)]

    return "".join(" " if value is None else bar(value) for value in values)


def _large_chart(curve: Curve, terminal: Terminal) -> Iterator[Line]:
    if heading := curve.heading:
        yield from terminal.wrap(heading.text, heading.indent, heading.style, heading.lead)
    else:
        yield from terminal.wrap(curve.title, 0, "bold")
    top = max(curve.ys)
    if top > 0 and min(curve.ys) < top and all(map(math.isfinite, curve.ys)):
        yield from _area(curve.ys, top, curve.x_title, terminal)
    if curve.caption:
        yield from terminal.wrap(curve.caption, 2)


def _area(values: Sequence[float], top: float, unit: str, terminal: Terminal) -> Iterator[Line]:
    """Draw from 0 up. Where a column's values go both up and down, their range is shaded."""
    labels = {_ROWS - 1: rounded(top), 0: "0"}
    margin = max(map(len, labels.values()))
    width = min(_MAX_COLUMNS, terminal.width - margin - 4)
    if len(values) < width:
        width -= width % len(values)
    columns = [_column(values, index, width, top) for index in range(width)]
    shade = "░" if terminal.unicode else ":"
    for row in reversed(range(_ROWS)):
        cells = "".join(
            shade if low < row + 0.5 < high else _bar(low - row, is_lowest=row == 0)
            for low, high in columns
        )
        yield [(f"  {labels.get(row, ''):>{margin}} ", "dim"), (cells, "chart")]
    end = f"{unit} {len(values) - 1:,}"
    yield [(f"  {'':{margin}} 0{end:>{width - 1}}", "dim")]


def _column(values: Sequence[float], index: int, width: int, top: float) -> tuple[float, float]:
    """Return a column's solid height and its shaded height, in rows."""
    start = index * len(values) // width
    part = list(values[start : max((index + 1) * len(values) // width, start + 1)])
    low, high, mean = (_ROWS * v / top for v in (min(part), max(part), sum(part) / len(part)))
    is_monotonic = sorted(part) in (part, part[::-1])
    return (mean, mean) if is_monotonic or high - low < 1 else (low, high)


def _bar(height: float, *, is_lowest: bool) -> str:
    """Only a value of 0 leaves the lowest row blank."""
    min_eighths = 1 if is_lowest and height > 0 else 0
    eighths = min(max(round(height * len(BARS)), min_eighths), len(BARS))
    return BARS[eighths - 1] if eighths else " "
