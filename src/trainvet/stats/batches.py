"""Small tensors, read with their neighbours and summarised many in one call of the kernel."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent
from trainvet.parallel.tasks import can_read_in_parallel
from trainvet.stats import kernel
from trainvet.stats.dense_layout import DenseLayout
from trainvet.stats.joined_reads import Ranges
from trainvet.stats.read_tasks import MAX_BUFFER_SIZE, thread_buffer

if TYPE_CHECKING:
    from trainvet.stats.sketch import Sketch

MAX_SIZE = 2 << 20  # of a small tensor, in bytes
# More would leave the cache. With less, Python would more often start from a cold one.
_BYTES_PER_BATCH = 4 << 20


class Batch(NamedTuple):
    """Its first ranges hold tensors, one for each layout. The rest are only verified."""

    numbers: list[int]  # of its ranges, among all
    ranges: Ranges
    layouts: list[DenseLayout]
    is_verified: list[bool]  # for each range: whether its checksum is wanted
    cost: int
    is_thread_safe: bool


class BatchResult(NamedTuple):
    rows: bytes
    tiny_bytes: dict[int, bytes]
    crcs: list[int]  # of the verified ranges
    failures: dict[int, Absent]
    sketches: list[Sketch]


def batches_for(
    ranges: Ranges, layouts: Sequence[DenseLayout], is_verified: Sequence[bool]
) -> Iterator[Batch]:
    """The arguments are as in a `Batch`."""
    for numbers in ranges.batches(_BYTES_PER_BATCH):
        numbers.sort()
        own, tensors = ranges.take(numbers), numbers[: bisect_left(numbers, len(layouts))]
        is_thread_safe = all(can_read_in_parallel(Storage(file)) for file in set(own.files))
        flags = [is_verified[k] for k in numbers]
        own_layouts = [layouts[k] for k in tensors]
        yield Batch(numbers, own, own_layouts, flags, sum(own.sizes), is_thread_safe)


def run_batch(batch: Batch, sketches: bool) -> BatchResult:
    data, offsets, errors = batch.ranges.read(thread_buffer(MAX_BUFFER_SIZE))
    sizes, layouts = batch.ranges.sizes, batch.layouts
    verified = compress(zip(offsets, sizes, strict=True), batch.is_verified)
    crcs = [kernel.crc32(data[at : at + size]) for at, size in verified]
    dtypes = [layout.dtype for layout in layouts]
    samples: list[bytes] = []
    rows = kernel.summarize_spans(data, offsets, sizes, dtypes, samples if sketches else None)
    tiny_bytes = {
        k: data[offsets[k] : offsets[k] + layout.size].tobytes()
        for k, layout in enumerate(layouts)
        if layout.is_tiny
    }
    failures = {k: Absent.of(error) for k, error in errors.items()}
    if not sketches:
        return BatchResult(rows, tiny_bytes, crcs, failures, [])
    from trainvet.stats.sketch_tasks import sketch_rows  # other commands would start more slowly

    return BatchResult(
        rows, tiny_bytes, crcs, failures, sketch_rows(data, offsets, layouts, rows, samples)
    )
