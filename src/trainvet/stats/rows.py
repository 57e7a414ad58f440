"""The results of small tensors, packed as rows of one buffer.

As objects they would take ten times the memory, and longer to make than to compute.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from trainvet.stats.summary import Summary

if TYPE_CHECKING:
    from typing_extensions import Buffer

BINS = 8
# As Row in _rows.h. The first NaN and Inf are counted in the order in which values are stored.
_COUNTS = ("finite", "nan", "inf", "negative_inf", "zeros", "level", "first_nan", "first_inf")
_MOMENTS = ("min", "max", "origin", "offset", "m2")
ROW = struct.Struct(f"8I5d{BINS}H")
_SUMMARY = struct.Struct("6I8x5d")
_FIRSTS = {"nan": struct.Struct("4xI16xI"), "inf": struct.Struct("8xI16xI")}
_HISTOGRAM = struct.Struct(f"72x{BINS}H")


def summary_in(rows: Buffer, number: int, sample: bytes = b"") -> Summary:
    fields = _SUMMARY.unpack_from(rows, number * ROW.size)
    return Summary._make((*fields[:5], *fields[6:], sample, fields[5]))


def first_in(rows: Buffer, number: int, kind: str) -> tuple[int, ...]:
    """Return the count of "nan" or "inf", and the position of the first."""
    return _FIRSTS[kind].unpack_from(rows, number * ROW.size)


def histogram_in(rows: Buffer, number: int) -> tuple[int, ...] | None:
    counts = _HISTOGRAM.unpack_from(rows, number * ROW.size)
    return counts if any(counts) else None


def column_in(rows: Buffer, name: str) -> list[Any]:
    if name in _COUNTS:
        return memoryview(rows).cast("I")[_COUNTS.index(name) :: ROW.size // 4].tolist()
    first = len(_COUNTS) // 2 + _MOMENTS.index(name)
    return memoryview(rows).cast("d")[first :: ROW.size // 8].tolist()


def spread_bins(
    parts: Iterable[tuple[Summary, tuple[int, ...] | None]], low: float, width: float
) -> list[float]:
    """Spread each part's histogram over common bins that start at `low`, by their overlap.

    `width` is half that of a bin, since the whole may overflow.
    """
    heights = [0.0] * BINS
    for summary, histogram in parts:
        if not summary.finite:
            continue
        counts = histogram or (1,)
        first, last = ((value / 2 - low / 2) / width for value in (summary.min, summary.max))
        step, weight = (last - first) / len(counts), summary.finite / (sum(counts) or 1)
        for number, count in enumerate(counts):
            start = first + number * step
            index = min(int(start), BINS - 1)
            inside = min((index + 1 - start) / step, 1) if step else 1
            heights[index] += count * weight * inside
            heights[min(index + 1, BINS - 1)] += count * weight * (1 - inside)
    return heights
