"""Finding a learning rate that has died while training goes on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, count

from trainvet.core.curves import ByOptimizer, Point
from trainvet.stats.curves.curve_shapes import Values

_DEAD_SHARE = 1e-6  # of the peak. OneCycleLR ends at 4e-6 of it.
_MIN_STEPS = 20
_MIN_SHARE_OF_RUN = 0.05  # the end of a long decay is shorter
_MIN_INVALID_STEPS = 3  # a decay that is written by hand may overshoot by a step


@dataclass(slots=True)
class Rate:
    """One optimizer's learning rate."""

    lr: float = 0.0  # the latest
    peak: float = 0.0
    steps: int = 0
    dead_steps: int = 0  # in a row, up to the latest
    dead_from: int = 0
    is_told: bool = False  # by `watch`, while the run goes on

    @property
    def is_invalid(self) -> bool:
        """Whether it is negative by more than rounding, or NaN."""
        return not self.lr >= -_DEAD_SHARE * self.peak

    @property
    def is_dead(self) -> bool:
        """A rate that has come back was a warm-up or a restart, and is not dead."""
        if self.is_invalid:
            return self.dead_steps >= _MIN_INVALID_STEPS
        return self.dead_steps >= max(_MIN_STEPS, _MIN_SHARE_OF_RUN * self.steps)

    @property
    def has_died(self) -> bool:
        """Whether it is dead, and has not simply been 0 from the start."""
        return self.is_dead and (self.peak > 0 or self.is_invalid)


def whole_rate(values: Values, steps: Values) -> Rate:
    """Return what `DeadRates` would hold after all these updates, without going through them."""
    rate = Rate(values[-1], max(0.0, max(values)), len(values))
    is_alive = float(_DEAD_SHARE * rate.peak).__lt__
    rate.dead_steps = next(compress(count(), map(is_alive, reversed(values))), len(values))
    rate.dead_from = int(steps[-rate.dead_steps])
    return rate


class DeadRates:
    def __init__(self) -> None:
        self._rates = ByOptimizer(Rate)

    def add(self, point: Point) -> Rate | None:
        """Return the rate of this point's optimizer."""
        if point.lr is None:
            return None
        rate = self._rates[point.optimizer]
        rate.lr, rate.peak, rate.steps = point.lr, max(rate.peak, point.lr), rate.steps + 1
        rate.dead_steps = 0 if point.lr > _DEAD_SHARE * rate.peak else rate.dead_steps + 1
        if rate.dead_steps == 1:
            rate.dead_from = point.step
        return rate

    def __iter__(self) -> Iterator[Rate]:
        """Yield those that are dead now. A constant 0 beside another rate freezes a part."""
        rates = self._rates.values()
        are_all_zero = not any(rate.peak for rate in rates)
        return (rate for rate in rates if rate.has_died or (rate.is_dead and are_all_zero))
