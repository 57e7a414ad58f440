"""The shape of a whole curve: where it breaks, whether it falls, and where it turns.

A curve may have four values or millions. A long one is sampled, or passed to builtins a slice at
a time, so it is judged quickly, is never copied, and needs no NumPy. Results are indices.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, compress, count, groupby, islice, pairwise
from typing import NamedTuple

Values = Sequence[float]
LR_LEAP = 2  # the factor from which a rise of the learning rate is a leap
_SAMPLE = 201  # values, of which a median is taken
_LEVELS = 200
_DRAWN_INTERVALS = 600
_NEARBY = 20  # values
_USUAL_CLASS_COUNTS = (2, 3, 4, 5, 10, 100, 1000)


def _sample(values: Values, start: int, end: int) -> list[float]:
    start = max(start, 0)
    # An odd stride meets both of two series that take turns.
    stride = (end - start) // _SAMPLE | 1
    return list(filter(math.isfinite, values[start:end:stride]))


def _median(values: list[float]) -> float:
    ordered, half = sorted(values), len(values) // 2
    return ordered[half] / 2 + ordered[~half] / 2 if values else math.nan


def typical(values: Values, start: int, end: int) -> float:
    """Return the median of the finite values in this range, or NaN if there are none."""
    return _median(_sample(values, start, end))


def noise(values: Values, start: int, end: int) -> float:
    """Estimate the standard deviation around the trend, from second differences."""
    slopes = [b - a for a, b in pairwise(_sample(values, start, end))]
    bends = [abs(b - a) for a, b in pairwise(slopes)]
    return _median(bends) / 1.65 if bends else 0.0


def _lowest_level(values: Values, end: int, width: int) -> tuple[float, int]:
    """Return the lowest median of so many neighbours, and where they begin."""
    stride = max(end // _LEVELS, 1)
    width = min(max(width, stride), end)
    levels = ((typical(values, n, n + width), n) for n in range(0, end - width + 1, stride))
    return min((level for level in levels if math.isfinite(level[0])), default=(math.nan, 0))


def _smoothing(length: int) -> int:
    return 1 if length < 15 else 3 if length < 50 else 5


def is_finite(values: Values) -> bool:
    return math.isfinite(sum(values)) or all(map(math.isfinite, values))


def broken_from(values: Values, is_sound: Callable[[float], bool] = math.isfinite) -> int | None:
    """Return where the values stop being sound for good.

    That must last longer than any gap from which they came back, since some logs write NaN for
    a value that was not measured.
    """
    tail = next(compress(count(), map(is_sound, reversed(values))), len(values))
    if not tail:
        return None
    start = len(values) - tail
    stretches = groupby(map(is_sound, islice(values, start)))
    gaps = (sum(1 for _ in part) for n, (sound, part) in enumerate(stretches) if n and not sound)
    return start if tail > max(gaps, default=0) else None


class Rise(NamedTuple):
    at: int  # the index of the first raised value
    before: float
    is_abrupt: bool
    level: float  # at which it stays
    is_explosion: bool  # too fast or too far for a harder task to explain
    is_from_zero: bool  # the loss began small and never fell, as an agent's does


def lasting_rise(values: Values, end: int, *, then_breaks: bool = False) -> Rise | None:
    """Find a rise of a loss that lasts until `end`.

    It has exploded, to ten times where it began. Or it has leapt, undone about half of what was
    learnt, and does not fall again, as it would after a new stage of a curriculum.
    """
    first = [abs(v) for v in values[: min(end, _NEARBY)] if v and math.isfinite(v)]
    if end < 3 - then_breaks or not first:
        return None
    low, lowest_at = _lowest_level(values, end, _smoothing(end))
    opening = max(_sample(values, 0, 1 if end < 30 else 3), default=low) or first[0]
    low, scale = min(low, opening), max(abs(opening), abs(low))
    # A language model that is lost falls back from 3 to 7. Where little was learnt, so small a
    # leap may be other data.
    least = 0.6 if opening - low > abs(low) else 1.5
    bar = low + max(0.45 * (opening - low), least * (abs(low) or scale))
    last = typical(values, end - (1 if then_breaks else _smoothing(end)), end)
    if not last > bar:
        return None
    index = _onset(values, _split(values, lowest_at, end, bar))
    if not 0 < index < end:
        return None
    stayed, before = end - index, typical(values, index - _NEARBY, index)
    settled = min(index + max(3, end // 50), end)
    is_abrupt = typical(values, index, settled) - before > least * abs(before)
    level = typical(values, index + stayed // 2, end)
    height = level - before
    # A loss that never fell shows no scale, and may begin anywhere below its usual one.
    has_fallen = lowest_at > 0 and low < opening - abs(opening) / 2
    unit = scale if has_fallen else max(scale, 1)
    reached = values[min(index + max(3, end // 10), end) - 1]
    is_explosion = (
        max(values[index:settled]) > max(3 * unit, level / 2)
        or reached > 10 * unit
        or last > 1000 * max(scale, 1)
    )
    rise = Rise(index, before, is_abrupt, level, is_explosion, unit > 5 * scale)
    if not height > max(6 * noise(values, index - 5 * _NEARBY, index), min(least, 1) * abs(before)):
        return None
    if then_breaks:
        return rise
    briefly = min(max(2, end // 20), 10)
    if level > opening + 9 * scale:
        # Each of a few values stands for a whole epoch, and so one of them is no accident.
        is_beyond_doubt = end <= 50 and level > 100 * scale
        is_recovering = last - before < height / 4
        return rise if (stayed >= briefly or is_beyond_doubt) and not is_recovering else None
    needed = briefly if level > opening + 2 * scale else min(max(4, end // 20), 200)
    quarter = max(stayed // 4, 1)
    fall = typical(values, index, index + quarter) - typical(values, end - quarter, end)
    return rise if rise.is_abrupt and stayed >= needed and fall < height / 5 else None


def _split(values: Values, start: int, end: int, bar: float) -> int:
    """Return the index that best divides the values up to the bar from the later ones above it."""
    signs = (1 if value > bar else -1 for value in islice(values, start, end))
    _, index = min(zip(accumulate(signs, initial=0), count(-start, -1)))
    return -index


def _onset(values: Values, index: int) -> int:
    """Go back over the values that were already on their way up."""
    while index > 1:
        level = min(typical(values, index - n, index - 1) for n in (_NEARBY, 5 * _NEARBY))
        margin = max(4 * noise(values, index - 5 * _NEARBY, index - 1), abs(level) / 2)
        raised = (n for n in range(index - 1, 0, -1) if not values[n] > level + margin)
        if (calm := next(raised, 0)) == index - 1:
            break
        index = calm + 1
    return index


def early_leap(values: Values, end: int) -> int | None:
    """Return the first of the values before `end` that towers above all before it."""
    early = list(values[:end])
    for index in range(3, len(early)):
        past = _sample(early, 0, index)
        if len(past) < 3 or not math.isfinite(early[index]):
            continue
        least = max(abs(max(past)), 3 * (max(past[-5:]) - min(past[-5:])))
        if least and early[index] - max(past) > least + 8 * noise(values, 0, 3 * end):
            return index
    return None


class Turn(NamedTuple):
    at: int  # the index of the lowest value
    end: float  # the level at which it ends


def turn_upward(values: Values) -> Turn | None:
    """Find the lowest point of a curve that ends clearly above it."""
    length = len(values)
    if length < 4 or (lowest := index_of_lowest(values)) is None or lowest >= length - 2:
        return None
    low, _ = _lowest_level(values, length, _smoothing(length))
    ending = max(2, length // 10)
    end = typical(values, length - ending, length)
    rise = min(end, typical(values, length - 1, length)) - low
    # A ratio means nothing for a loss that may be 0 or negative.
    scale = low if low > 0 else max(abs(low), values[0] - low)
    is_clear = rise > max(0.2 * scale, 3 * noise(values, lowest - ending, length))
    is_large = length >= 15 and end - low > 0.75 * scale and rise > 0.2 * scale
    return Turn(lowest, end) if is_clear or is_large else None


def is_running_sum(values: Values) -> bool:
    """Whether it begins by adding about as much at each step, as `total += loss` does.

    It may start again at each epoch. An explosion adds more each time, and a climb little at first.
    """
    gains = [after - before for before, after in pairwise(values[: 5 * _NEARBY])]
    rises = [gain for gain in gains if gain > 0]
    if len(rises) < max(0.8 * len(gains), 8):
        return False
    first, last = _median(rises[:5]), _median(rises[-5:])
    return 0 < values[0] < 2 * first and last < 2 * first


def classes_guessed(loss: float) -> int | None:
    """Return the usual number of classes among which a guess has this cross-entropy, if any."""
    return next((n for n in _USUAL_CLASS_COUNTS if abs(loss / math.log(n) - 1) < 0.015), None)


def falls_from(values: Values, share: float) -> bool:
    """Whether the curve ends lower than it is after this share of its length."""
    length, width = len(values), max(len(values) // 10, 1)
    place = min(max(round(share * length) - 1, 0), length - 1)
    then = typical(values, place - width // 2, place + width // 2 + 1)
    return typical(values, length - width, length) < then - 0.02 * abs(then)


def is_flat(values: Values, start: int = 0) -> bool:
    """Whether it is certain that the curve never falls. Too much noise leaves that open."""
    values = values[start:] if start else values
    length, width = len(values), max(len(values) // 5, 1)
    head, spread = typical(values, 0, width), noise(values, 0, length)
    low, _ = _lowest_level(values, length, width)
    doubt = 5 * spread / math.sqrt(min(width, _SAMPLE))
    first = max(_sample(values, 0, 3), default=head)
    falls_at_once = first - head > max(4 * spread, 0.02 * abs(head))
    dip = head - _lowest_level(values, length, _smoothing(length))[0]
    dips = dip > max(6 * spread, 0.05 * abs(head))
    is_level = head - low <= max(doubt, 0.01 * abs(head))
    return is_level and doubt <= 0.15 * abs(head) and not (falls_at_once or dips)


def _intervals(values: Values, size: int) -> Iterator[tuple[int, list[float], list[float]]]:
    """Yield each interval's start, its values, and the finite ones among them."""
    for start in range(0, len(values), size):
        part = list(values[start : start + size])
        is_sound = math.isfinite(sum(part))
        yield start, part, part if is_sound else list(filter(math.isfinite, part))


def index_of_lowest(values: Values) -> int | None:
    """Of the finite values."""
    parts = (
        (min(finite), start, part) for start, part, finite in _intervals(values, 4096) if finite
    )
    if (found := min(parts, default=None)) is None:
        return None
    low, start, part = found
    return start + part.index(low)


def thinned(values: Values) -> list[int]:
    """Return few enough indices to draw: both ends, and each interval's extremes and first NaN."""
    if len(values) <= 2 * _DRAWN_INTERVALS:
        return list(range(len(values)))
    kept = {0, len(values) - 1}
    for start, part, finite in _intervals(values, len(values) // _DRAWN_INTERVALS + 1):
        if finite:
            kept |= {start + part.index(min(finite)), start + part.index(max(finite))}
        if len(finite) < len(part):
            kept.add(start + list(map(math.isfinite, part)).index(False))
    return sorted(kept)


def eventful_stretches(values: Values, size: int, most: int) -> list[int]:
    """Return the starts of the intervals that stand out most from the one before each."""
    scores, level, reach = [], math.nan, 0.0
    for start, _, finite in _intervals(values, size):
        if not finite:
            continue
        top, middle = max(finite), _median(finite[:: size // 15 | 1])
        if scale := abs(level) + reach:
            scores.append(((top - level) / scale if start else math.inf, start))
        level, reach = middle, top - middle
    scores = [score for score in scores if not math.isnan(score[0])]
    return sorted(start for _, start in sorted(scores, reverse=True)[:most])
