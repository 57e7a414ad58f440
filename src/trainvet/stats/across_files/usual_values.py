"""The usual range of each statistic at one path, found in bounded memory.

A value is an outlier if it is many interquartile ranges from the median, if a gap separates it from
the other files' values (so that a long tail is not one), and if the difference is enough to matter.

Rasters of rare events have no usual range: many are empty, so any event is far from the median.
They are compared with the other files that have events.
"""

import heapq
import math
from array import array
from collections.abc import Iterator

from trainvet.stats.summary import Summary

MIN_FILES_FOR_OUTLIERS = 5
MIN_SPARSE_SHARE = 0.9  # of zeros, from which a file may well have nothing else
_SAMPLE_SIZE, _MAX_EXTREMES = 512, 64
_MIN_IQRS, _MIN_GAP_RATIO = 8, 2.5
_MIN_VALUES_FOR_STD = 30
_MAX_OUTLIER_SHARE = 0.02  # of the files, where a statistic is otherwise constant
_MIN_EMPTY_SHARE = 0.25  # of the files, from which events count as rare
_MAX_EVENT_RATIO = 20  # to the largest value of a usual file with events
_FILL_VALUES = (-999, -9999, -99999, -32767, -32768, 9999, 65535)
_MIN_HUGE_FILL_VALUE = 1e20


def is_in_sample(index: int, step: int) -> bool:
    """Pick one file in `step` by a multiplicative hash, or a yearly cycle in them could alias."""
    return index * 2654435761 % 2**32 * step < 2**32


class Distribution:
    """One statistic over all files: an even sample of its values, and the extremes."""

    __slots__ = ("_highs", "_lows", "count", "sample", "step")

    def __init__(self) -> None:
        self.sample, self.step, self.count = array("d"), 1, 0
        # Heaps, which are empty as long as the sample has every value.
        self._lows: list[float] = []  # negated
        self._highs: list[float] = []

    def add(self, value: float) -> None:
        if self.step == 1:
            self.sample.append(value)
        else:
            heapq.heappushpop(self._lows, -value)
            heapq.heappushpop(self._highs, value)
            if is_in_sample(self.count, self.step):
                self.sample.append(value)
        self.count += 1
        if len(self.sample) == 2 * _SAMPLE_SIZE:
            self._lows = self._lows or sorted(-value for value in self.sample)[-_MAX_EXTREMES:]
            self._highs = self.highs
            self.sample, self.step = self.sample[::2], 2 * self.step

    @property
    def highs(self) -> list[float]:
        """The largest values."""
        return self._highs or sorted(self.sample)[-_MAX_EXTREMES:]

    @property
    def median(self) -> float:
        return sorted(self.sample)[len(self.sample) // 2] if self.sample else 0.0

    def thresholds(self, min_distance: float) -> tuple[float, float, float]:
        """Return the largest value that is too low, the median, and the smallest too high one."""
        if self.count < MIN_FILES_FOR_OUTLIERS:
            return -math.inf, 0, math.inf
        ordered = sorted(self.sample)
        q1, median, q3 = (ordered[round(q * (len(ordered) - 1))] for q in (0.25, 0.5, 0.75))
        known = {*ordered, *self._highs, *(-value for value in self._lows)}
        differing = sum(value != median for value in ordered)
        if q1 == q3 and not _are_few(differing, len(ordered)) and len(known) <= 3:
            return -math.inf, median, math.inf  # such as a flag that is set now and then

        def first_outlier(side: int) -> float:
            previous = 0.0
            for value in sorted((v for v in known if side * (v - median) > 0), reverse=side < 0):
                distance = abs(value - median)
                if distance > max(min_distance, _MIN_IQRS * (q3 - q1), _MIN_GAP_RATIO * previous):
                    return value
                previous = distance
            return side * math.inf

        return first_outlier(-1), median, first_outlier(1)


class _RareEvents:
    """The files at one path that are all zero, nearly so, or mostly something else."""

    __slots__ = ("empty", "files", "filled", "largest", "peaks", "sparse")

    def __init__(self) -> None:
        self.files = self.empty = self.sparse = self.filled = 0
        self.peaks: Distribution | None = None  # of the largest magnitude in a file with events
        self.largest = math.inf  # that is no outlier

    def add(self, summary: Summary) -> None:
        if not summary.finite:
            return
        self.files += 1
        self.empty += summary.zeros == summary.finite
        self.sparse += summary.zeros > MIN_SPARSE_SHARE * summary.finite
        self.filled += _is_filled(summary)
        peak = max(summary.min, summary.max, key=abs)
        if peak and not _is_fill_value(peak):
            self.peaks = self.peaks or Distribution()
            self.peaks.add(abs(peak))

    def finish(self) -> bool:
        """Return whether the files are rasters of rare events."""
        peaks, self.peaks = self.peaks, None
        if self.empty <= _MIN_EMPTY_SHARE * self.files or 2 * self.sparse <= self.files:
            return False
        if peaks:
            usual = sorted(peaks.sample)[(len(peaks.sample) - 1) // 2]
            self.largest = _MAX_EVENT_RATIO * usual
            for peak in sorted({*peaks.sample, *peaks.highs}):  # a long tail has no gap
                if peak <= self.largest:
                    self.largest = max(self.largest, _MIN_GAP_RATIO * peak)
        return True

    def explain(self, summary: Summary) -> bool:
        """Return whether a file's values are events like those of the others."""
        if _is_filled(summary) and _are_few(self.filled, self.files):
            return False
        extremes = (summary.min, summary.max)
        return not any(abs(value) > self.largest or _is_fill_value(value) for value in extremes)


def _is_filled(summary: Summary) -> bool:
    return 2 * summary.zeros < summary.finite


def _is_fill_value(value: float) -> bool:
    return value in _FILL_VALUES or abs(value) >= _MIN_HUGE_FILL_VALUE


def _are_few(files: int, total: int) -> bool:
    return files <= max(2, _MAX_OUTLIER_SHARE * total)


class UsualValues:
    """Takes each file's summary at one path. After `finish`, it can find their outliers."""

    def __init__(self) -> None:
        names = ("mean", "min", "max", "std", "nan", "inf")
        self._distributions = {name: Distribution() for name in names}
        self._events = _RareEvents()

    def add(self, summary: Summary) -> None:
        self._events.add(summary)
        for name, value in _statistics(summary):
            self._distributions[name].add(value)

    def finish(self, merged: Summary) -> None:
        found, self._distributions = self._distributions, {}
        self._is_sparse = merged.zeros > MIN_SPARSE_SHARE * merged.finite
        self._has_rare_events = self._events.finish()
        self._std = math.exp(found["std"].median) if found["std"].count else 0.0  # of a usual file
        span = 2 * (found["max"].median / 2 - found["min"].median / 2)
        min_distances = {"mean": self._std / 2, "min": span, "max": span, "std": math.log(4)}
        min_distances |= {"nan": math.log(2), "inf": math.log(2)}
        self._thresholds = {name: found[name].thresholds(min_distances[name]) for name in found}

    def outliers(self, summary: Summary) -> Iterator[tuple[str, float]]:
        """Yield the name and the usual value of each outlier. For "nan" and "inf" it is a share."""
        for name, value in _statistics(summary):
            low, median, high = self._thresholds[name]
            if low < value < high:
                continue
            if name in ("nan", "inf"):
                yield name, 1 / (1 + math.exp(-median))
            elif not self._is_harmless(name, value - median, summary):
                yield name, math.exp(median) if name == "std" else median

    def _is_harmless(self, name: str, excess: float, summary: Summary) -> bool:
        if self._is_sparse and summary.zeros == summary.finite:
            return True
        if self._has_rare_events and self._events.explain(summary):
            return True
        # A small last batch has a narrow range and a noisy mean, and is valid.
        if name == "mean":
            return abs(excess) < 6 * self._std / math.sqrt(summary.finite)
        return (name == "min" and excess > 0) or (name == "max" and excess < 0)


def _statistics(summary: Summary) -> list[tuple[str, float]]:
    """Return the std as a logarithm and shares as log-odds, so that 99.99% is far from 100%."""
    finite, nan, inf = summary.finite, summary.nan, summary.inf
    found = [("mean", summary.mean), ("min", summary.min), ("max", summary.max)] if finite else []
    if finite >= _MIN_VALUES_FOR_STD:
        found.append(("std", math.log(min(max(summary.std, 1e-300), 1e300))))
    if finite or nan or inf:
        found.append(("nan", math.log((nan + 0.5) / (finite + inf + 0.5))))
        found.append(("inf", math.log((inf + 0.5) / (finite + nan + 0.5))))
    return found
