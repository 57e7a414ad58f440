"""What the curve did before a step whose weights are to blame."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from trainvet.core.curves import COLUMN_TITLES, Point
from trainvet.core.text import rounded

_LR_LEAP = 3
_CLIMB = 10  # times the usual value
_DIVERGENCE = 1e4  # times the usual value, which a hard batch late in training does not reach
_USUAL = 3  # up to this times the usual value, a climb has not begun
_RECENT = 50  # updates, within which a leap of the rate can be the reason
_SERIES = ("gradient_norm", "loss", "weight_norm")


class LeadUp(NamedTuple):
    events: list[str]
    has_lr_leap: bool
    has_diverged: bool


def lead_up(curve: Sequence[Point]) -> LeadUp:
    points = [p for p in curve if p.optimizer == curve[-1].optimizer and not p.is_skipped]
    leap = _lr_leap(points)
    climb = _first_climb(points, _CLIMB)
    if climb and not leap and points[-1].lr:
        climb += f", at a learning rate of {rounded(points[-1].lr)}"
    events = [event for event in (leap, climb) if event]
    return LeadUp(events, leap is not None, _first_climb(points, _DIVERGENCE) is not None)


def _first_climb(points: list[Point], factor: float) -> str | None:
    return next(filter(None, (_climb(points, name, factor) for name in _SERIES)), None)


def _lr_leap(points: list[Point]) -> str | None:
    for before, after in reversed(list(pairwise(points[-_RECENT:]))):
        # A warm-up may start from next to nothing.
        if before.lr and after.lr and after.lr > _LR_LEAP * before.lr and after.step > 1:
            rates = f"from {rounded(before.lr)} to {rounded(after.lr)}"
            return f"the learning rate leapt {rates} at step {after.step:,}"
    return None


def _climb(points: list[Point], name: str, factor: float) -> str | None:
    pairs = ((point.step, getattr(point, name)) for point in points)
    values = [(step, abs(value)) for step, value in pairs if value and math.isfinite(value)]
    if len(values) < 2:
        return None
    early = [value for _, value in values[: len(values) // 2]]
    usual, last = min(median(early), _USUAL * early[0]), values[-1][1]
    if last < factor * usual:
        return None
    step, first = next((s, value) for s, value in reversed(values) if value <= _USUAL * usual)
    title = COLUMN_TITLES[name]
    return f"the {title} climbed from {rounded(first)} at step {step:,} to {rounded(last)}"
