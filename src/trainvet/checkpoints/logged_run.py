"""What a log says about one run."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from trainvet.checkpoints.curves import Curves
from trainvet.checkpoints.divergence import Divergence, SeriesValue, divergence_at, find_divergence
from trainvet.checkpoints.log_spikes import LONG_LOG, indices_to_examine
from trainvet.core.curves import Log, Point, Series
from trainvet.findings import json_value
from trainvet.stats.curves.curve_events import CurveEvents
from trainvet.stats.curves.curve_shapes import broken_from, index_of_lowest, is_finite
from trainvet.stats.curves.dead_rates import DeadRates, Rate, whole_rate


class Logged(NamedTuple):
    step: float
    value: float


class LoggedRun:
    """A log of any format. Nothing is worked out until it is asked for."""

    def __init__(self, log: Log) -> None:
        self.log, self.file, self.updates = log, log.file, len(log)

    @cached_property
    def watched(self) -> "WatchedUpdates | None":
        """What only a log of `watch` can tell, since it has every update."""
        return WatchedUpdates(self.log) if self.log.format == "watch" else None

    @cached_property
    def curves(self) -> Curves:
        curves = Curves(self.log.series, self.log.format)
        curves.is_gan_or_rl |= not self.log.has_one_loss()
        return curves

    @cached_property
    def divergence(self) -> Divergence | None:
        if not (watched := self.watched):
            return find_divergence(self.curves)
        if point := watched.spoilt_from:
            series = self.log.series[first_non_finite(point)]
            broken = SeriesValue(series, bisect_left(series.steps, point.step))
            found = divergence_at(self.curves, broken)
            if found and not found.rise and series is self.curves.weight_norm:
                # It is read before the update, and so the one before has spoilt the weights.
                updates = self.log.series["optimizer"]
                index = max(bisect_left(updates.steps, point.step) - 1, 0)
                found = found._replace(start=SeriesValue(updates, index))
            return found and found._replace(is_certain=True)
        # The log has no rewards by which to know RL, so `watch`'s own rule must agree.
        lasts = any(spike.recovered_at is None for spike in watched.spikes)
        return divergence_at(self.curves, None) if lasts else None

    @property
    def skipped(self) -> int:
        flags = self.log.series.get("is_skipped") if self.watched else None
        return int(sum(flags.values)) if flags else 0

    @property
    def last_step(self) -> int | None:
        ends = (s.steps[-1] for s in self.log.series.values() if s.axis == "step")
        return None if (step := max(ends, default=None)) is None else int(step)

    @property
    def last_metrics(self) -> dict[str, float]:
        curves = self.curves
        return {
            s.name: s.values[-1] for s in curves.losses + curves.validation_losses + curves.scores
        }

    def by_optimizer(self, series: Series) -> dict[int, Series]:
        """Separate the values of each optimizer in a log of `watch`."""
        if not (self.watched and self.watched.has_several_optimizers):
            return {0: series}
        owners = self.log.series["optimizer"]
        owner_at = dict(zip(owners.steps, map(int, owners.values), strict=True))
        pairs: dict[int, list[tuple[float, float]]] = {}
        for step, value in zip(series.steps, series.values, strict=True):
            pairs.setdefault(owner_at[step], []).append((step, value))
        return {
            owner: Series(series.name, "step", [x for x, _ in own], [y for _, y in own])
            for owner, own in sorted(pairs.items())
        }

    @cached_property
    def losses(self) -> dict[str, Logged]:
        """The first, last and best value of the main training loss."""
        if not self.curves.losses:
            return {}
        loss = next(iter(self.by_optimizer(self.curves.losses[0]).values()))
        places = {"first": 0, "last": len(loss) - 1, "best": index_of_lowest(loss.values)}
        return {
            name: Logged(int(step) if (step := loss.steps[n]) % 1 == 0 else step, loss.values[n])
            for name, n in places.items()
            if n is not None
        }

    def to_dict(self) -> dict[str, Any]:
        fields = self.log.to_dict()
        fields["loss"] = {name: point._asdict() for name, point in self.losses.items()}
        if watched := self.watched:
            fields |= {"updates": self.updates, "skipped": self.skipped}
            fields["first_non_finite"] = watched.first_bad and watched.first_bad.step
        document: dict[str, Any] = json_value(fields)
        return document


class WatchedUpdates(CurveEvents):
    """The events in a log of `watch`, found as `watch` found them."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self.first_bad: Point | None = None  # the first that no GradScaler would explain
        self.spoilt_from: Point | None = None  # the first bad update after which none is good
        owners, lr = log.series.get("optimizer"), log.series.get("lr")
        self.has_several_optimizers = bool(owners and any(owners.values))
        is_long = len(log) > LONG_LOG and not self.has_several_optimizers
        point, rates = None, DeadRates()
        for point in _eventful_points(log) if is_long else log.points():
            self._add(point)
            rates.add(point)
        if point and not _is_finite(point):  # `watch` has stopped the script there
            self.first_bad = self.first_bad or point
        self.rates: list[Rate] = [whole_rate(lr.values, lr.steps)] if is_long and lr else [*rates]

    def _add(self, point: Point) -> None:
        self.add(point)
        if _is_finite(point):
            self.spoilt_from = self.spoilt_from if point.is_skipped else None
            return
        if not (point.is_skipped and _is_finite(point._replace(gradient_norm=None))):
            self.first_bad = self.first_bad or point
        # A loss over no labels is NaN, with a gradient that does no harm.
        is_harmless = point.gradient_norm is not None and _is_finite(point._replace(loss=None))
        if not (point.is_skipped or is_harmless):
            self.spoilt_from = self.spoilt_from or point


def _eventful_points(log: Log) -> Iterator[Point]:
    """Yield the updates around each high value, the first NaN, and the place where it broke."""
    spans = []
    for series in filter(None, map(log.series.get, ("loss", "gradient_norm", "weight_norm"))):
        bad = []
        if not is_finite(series.values):
            bad = [list(map(math.isfinite, series.values)).index(False)]
            bad.append(broken_from(series.values) or 0)
        stretches = indices_to_examine(series, bad)
        if series.name == "weight_norm":  # It is read in few steps, and has no spikes.
            stretches = [range(max(index - 1, 0), index + 1) for index in bad]
        spans += [(series.steps[each[0]], series.steps[each[-1]]) for each in stretches]
    done = -math.inf
    for first, last in sorted(spans):
        parts = {name: _between(s, max(first, done + 1), last) for name, s in log.series.items()}
        yield from replace(log, series={name: s for name, s in parts.items() if s}).points()
        done = max(done, last)


def _between(series: Series, first: float, last: float) -> Series:
    part = slice(bisect_left(series.steps, first), bisect_right(series.steps, last))
    return Series(series.name, series.axis, series.steps[part], series.values[part])


def first_non_finite(point: Point) -> str:
    """Return the name of the value that shows that the point is not finite."""
    names = ("weight_norm", "loss", "gradient_norm")
    return next(name for name in names if not math.isfinite(getattr(point, name) or 0))


def _is_finite(point: Point) -> bool:
    return math.isfinite((point.loss or 0) + (point.gradient_norm or 0) + (point.weight_norm or 0))
