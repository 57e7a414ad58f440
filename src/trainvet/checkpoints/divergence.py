"""Finding the point at which a run went wrong for good."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from trainvet.checkpoints.curves import Curves, index_at
from trainvet.conventions.metric_names import HELD_OUT_WORDS, direction, metric_words
from trainvet.core.curves import Series
from trainvet.stats.curves.curve_shapes import (
    LR_LEAP,
    Rise,
    broken_from,
    classes_guessed,
    is_flat,
    lasting_rise,
    typical,
)

_SCALER_STEPS = 20  # A new GradScaler may overflow in as many, while it halves its scale.
_SCALER_OVERFLOWS = 4  # in a row, later on
_SUDDEN_ZERO = 0.05  # The Trainer rounds to four digits, so a smaller loss may truly reach 0.
_RECENT = 20  # values
_NORM_LEAP = 10


class SeriesValue(NamedTuple):
    series: Series
    at: int  # an index in it

    @property
    def value(self) -> float:
        return self.series.values[self.at]


class Divergence(NamedTuple):
    start: SeriesValue  # the first sign of it
    broken: SeriesValue | None = None  # from where nothing is finite, or the Trainer logs 0 for NaN
    rise: Rise | None = None  # of the series at `start`
    rate_leap: SeriesValue | None = None  # just before it
    is_certain: bool = False  # that the weights are not finite
    is_doubtful: bool = False  # a harder task would explain it too
    blank: Series | None = None  # a loss that has no values from there on


def find_divergence(curves: Curves) -> Divergence | None:
    broken = _earliest(list(_breaks(curves)))
    if broken is None and not curves.losses:  # Otherwise training itself is seen to go on.
        broken = _of_most(curves.validation_losses)
    if broken is None and (blank := _first_blank(curves)):
        return Divergence(blank, blank=curves.losses[0])
    return divergence_at(curves, broken)


def _first_blank(curves: Curves) -> SeriesValue | None:
    """pandas writes NaN as an empty cell. Return that row, in a column that goes on."""
    if not curves.losses or curves.format not in ("CSV", "JSON Lines"):
        return None
    loss, every = curves.losses[0], curves.series.values()
    length, end = len(loss), loss.steps[-1]
    is_new_stage = any(series.steps[0] > end for series in every)
    if is_new_stage or any(s.steps[-1] > end for s in curves.losses + curves.validation_losses):
        return None
    longer = (s for s in every if len(s) > length + 1 > 2 and s.steps[:length] == loss.steps)
    return next((SeriesValue(series, length) for series in longer if loss.axis != "row"), None)


def divergence_at(curves: Curves, broken: SeriesValue | None) -> Divergence | None:
    """Look for a rise of the loss that leads up to this place, or that lasts until the end."""
    start, rise = broken, None
    if rises := _rises(curves, broken):
        start, rise = rises[0]
    if start is None:
        return None
    leap, is_restart = _rate_change(curves, start)
    if is_restart and broken is None and rise and start.series.values[-1] < _opening(start.series):
        return None  # After a warm restart, the loss is meant to be higher for a while.
    lost = [series for series in (*curves.losses, curves.weight_norm) if series]
    is_certain = broken is not None and any(not math.isfinite(s.values[-1]) for s in lost)
    is_certain |= broken is not None and _hidden_nan(curves) is not None
    if rise and not (broken or leap or rise.is_explosion or _is_confirmed(curves, start, rise)):
        return None if rise.is_from_zero else Divergence(start, rise=rise, is_doubtful=True)
    return Divergence(start, broken, rise, leap, is_certain)


def _is_confirmed(curves: Curves, start: SeriesValue, rise: Rise) -> bool:
    """Whether a leap of the loss has harmed the model, and is not only one to harder data."""
    if not rise.is_abrupt:
        return False

    def last_calm(series: Series) -> int:
        return max(index_at(series, start.series, start.at - 1), 0)

    if norm := curves.gradient_norm:
        index = last_calm(norm)
        usual = typical(norm.values, index - _RECENT, index)
        if max(norm.values[index : index + _RECENT]) > _NORM_LEAP * usual:
            return True
    # A score of no stated split may be that of the harder data.
    held_out = [score for score in curves.scores if metric_words(score.name) & HELD_OUT_WORDS]
    for series in curves.validation_losses[:1] + held_out[:1]:
        before = series.values[last_calm(series)]
        harm = (series.values[-1] - before) * (-1 if direction(series.name) == "max" else 1)
        if harm > abs(before) / 3:
            return True
    return classes_guessed(rise.level) is not None


def _opening(series: Series) -> float:
    return 2 * abs(series.values[0])


def _breaks(curves: Curves) -> Iterator[SeriesValue]:
    places = [_of_most(curves.losses), _hidden_nan(curves)]
    if curves.weight_norm and (weights := _of_most([curves.weight_norm])) and weights.at:
        places += [_of_most(curves.validation_losses), weights]
    yield from filter(None, places)
    if not (norm := curves.gradient_norm) or (index := broken_from(norm.values)) is None:
        return
    if (any(places) and index) or _is_more_than_overflow(curves, norm, index):
        yield SeriesValue(norm, index)


def _earliest(places: list[SeriesValue]) -> SeriesValue | None:
    return min(places, key=lambda place: place.series.steps[place.at], default=None)


def _of_most(losses: list[Series]) -> SeriesValue | None:
    """One term of a loss may be NaN for want of targets, and is then left out of the sum."""
    found = [SeriesValue(s, n) for s in losses if (n := broken_from(s.values)) is not None]
    return _earliest(found) if 2 * len(found) > len(losses) else None


def _is_more_than_overflow(curves: Curves, norm: Series, index: int) -> bool:
    """Whether a gradient norm that ends as NaN or Inf, beside a finite loss, is no routine."""
    values, steps = len(norm) - index, norm.steps[-1] - norm.steps[index]
    if index:
        return values > _SCALER_OVERFLOWS or (values > 2 and steps >= _SCALER_STEPS)
    # Some set-ups never log a finite norm, and train well.
    return values > 2 and steps >= _SCALER_STEPS and all(is_flat(s.values) for s in curves.losses)


def _hidden_nan(curves: Curves) -> SeriesValue | None:
    """The Trainer leaves NaN losses out of its mean, and so logs 0 once all are."""
    if not curves.losses or curves.is_gan_or_rl:
        return None
    loss, norm = curves.losses[0], curves.gradient_norm
    if (index := broken_from(loss.values, bool)) is None:
        return None
    witnesses = [norm] if norm else curves.validation_losses
    if any(not math.isfinite(series.values[-1]) for series in witnesses):
        return SeriesValue(loss, index)
    is_sudden = 0 < index < len(loss) - 1 and loss.values[index - 1] > _SUDDEN_ZERO
    return (
        SeriesValue(loss, index) if is_sudden and curves.format == "Trainer" and not norm else None
    )


def _rises(curves: Curves, broken: SeriesValue | None) -> list[tuple[SeriesValue, Rise]]:
    """Return the rises of the losses, if most have one."""
    losses = (curves.losses or curves.validation_losses) if curves.should_fall else []
    found = []
    for series in losses:
        end = len(series)
        if broken:
            end = broken.at if series is broken.series else index_at(series, *broken) + 1
            while end and not 0 < abs(series.values[end - 1]) < math.inf:
                end -= 1
        rise = lasting_rise(series.values, end, then_breaks=broken is not None)
        # Without the training loss, only an explosion can be told from overfitting.
        if rise and (curves.losses or series.values[end - 1] > 5 * _opening(series)):
            found.append((SeriesValue(series, rise.at), rise))
    is_whole = bool(found) and found[0][0].series is losses[0] and len(losses) <= 2
    return found if is_whole or 2 * len(found) > len(losses) else []


def _rate_change(curves: Curves, start: SeriesValue) -> tuple[SeriesValue | None, bool]:
    """Return a leap of the rate above its earlier peak, and whether it has had a warm restart."""
    is_restart = False
    for rate in curves.rates:
        values, last = rate.values, index_at(rate, *start)
        for index in range(last, max(last - _RECENT, 0), -1):
            around = values[index - 2 : index] if index > 1 else values[1:3]
            is_warm_up = around[-1] > around[0]
            if values[index] > LR_LEAP * values[index - 1] and not is_warm_up:
                if values[index] > LR_LEAP * max(values[:index]) > 0:
                    return SeriesValue(rate, index), False
                is_restart = True
    return None, is_restart
