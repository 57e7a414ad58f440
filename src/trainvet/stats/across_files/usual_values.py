"""Telling the files whose values stand apart from the rest, in bounded memory.

A figure stands out if it is many interquartile ranges from the median, if a gap parts it from the
other files' figures, so that a long tail is no fault, and if the difference is enough to matter.
"""

from __future__ import annotations

import heapq
import math
from array import array
from collections.abc import Container, Iterator

from trainvet.core.text import percent, rounded
from trainvet.stats.summary import Summary

LEAST_FILES = 5
SHARES = ("NaN", "Inf")
_SPARSE = 0.9  # the share of zeros from which a file may well have nothing else
_MOST_KEPT, _MOST_EXTREMES = 512, 64
_RANGES, _GAP = 8, 2.5
_LEAST_VALUES_FOR_STD = 30
_RARE = 0.02  # where the usual figure never varies, the share of files that may differ by fault


class _Spread:
    """One figure of each file: an even sample of them, and the extremes."""

    __slots__ = ("count", "highs", "kept", "lows", "step")

    def __init__(self) -> None:
        self.kept, self.step, self.count = array("d"), 1, 0
        self.lows: list[float] = []  # negated
        self.highs: list[float] = []

    def add(self, value: float) -> None:
        # Scattered by a multiplicative hash, or a yearly cycle in the files could alias.
        if self.count * 2654435761 % 2**32 * self.step < 2**32:
            self.kept.append(value)
            if len(self.kept) == 2 * _MOST_KEPT:
                self.kept, self.step = self.kept[::2], 2 * self.step
        self.count += 1
        for heap, signed in ((self.lows, -value), (self.highs, value)):
            if len(heap) < _MOST_EXTREMES:
                heapq.heappush(heap, signed)
            elif signed > heap[0]:
                heapq.heapreplace(heap, signed)

    @property
    def median(self) -> float:
        return sorted(self.kept)[len(self.kept) // 2] if self.kept else 0.0

    def fences(self, least: float) -> tuple[float, float, float] | None:
        """The greatest figure that is too low, the median, and the least that is too high."""
        if self.count < LEAST_FILES:
            return None
        ordered = sorted(self.kept)
        first, median, third = (
            ordered[round(share * (len(ordered) - 1))] for share in (0.25, 0.5, 0.75)
        )
        known = {*ordered, *self.highs, *(-value for value in self.lows)}
        differing = sum(value != median for value in ordered)
        if first == third and differing > max(2, _RARE * len(ordered)) and len(known) <= 3:
            return -math.inf, median, math.inf  # such as a flag that is set now and then

        def fence(side: int) -> float:
            before = 0.0
            for value in sorted(
                (v for v in known if side * (v - median) > 0), key=lambda v: side * v
            ):
                distance = abs(value - median)
                if (
                    distance > _RANGES * (third - first)
                    and distance > _GAP * before
                    and distance > least
                ):
                    return value
                before = distance
            return side * math.inf

        return fence(-1), median, fence(1)


class Norms:
    """What is usual at one path."""

    def __init__(self) -> None:
        self._spreads = {name: _Spread() for name in ("mean", "min", "max", "std", *SHARES)}
        self._fences: dict[str, tuple[float, float, float]] = {}
        self._std = 0.0  # within a usual file
        self._is_sparse = False

    def add(self, summary: Summary) -> None:
        for name, value in _figures(summary):
            self._spreads[name].add(value)

    def settle(self, whole: Summary) -> None:
        self._is_sparse = whole.zeros > _SPARSE * whole.finite
        medians = {name: spread.median for name, spread in self._spreads.items()}
        span = medians["max"] / 2 - medians["min"] / 2
        std = math.exp(medians["std"]) if self._spreads["std"].count else 0.0
        least = {"mean": std / 2, "min": 2 * span, "max": 2 * span, "std": math.log(4)}
        least |= dict.fromkeys(SHARES, math.log(2))
        found = {name: spread.fences(least[name]) for name, spread in self._spreads.items()}
        self._fences = {name: fences for name, fences in found.items() if fences}
        self._std, self._spreads = std, {}

    def oddities(self, summary: Summary, normal: Container[str]) -> Iterator[str]:
        """`normal` has those of SHARES that most files have. The others are findings as it is."""
        for name, value in _figures(summary):
            low, median, high = self._fences.get(name, (-math.inf, 0, math.inf))
            if low < value < high:
                continue
            if name in SHARES:
                if name in normal:
                    usual = percent(round(1e6 / (1 + math.exp(-median))), 10**6)
                    total = summary.finite + summary.nan + summary.inf
                    own = summary.nan if name == "NaN" else summary.inf
                    yield f"{percent(own, total)} {name}, usually {usual}"
            elif self._is_harmless(name, value - median, summary):
                continue
            elif name == "std":
                yield f"std {rounded(summary.std)}, usually {rounded(math.exp(median))}"
            else:
                yield f"{name} {rounded(value, 4)}, usually {rounded(median, 4)}"

    def _is_harmless(self, name: str, excess: float, summary: Summary) -> bool:
        if self._is_sparse and summary.zeros == summary.finite:
            return True
        # A small last batch has a narrow range and an unsteady mean, and is sound.
        if name == "mean":
            return abs(excess) < 6 * self._std / math.sqrt(summary.finite)
        return (name == "min" and excess > 0) or (name == "max" and excess < 0)


def _figures(summary: Summary) -> Iterator[tuple[str, float]]:
    """The std as a logarithm and the shares as log-odds, so that 99.99% is far from 100%."""
    if summary.finite:
        yield from (("mean", summary.mean), ("min", summary.min), ("max", summary.max))
    if summary.finite >= _LEAST_VALUES_FOR_STD:
        yield "std", math.log(min(max(summary.std, 1e-300), 1e300))
    if total := summary.finite + summary.nan + summary.inf:
        yield "NaN", math.log((summary.nan + 0.5) / (total - summary.nan + 0.5))
        yield "Inf", math.log((summary.inf + 0.5) / (total - summary.inf + 0.5))
