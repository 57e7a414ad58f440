"""Curves and bars, as coordinates for the template's SVG, which follows the page's colours."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from trainvet.core.text import digits_for, rounded

WIDTH, HEIGHT = 400, 200
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 14, 22, HEIGHT - 36
_MOST_POINTS = 1200
_MOST_DOTS = 80
_LOG_RATIO = 1000


class Point(NamedTuple):
    x: float
    y: float
    tip: str = ""


class Mark(NamedTuple):
    x: float
    label: str
    style: str


@dataclass(slots=True)
class Chart:
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    path: str = ""
    dots: list[Point] = field(default_factory=list)
    gaps: list[Point] = field(default_factory=list)  # where the value is NaN or Inf
    bars: list[tuple[float, float, float, str]] = field(default_factory=list)  # x, y, width, tip
    marks: list[Mark] = field(default_factory=list)
    box: ClassVar[tuple[int, ...]] = (WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM)


@dataclass(slots=True)
class Charts:
    kind: ClassVar[str] = "charts"
    charts: list[Chart]


def _axis(
    low: float, high: float, start: float, end: float, *, is_whole: bool = False
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """From values to coordinates, and ticks at round values."""
    half = high / 2 - low / 2  # the whole span could overflow

    def place(value: float) -> float:
        return round(start + (end - start) * ((value / 2 - low / 2) / half if half else 0.5), 1)

    if not half > max(abs(low), abs(high), 1e-290) * 1e-12:
        return place, [(place(low), rounded(low, 4))]
    power = 10.0 ** math.floor(math.log10(half / 2.5))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= half / 2.5)
    step = max(step, 1) if is_whole else step
    values = [
        n * step for n in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    ]
    digits = digits_for(low, high, 3)
    return place, [
        (place(v), f"{v:,.0f}" if is_whole and abs(v) < 1e6 else rounded(v, digits)) for v in values
    ]


def curve(
    title: str,
    x_title: str,
    points: Sequence[Point],
    marks: Sequence[Mark] = (),
    *,
    from_zero: bool = False,
) -> Chart:
    xs = [*(point.x for point in points), *(mark.x for mark in marks)]
    ys = [point.y for point in points if math.isfinite(point.y)] or [0.0]
    low, high = min(*ys, 0) if from_zero else min(ys), max(ys)
    x_of, x_ticks = _axis(
        min(xs), max(xs), LEFT + 6, RIGHT - 6, is_whole=all(x == int(x) for x in xs)
    )
    is_log = not from_zero and low > 0 and high > _LOG_RATIO * low
    if is_log:
        linear, powers = _axis(
            math.log10(low), math.log10(high), BOTTOM - 6, TOP + 4, is_whole=True
        )
        y_ticks = [(at, rounded(float(f"1e{text}"))) for at, text in powers]
    else:
        linear, y_ticks = _axis(low, high, BOTTOM - 6 * (not from_zero), TOP + 4)
    chart = Chart(title + " (log scale)" * is_log, x_title, x_ticks, y_ticks)
    pen = "M"
    for point in _thinned(points):
        if not math.isfinite(point.y):
            chart.gaps.append(Point(x_of(point.x), TOP + 6, point.tip))
            pen = "M"
            continue
        placed = Point(x_of(point.x), linear(math.log10(point.y) if is_log else point.y), point.tip)
        chart.path += f"{pen}{placed.x} {placed.y}"
        chart.dots += [placed] * (len(points) <= _MOST_DOTS)
        pen = "L"
    chart.marks = [mark._replace(x=x_of(mark.x)) for mark in marks]
    return chart


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Each stretch keeps its lowest and its highest point, so that a spike stays."""
    if len(points) <= _MOST_POINTS:
        return points
    step = 2 * len(points) // _MOST_POINTS + 1
    stretches = (points[start : start + step] for start in range(0, len(points), step))
    ends = (end(part, key=lambda point: point.y) for part in stretches for end in (min, max))
    return sorted({points[0], *ends, points[-1]})


def bars(
    title: str,
    x_title: str,
    low: float,
    high: float,
    heights: Sequence[float],
    tips: Sequence[str],
    *,
    is_whole: bool = False,
) -> Chart:
    """Of equal width, from `low` to `high`."""
    _, x_ticks = _axis(low, high, LEFT, RIGHT, is_whole=is_whole)
    y_of, y_ticks = _axis(0, max(heights), BOTTOM, TOP, is_whole=is_whole)
    chart, width = Chart(title, x_title, x_ticks, y_ticks), (RIGHT - LEFT) / len(heights)
    for place, (height, tip) in enumerate(zip(heights, tips, strict=True)):
        if height:
            x = round(LEFT + (place + 0.06) * width, 2)
            chart.bars.append((x, min(y_of(height), BOTTOM - 1), round(0.88 * width, 2), tip))
    return chart
