"""Differences in NumPy, for what the C kernel skips: other dtypes, NaN, Inf and extremes."""

import math

import numpy as np

from trainvet.core.dtypes import Array, DType, widen
from trainvet.core.tensor_data.sparse import Sparse
from trainvet.stats.pairs.difference import Difference, Tolerance, are_in_range, to_decimals

_BLOCK_SIZE = 1 << 15  # elements; their float64 copies stay in the cache


def compare_raw(types: tuple[DType, DType], a: Array, b: Array, tolerance: Tolerance) -> Difference:
    a, b = a.reshape(-1), b.reshape(-1)
    first, second = types
    are_numeric = first.is_numeric and second.is_numeric
    if not are_numeric or first.values_per_element != second.values_per_element:
        is_text = a.dtype.kind == b.dtype.kind in "SU"  # whose widths may differ
        is_same = np.array_equal(a, b) if is_text else a.tobytes() == b.tobytes()
        return Difference(differs=not is_same)
    total = Difference()
    for start in range(0, len(a), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        x, y = widen(first, a[block]).reshape(-1), widen(second, b[block]).reshape(-1)
        total.add(_compare_values(x, y, tolerance))
    # Beyond 2**53, integers that differ can be the same float.
    is_exact = first is second and first.kind == "int" and not any(tolerance)
    if is_exact and not total.differs and (a != b).any():
        total.differs = True
        total.max_abs = float((np.maximum(a, b) - np.minimum(a, b)).max())
    return total


def compare_sparse(first: Sparse, second: Sparse, tolerance: Tolerance) -> Difference:
    """Compare the positions that either tensor stores."""
    sides = [list(side.entries()) for side in (first, second)]
    stored = [positions for side in sides for positions, _ in side]
    union = np.unique(np.concatenate([np.empty(0, np.int64), *stored]))
    kind = np.result_type(np.float64, *(values.dtype for side in sides for _, values in side[:1]))
    a, b = np.zeros(len(union), kind), np.zeros(len(union), kind)
    for side, into in zip(sides, (a, b), strict=True):
        for positions, values in side:
            into[np.searchsorted(union, positions)] = values
    return _compare_values(a, b, tolerance)


def _compare_values(a: Array, b: Array, tolerance: Tolerance) -> Difference:
    with np.errstate(all="ignore"):
        result, gap = Difference(), a - b
        sums, unit = _sums(a, b, gap), 1.0
        if not all(map(math.isfinite, sums)):
            is_finite = np.isfinite(a) & np.isfinite(b)
            is_same = (a == b) | (np.isnan(a) & np.isnan(b))
            result.non_finite = int(np.count_nonzero(~(is_finite | is_same)))
            a, b, gap = a[is_finite], b[is_finite], gap[is_finite]
            sums = _sums(a, b, gap)
        if not are_in_range(sums):
            unit = float(max(np.abs(a).max(initial=0), np.abs(b).max(initial=0))) or 1.0
            sums = _sums(a / unit, b / unit, a / unit - b / unit)
        distance = np.abs(gap)
        result.finite, result.sums = len(gap), to_decimals(sums, unit)
        result.max_abs = float(distance.max(initial=0))
        exceeds = result.max_abs > tolerance.absolute
        if exceeds and tolerance.relative:
            exceeds = bool((distance > tolerance.absolute + tolerance.relative * np.abs(b)).any())
    result.differs = exceeds or result.non_finite > 0
    return result


def _sums(a: Array, b: Array, gap: Array) -> tuple[float, ...]:
    return tuple(float(np.vdot(x, y).real) for x, y in ((a, a), (b, b), (a, b), (gap, gap)))
