"""Comparing many small pairs with few reads, and one call of the kernel for each two dtypes."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainvet.core.dtypes import DTYPES
from trainvet.core.tensor import Absent, Tensor
from trainvet.parallel.tasks import can_read_in_parallel
from trainvet.stats.dense_layout import DenseLayout
from trainvet.stats.pairs.buffers import compare_bytes, compare_ranges
from trainvet.stats.pairs.difference import DifferenceTable, Tolerance
from trainvet.stats.reading.read_tasks import thread_buffer
from trainvet.stats.reading.small_views import SmallViews

_PAIRS_SORTED_AT_ONCE = 1 << 13  # bounds the memory that sorting by position takes


class SmallPairs(NamedTuple):
    """Parallel lists."""

    numbers: array[int]  # among all pairs
    a: list[Tensor]
    b: list[Tensor]
    layouts_a: list[DenseLayout]
    layouts_b: list[DenseLayout]

    @property
    def cost(self) -> int:
        return sum([layout.size for layout in (*self.layouts_a, *self.layouts_b)])

    def take(self, positions: Sequence[int]) -> SmallPairs:
        numbers, *others = ([column[k] for k in positions] for column in self)
        return SmallPairs._make([array("q", numbers), *others])

    def batches(self, tolerance: Tolerance) -> Iterator[Batch]:
        """Yield them in the order in which A has stored them."""
        for start in range(0, len(self.a), _PAIRS_SORTED_AT_ONCE):
            part = SmallPairs._make(side[start : start + _PAIRS_SORTED_AT_ONCE] for side in self)
            for positions in SmallViews(part.a, part.layouts_a).ranges.batches():
                pairs = part.take(positions)
                yield Batch(pairs, tolerance, pairs.cost)


class Batch(NamedTuple):
    """A task of `run_tasks`."""

    pairs: SmallPairs
    tolerance: Tolerance
    cost: int

    @property
    def is_thread_safe(self) -> bool:
        tensors = (*self.pairs.a, *self.pairs.b)
        return all(can_read_in_parallel(s) for tensor in tensors for s in tensor.storages)

    def compare(self) -> DifferenceTable:
        pairs, buffer = self.pairs, thread_buffer()
        a, b = SmallViews(pairs.a, pairs.layouts_a), SmallViews(pairs.b, pairs.layouts_b)
        x, y = a.ranges.read(buffer[: len(buffer) // 2]), b.ranges.read(buffer[len(buffer) // 2 :])
        table = DifferenceTable(len(pairs.a))
        table.failures = {n: Absent.of(error) for n, error in (y.failures | x.failures).items()}
        by_dtypes = defaultdict[tuple[str, str], list[int]](list)
        for n, (one, other) in enumerate(zip(a.layouts, b.layouts, strict=True)):
            if n in table.failures:
                continue
            if one is other or (one.is_row_major and other.is_row_major):
                by_dtypes[one.dtype, other.dtype].append(n)
            else:
                types = DTYPES[one.dtype], DTYPES[other.dtype]
                in_order = a.row_major(x, n), b.row_major(y, n)
                table[n] = compare_bytes(types, *in_order, self.tolerance)
        for (first, second), members in by_dtypes.items():
            types, sizes = (DTYPES[first], DTYPES[second]), a.ranges.sizes
            spans = [(x.offsets[n], y.offsets[n], sizes[n] // types[0].size) for n in members]
            table.put_rows(members, compare_ranges(types, x.data, y.data, spans, self.tolerance))
        return table
