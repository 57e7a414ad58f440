"""Curves and bars, as coordinates for the template's SVG, which follows the page's colours."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import ClassVar, NamedTuple

from trainvet.core.text import digits_for, rounded
from trainvet.report.blocks import Bars, Curve, Marker
from trainvet.report.scales import Scale, scale_for
from trainvet.stats.curves.curve_shapes import thinned

WIDTH, HEIGHT = 400, 200
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 14, 22, HEIGHT - 36
_MAX_DOTS = 80
_GAP_WIDTH = 7


class Point(NamedTuple):
    x: float
    y: float
    tip: str = ""


class Line(NamedTuple):
    label: str
    path: str
    dots: list[Point]


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    tip: str
    is_unbounded: bool


@dataclass(slots=True)
class Plot:
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    caption: str = ""
    lines: list[Line] = field(default_factory=list)
    gaps: list[Point] = field(default_factory=list)  # where the value is NaN or Inf
    bars: list[Bar] = field(default_factory=list)
    markers: list[Marker] = field(default_factory=list)
    box: ClassVar[tuple[int, ...]] = (WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM)


def plot(chart: Curve | Bars, from_zero: bool) -> Plot:
    return _bars(chart) if isinstance(chart, Bars) else _curve(chart, from_zero)


def _axis(
    low: float, high: float, start: float, end: float, *, is_integer: bool = False
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """Return a function from values to coordinates, and ticks at round values."""
    half = high / 2 - low / 2  # the whole span could overflow

    def position(value: float) -> float:
        return round(start + (end - start) * ((value / 2 - low / 2) / half if half else 0.5), 1)

    if not half > max(abs(low), abs(high), 1e-290) * 1e-12:
        return position, [(position(low), rounded(low, 4))]
    power = 10.0 ** math.floor(math.log10(half / 2.5))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= half / 2.5)
    step = max(step, 1) if is_integer else step
    first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    digits = digits_for(low, high, 3)
    return position, [
        (position(v), f"{v:,.0f}" if is_integer and abs(v) < 1e6 else rounded(v, digits))
        for v in (n * step for n in range(first, last + 1))
    ]


def _curve(curve: Curve, from_zero: bool) -> Plot:
    every = [(each.label, _points(each)) for each in (curve, *curve.others)]
    points = [point for _, own in every for point in own]
    xs = [*(point.x for point in points), *(marker.x for marker in curve.markers)] or [0.0]
    ys = [point.y for point in points if math.isfinite(point.y)] or [0.0]
    are_integers = all(x == int(x) for x in xs)
    x_of, x_ticks = _axis(min(xs), max(xs), LEFT + 6, RIGHT - 6, is_integer=are_integers)
    scale = Scale(min(*ys, 0), max(ys), False) if from_zero else scale_for(ys)
    ends = scale.height(scale.low), scale.height(scale.high)
    bottom, top = BOTTOM if from_zero else BOTTOM - 6, TOP + (18 if scale.is_cut else 4)
    linear, y_ticks = _axis(*ends, bottom, top, is_integer=scale.is_log)
    if scale.is_log:
        y_ticks = [(at, rounded(float(f"1e{text}"))) for at, text in y_ticks]

    def place(point: Point) -> Point:
        y = TOP if point.y > scale.high else linear(scale.height(point.y))
        return Point(x_of(point.x), y, point.tip)

    title = f"{curve.title} (log scale)" if scale.is_log else curve.title
    cut = f"The peak of {rounded(max(ys))} is off the scale." if scale.is_cut else ""
    chart = Plot(title, curve.x_title, x_ticks, y_ticks, f"{curve.caption} {cut}".strip())
    for label, own in every:
        path, dots, command = "", [], "M"
        for point in own:
            if not math.isfinite(point.y):
                if not chart.gaps or abs(x_of(point.x) - chart.gaps[-1].x) > _GAP_WIDTH:
                    chart.gaps.append(Point(x_of(point.x), TOP + 6, point.tip))
                command = "M"
                continue
            dots.append(placed := place(point))
            path, command = f"{path}{command}{placed.x} {placed.y}", "L"
        chart.lines.append(Line(label, path, dots if len(own) <= _MAX_DOTS else []))
    chart.markers = [marker._replace(x=x_of(marker.x)) for marker in curve.markers]
    return chart


def _points(curve: Curve) -> list[Point]:
    triples = zip(curve.xs or count(), curve.ys, curve.tips or repeat(""), strict=False)
    points = [Point(x, y, tip) for x, y, tip in triples if x is not None]
    return [points[index] for index in thinned([point.y for point in points])]


def _bars(bars: Bars) -> Plot:
    title, x_title, low, high, heights, tips, is_integer, caption = bars
    _, x_ticks = _axis(low, high, LEFT, RIGHT, is_integer=is_integer)
    top = max(filter(math.isfinite, heights), default=0) or 1
    y_of, y_ticks = _axis(0, top, BOTTOM, TOP, is_integer=is_integer)
    chart, width = Plot(title, x_title, x_ticks, y_ticks, caption), (RIGHT - LEFT) / len(heights)
    for index, (height, tip) in enumerate(zip(heights, tips, strict=True)):
        if math.isnan(height):
            chart.gaps.append(Point(round(LEFT + (index + 0.5) * width, 2), TOP - 8, tip))
        elif height:
            x, y = round(LEFT + (index + 0.06) * width, 2), min(y_of(min(height, top)), BOTTOM - 1)
            chart.bars.append(Bar(x, y, round(0.88 * width, 2), tip, math.isinf(height)))
    return chart
