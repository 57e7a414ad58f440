"""Finding the spikes of a training run while it goes on, in constant memory.

A value leaps if it is far outside the run's recent noise, and is also large against the value's
own level and against where the run began. The last keeps a loss that is near 0 quiet.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from operator import sub
from typing import Literal, NamedTuple

from trainvet.core.curves import ByOptimizer, Point
from trainvet.stats.curves.curve_shapes import LR_LEAP

_BLOCK = 20  # steps, after each of which the limits are renewed
_BLOCKS = 10  # that are remembered
UNJUDGED_STEPS, REMEMBERED_STEPS = _BLOCK, _BLOCK * _BLOCKS
_CALM_STEPS = 5  # in a row, which end a spike
_USUAL_TAIL = 4  # noise over level. A heavier tail raises the limit, by up to the next factor.
_MAX_TAIL_FACTOR = 6
_EXPLOSION = 50  # times the highest loss of the first block
_EXPLOSION_RATE = 10  # over the remembered blocks. In RL, a healthy loss grows too, but slowly.


@dataclass(slots=True)
class Spike:
    """A leap of the loss or the gradient norm, however many steps it lasts."""

    step: int
    name: Literal["loss", "gradient_norm"]
    level: float  # the usual value before it
    value: float  # at `step`
    peak: float
    optimizer: int = 0
    is_gradual: bool = False  # it grew over many steps, so that no one batch is to blame
    lr_factor: float | None = None  # if the learning rate had just leapt above its earlier peak
    recovered_at: int | None = None  # the step from which the loss was usual again
    followed_to: int | None = None  # the last later step that was looked at
    has_incident: bool = False  # which tells of it


class _Leap(NamedTuple):
    """A leap exceeds each of these multiples."""

    noise: float
    level: float
    start: float


_LEAPS = {"loss": _Leap(5, 1, 0.75), "gradient_norm": _Leap(8, 30, 3)}


class _Series:
    def __init__(self, name: Literal["loss", "gradient_norm"]) -> None:
        self.name = name
        self.level = self.previous = 0.0
        self.leap = self.calm = math.inf  # a rise by the first starts a spike
        self.has_exploded = False
        self.levels: deque[float] = deque(maxlen=_BLOCKS)
        self._noises: deque[float] = deque(maxlen=_BLOCKS)
        self._block: list[float] = []
        self._start = self._early_peak = 0.0  # magnitudes, of the first block

    def add(self, value: float) -> None:
        self.previous = value
        self._block.append(value)
        if len(self._block) == _BLOCK:
            self._renew()
            self._block.clear()

    def forget(self) -> None:
        self.leap = math.inf
        self._noises.clear()
        self._block.clear()

    def _renew(self) -> None:
        block = sorted(self._block)
        self.level = level = block[_BLOCK // 2]
        if not self.levels:
            self._start = max(abs(self._block[0]), abs(level))
            self._early_peak = max(-block[0], block[-1])
        self.levels.append(level)
        # A steady fall, as at the start of training, is no noise.
        largest_rise = max(map(sub, self._block, accumulate(self._block, min)))
        self._noises.append(min(max(block[-1] - level, level - block[0]), largest_rise))
        noise, leap = max(self._noises), _LEAPS[self.name]
        tail = min(math.sqrt(max(noise / abs(level) / _USUAL_TAIL, 1)), _MAX_TAIL_FACTOR)
        doubt = math.sqrt(_BLOCKS / len(self._noises))  # a short past has shown little of its tail
        # Where the loss has fallen only a little, as a language model's, its start matters less.
        least = max(leap.level * abs(level), leap.start * self._start - 2 * abs(level))
        self.leap = max(leap.noise * tail * doubt * noise, least)
        self.calm = level + max(2 * noise, least / 4)
        self.has_exploded = level > max(
            _EXPLOSION * self._early_peak, _EXPLOSION_RATE * self.levels[0]
        )


class _Optimizer:
    """The series of one optimizer, and its spike that has not yet ended."""

    def __init__(self) -> None:
        self._loss, self._norm = _Series("loss"), _Series("gradient_norm")
        self._steps = self._batch_size = 0
        self._lr = self._peak_lr = 0.0
        self._lr_leap: tuple[int, float] | None = None  # when, and by what factor
        self._spike: Spike | None = None
        self._began = self._last_leap = 0  # counted in `_steps`
        self._calm = math.inf
        self._calm_steps: list[int] = []

    def add(self, point: Point) -> Spike | None:
        self._steps += 1
        if point.lr:
            self._follow_lr(point.lr)
        # One odd sample weighs more in a short batch, by as much as that is shorter.
        size = point.batch_size or self._batch_size
        allowance = max(self._batch_size / size, 1) if size else 1
        self._batch_size = size
        found = None
        main = self._norm if point.loss is None else self._loss  # shows how the run is doing
        for series, value in ((self._loss, point.loss), (self._norm, point.gradient_norm)):
            if not value or not math.isfinite(value):  # exactly 0 says nothing of the scale
                continue
            is_leap = value - series.level > series.leap * allowance
            if is_leap or (series.has_exploded and series is main):
                found = self._start(point, series, value, is_leap, main.calm) or found
                self._last_leap = self._steps
            if self._spike and self._spike.name == series.name:
                self._spike.peak = max(self._spike.peak, value)
            # A short spike must not hide the next one. What lasts becomes the new level.
            if not is_leap or self._steps - self._began >= _BLOCK:
                series.add(value)
        if self._spike and not found:
            self._follow_spike(self._spike, point)
        return found

    def _follow_lr(self, lr: float) -> None:
        if lr > LR_LEAP * self._peak_lr > 0:
            self._lr_leap = self._steps, lr / self._lr
        elif lr > LR_LEAP * self._lr > 0:  # a warm restart, after which the loss is meant to rise
            self._loss.forget()
            self._norm.forget()
        self._lr, self._peak_lr = lr, max(lr, self._peak_lr)

    def _start(
        self, point: Point, series: _Series, value: float, is_leap: bool, calm: float
    ) -> Spike | None:
        is_gradual = not is_leap or series.previous - series.level > (value - series.level) / 2
        if self._spike and (is_gradual or self._steps - self._began < REMEMBERED_STEPS):
            return None
        level = series.level if is_leap else series.levels[0]
        self._spike = Spike(point.step, series.name, level, value, value, point.optimizer)
        self._spike.is_gradual = is_gradual
        if self._lr_leap and self._steps - self._lr_leap[0] < _BLOCK < self._lr_leap[0]:
            self._spike.lr_factor = self._lr_leap[1]
        self._calm = calm if is_leap else level + abs(level)
        self._began, self._calm_steps = self._steps, []
        return self._spike

    def _follow_spike(self, spike: Spike, point: Point) -> None:
        spike.followed_to = point.step
        value = point.gradient_norm if point.loss is None else point.loss
        if not (value or 0) <= self._calm:
            self._calm_steps.clear()
            spike.recovered_at = None
        elif len(self._calm_steps) < _CALM_STEPS - 1:
            self._calm_steps.append(point.step)
        else:
            spike.recovered_at = self._calm_steps[0]
            if self._steps - self._last_leap >= _CALM_STEPS:
                self._spike = None


class SpikeDetector:
    def __init__(self) -> None:
        self._optimizers = ByOptimizer(_Optimizer)

    def add(self, point: Point) -> Spike | None:
        """Return the spike that starts at this point, if one does. Later points update it."""
        return None if point.is_skipped else self._optimizers[point.optimizer].add(point)
