"""Comparing values that are in memory: in the C kernel, or else in NumPy."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import cache
from itertools import chain

from trainvet.core.dtypes import DTYPES, Array, DType, byte_table
from trainvet.core.tensor_data.gather import row_major_bytes
from trainvet.stats import kernel
from trainvet.stats.pairs.casts import PRECISIONS, can_be_cast
from trainvet.stats.pairs.difference import COLUMNS, FLAGS, NEEDS_NUMPY, Difference, Tolerance

Types = tuple[DType, DType]
Span = tuple[int, int, int]  # an offset in each buffer, and the number of elements
_Format = tuple[str, bytes, int, int]


def compare_ranges(
    types: Types, a: memoryview, b: memoryview, spans: Sequence[Span], tolerance: Tolerance
) -> array[float]:
    """Return the row of each span's Difference."""
    first, second = types
    if kernel.distances and (formats := _formats(first.name, second.name)):
        flat = array("q", list(chain.from_iterable(spans)))
        rows = array("d", kernel.distances(a, b, flat, *formats, *tolerance))
    else:
        rows = array("d", [NEEDS_NUMPY]) * (len(spans) * COLUMNS)
    if NEEDS_NUMPY in (flags := rows[FLAGS::COLUMNS]):
        import numpy as np

        from trainvet.stats.pairs.numpy_difference import compare_raw

        for n in (n for n, flag in enumerate(flags) if flag == NEEDS_NUMPY):
            in_a, in_b, count = spans[n]
            x = np.frombuffer(a, first.raw_dtype, count, in_a)
            y = np.frombuffer(b, second.raw_dtype, count, in_b)
            rows[n * COLUMNS : (n + 1) * COLUMNS] = compare_raw(types, x, y, tolerance).row()
    return rows


def compare_bytes(types: Types, a: memoryview, b: memoryview, tolerance: Tolerance) -> Difference:
    span = 0, 0, len(a) // types[0].size
    return Difference.of(compare_ranges(types, a, b, [span], tolerance))


def compare_arrays(types: Types, a: Array, b: Array, tolerance: Tolerance) -> Difference:
    from trainvet.stats.pairs.numpy_difference import compare_raw

    if not all(map(kernel.reads_directly, types)):
        return compare_raw(types, a, b, tolerance)
    return compare_bytes(types, row_major_bytes(a), row_major_bytes(b), tolerance)


@cache
def _formats(*names: str) -> tuple[_Format, ...] | None:
    """Describe both dtypes to the kernel, or return None if it cannot compare them."""
    formats = []
    for own, other in ([DTYPES.get(name) for name in order] for order in (names, names[::-1])):
        if not (own and other and kernel.reads_directly(own)):
            return None
        precision = PRECISIONS.get(own.name) if can_be_cast(other, own) else (0, 0)
        if precision is None:
            return None
        formats.append((own.name, byte_table(own.name), *precision))
    return tuple(formats)
