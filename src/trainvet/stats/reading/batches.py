"""The task that reads neighbouring small tensors, and summarises them in one call of the kernel."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent
from trainvet.parallel.tasks import can_read_in_parallel
from trainvet.stats import kernel
from trainvet.stats.dense_layout import DenseLayout
from trainvet.stats.reading.joined_reads import Ranges
from trainvet.stats.reading.read_tasks import MAX_BUFFER_SIZE, thread_buffer

if TYPE_CHECKING:
    from trainvet.stats.sketches.sketch import Sketch

MAX_SIZE = 2 << 20  # of a small tensor, in bytes
# More would leave the cache. With less, Python would more often start from a cold one.
_BYTES_PER_BATCH = 4 << 20
_MIN_MEAN_SIZE_FOR_THREADS = 16 << 10  # below it, most of the time is spent in Python


class Work(NamedTuple):
    """The first ranges hold tensors, one for each layout. The rest are only verified."""

    ranges: Ranges
    layouts: list[DenseLayout]
    is_verified: list[bool]  # for each range: whether its checksum is wanted

    def take(self, numbers: Sequence[int]) -> Work:
        """`numbers` must ascend."""
        ranges, layouts, is_verified = self
        own_layouts = [layouts[k] for k in numbers if k < len(layouts)]
        return Work(ranges.take(numbers), own_layouts, [is_verified[k] for k in numbers])


@dataclass(slots=True)
class Batch:
    """Its share of the work is copied out only when it runs, since many may be waiting."""

    work: Work
    numbers: Sequence[int]  # of its ranges, ascending
    cost: int
    is_thread_safe: bool

    def __reduce__(self) -> tuple[Any, ...]:
        own, numbers = self.work.take(self.numbers), range(len(self.numbers))
        return Batch, (own, numbers, self.cost, self.is_thread_safe)


class BatchResult(NamedTuple):
    """Its ranges are counted from 0."""

    layouts: list[DenseLayout]
    rows: bytes
    tiny_bytes: dict[int, bytes]
    crcs: list[int]  # of the verified ranges
    failures: dict[int, Absent]
    sketches: list[Sketch]


def batches_for(work: Work) -> Iterator[Batch]:
    sizes, files = work.ranges.sizes, work.ranges.files
    for numbers in work.ranges.batches(_BYTES_PER_BATCH):
        cost = sum(map(sizes.__getitem__, numbers))
        is_for_threads = cost >= _MIN_MEAN_SIZE_FOR_THREADS * len(numbers) and all(
            can_read_in_parallel(Storage(file)) for file in {files[k] for k in numbers}
        )
        yield Batch(work, array("I", sorted(numbers)), cost, is_for_threads)


def run_batch(batch: Batch, is_sketched: bool) -> BatchResult:
    ranges, layouts, is_verified = batch.work.take(batch.numbers)
    data, offsets, errors = ranges.read(thread_buffer(MAX_BUFFER_SIZE))
    verified = compress(zip(offsets, ranges.sizes, strict=True), is_verified)
    crcs = [kernel.crc32(data[at : at + size]) for at, size in verified]
    dtypes, sketches = [layout.dtype for layout in layouts], []
    if is_sketched:  # imported here, since other commands would start more slowly
        from trainvet.stats.reading.sketch_tasks import sketch_rows

        samples: list[bytes] = []
        rows = kernel.summarize_spans(data, offsets, ranges.sizes, dtypes, samples)
        sketches = sketch_rows(data, offsets, layouts, rows, samples)
    else:
        rows = kernel.summarize_spans(data, offsets, ranges.sizes, dtypes)
    tiny_bytes = {
        k: data[offsets[k] : offsets[k] + layout.size].tobytes()
        for k, layout in enumerate(layouts)
        if layout.is_tiny
    }
    failures = {k: Absent.of(error) for k, error in errors.items()}
    return BatchResult(layouts, rows, tiny_bytes, crcs, failures, sketches)
