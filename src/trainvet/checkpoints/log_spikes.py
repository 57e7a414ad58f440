"""Finding spikes in a finished log, by the rule that `watch` applies step by step."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from trainvet.checkpoints.curves import Curves, index_at
from trainvet.core.curves import Point, Series
from trainvet.stats.curves.curve_events import CurveEvents
from trainvet.stats.curves.curve_shapes import early_leap, eventful_stretches, typical
from trainvet.stats.curves.spikes import REMEMBERED_STEPS, UNJUDGED_STEPS, Spike

LONG_LOG = 20_000  # values. Of more, the detector gets only the stretches that stand out.
_MAX_STRETCHES = 16
_MAX_LOSSES = 3
_BRIEF = 3  # values


class LoggedSpike(NamedTuple):
    series: Series
    spike: Spike  # whose steps are indices in that series


def indices_to_examine(series: Series, also: Iterable[int] = ()) -> list[range]:
    """Return the start, the end, and the surroundings of each high value and of these indices."""
    length, size = len(series), REMEMBERED_STEPS
    if length <= LONG_LOG:
        return [range(length)]
    starts = [0, length - 1, *eventful_stretches(series.values, size, _MAX_STRETCHES), *also]
    ranges: list[range] = []
    for start in sorted(starts):
        first, end = max(start - 2 * size, 0), min(start + 2 * size, length)
        if ranges and first <= ranges[-1].stop:
            first = ranges.pop().start
        ranges.append(range(first, end))
    return ranges


def spikes_in(curves: Curves) -> list[LoggedSpike]:
    """Return those of another program's log. A GAN's or an agent's losses leap as they please."""
    if not curves.should_fall:
        return []
    rate = next(iter(curves.rates), None)
    found = [s for loss in curves.losses[:_MAX_LOSSES] for s in _spikes(loss, "loss", rate)]
    if norm := curves.gradient_norm:
        found += _spikes(norm, "gradient_norm", rate)
    return found


def _spikes(
    series: Series, name: Literal["loss", "gradient_norm"], rate: Series | None
) -> Iterator[LoggedSpike]:
    events, found = CurveEvents(), _early_spike(series) if name == "loss" else []
    for stretch in indices_to_examine(series):
        for index in stretch:
            lr = rate.values[max(index_at(rate, series, index), 0)] if rate else None
            value = series.values[index]
            loss, norm = (value, None) if name == "loss" else (None, value)
            spike = events.add(Point(index, loss, norm, lr))
            # After a gap, the detector still remembers the level from before it.
            if spike and (not stretch.start or index >= stretch.start + REMEMBERED_STEPS):
                found.append(spike)
    found = [spike for spike in found if not spike.is_gradual]
    planned = _planned(found, series)
    yield from (LoggedSpike(series, spike) for spike in found if spike not in planned)


def _early_spike(series: Series) -> list[Spike]:
    """The detector needs some values to begin with, and a log by epoch may have no more."""
    values = series.values
    if (index := early_leap(values, UNJUDGED_STEPS)) is None:
        return []
    level = typical(values, index - 5, index)
    later = range(index + 1, min(index + REMEMBERED_STEPS, len(values)))
    spike = Spike(index, "loss", level, values[index], values[index])
    spike.recovered_at = next((n for n in later if values[n] < level + abs(level) / 2), None)
    spike.peak = max(values[index : spike.recovered_at or later.stop])
    spike.followed_to = later[-1] if later else None
    return [spike]


def _planned(spikes: list[Spike], series: Series) -> list[Spike]:
    """Return the leaps that look like a new stage or cycle: they stay below the start, and last."""
    opening = max(map(abs, series.values[:3]))
    mild = [spike for spike in spikes if spike.name == "loss" and spike.peak < 2 * opening]

    def lasts(spike: Spike, length: int) -> bool:
        level = typical(series.values, spike.step, spike.step + 2 * length + 1)
        return level - spike.level > max(abs(spike.level) / 2, (spike.peak - spike.level) / 10)

    lasting = [spike for spike in mild if lasts(spike, _BRIEF)]
    gaps = [b - a for a, b in pairwise([0, *(spike.step for spike in lasting)])]
    is_regular = len(gaps) > 1 and all(_is_multiple(gap, min(gaps)) for gap in gaps)
    longest = max(UNJUDGED_STEPS, len(series) // 50)
    return [spike for spike in lasting if is_regular or lasts(spike, longest)]


def _is_multiple(gap: int, period: int) -> bool:
    return abs(gap - period * round(gap / period)) <= 0.02 * period + 1
