"""Differences in NumPy, for what the C kernel skips: other dtypes and extreme values."""

import math
import sys

import numpy as np

from trainvet.core.dtypes import Array, DType, widen
from trainvet.core.tensor_data.sparse import Sparse
from trainvet.stats.pairs.casts import can_be_cast, rounds_to
from trainvet.stats.pairs.difference import (
    A_IS_NO_CAST,
    B_IS_NO_CAST,
    NO_CAST,
    Difference,
    Tolerance,
)

_BLOCK_SIZE = 1 << 15  # elements; their float64 copies stay in the cache
_SAFE_SQUARES = (1e-200, 1e200)


def compare_raw(types: tuple[DType, DType], a: Array, b: Array, tolerance: Tolerance) -> Difference:
    a, b = a.reshape(-1), b.reshape(-1)
    first, second = types
    are_numeric = first.is_numeric and second.is_numeric
    if not are_numeric or first.values_per_element != second.values_per_element:
        is_text = a.dtype.kind == b.dtype.kind in "SU"  # whose widths may differ
        is_same = np.array_equal(a, b) if is_text else a.tobytes() == b.tobytes()
        return Difference(differs=not is_same, no_cast=NO_CAST)
    total = Difference()
    total.no_cast |= 0 if can_be_cast(second, first) else A_IS_NO_CAST
    total.no_cast |= 0 if can_be_cast(first, second) else B_IS_NO_CAST
    for start in range(0, len(a), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        x, y = widen(first, a[block]).reshape(-1), widen(second, b[block]).reshape(-1)
        total.add(part := _compare_values(x, y, tolerance))
        if part.max_abs and total.is_cast:
            is_finite = np.isfinite(x)
            x, y = x[is_finite], y[is_finite]
            if not (total.no_cast & A_IS_NO_CAST or rounds_to(y, second, x, first)):
                total.no_cast |= A_IS_NO_CAST
            if not (total.no_cast & B_IS_NO_CAST or rounds_to(x, first, y, second)):
                total.no_cast |= B_IS_NO_CAST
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
    result = _compare_values(a, b, tolerance)
    result.no_cast = NO_CAST
    return result


def _compare_values(a: Array, b: Array, tolerance: Tolerance) -> Difference:
    with np.errstate(all="ignore"):
        result, gap = Difference(), a - b
        sums = _sums(a, b, gap)
        if not all(map(math.isfinite, sums)):
            is_finite = np.isfinite(a) & np.isfinite(b)
            is_same = (a == b) | (np.isnan(a) & np.isnan(b))
            result.non_finite = int(np.count_nonzero(~(is_finite | is_same)))
            a, b, gap = a[is_finite], b[is_finite], gap[is_finite]
            sums = _sums(a, b, gap)
        if not _SAFE_SQUARES[0] < max(sums[:2]) < _SAFE_SQUARES[1]:
            largest = float(max(np.abs(a).max(initial=0), np.abs(b).max(initial=0)))
            result.exponent = math.frexp(min(largest or 1.0, sys.float_info.max))[1] - 1
            unit = math.ldexp(1, result.exponent)
            sums = _sums(a / unit, b / unit, a / unit - b / unit)
        distance = np.abs(gap)
        result.finite, result.sums = len(gap), sums
        result.max_abs = float(distance.max(initial=0))
        exceeds = result.max_abs > tolerance.absolute
        if exceeds and tolerance.relative:
            exceeds = bool((distance > tolerance.absolute + tolerance.relative * np.abs(b)).any())
    result.differs = exceeds or result.non_finite > 0
    result.no_cast = NO_CAST if result.non_finite else 0
    return result


def _sums(a: Array, b: Array, gap: Array) -> tuple[float, ...]:
    return tuple(float(np.vdot(x, y).real) for x, y in ((a, a), (b, b), (a, b), (gap, gap)))
