"""Copying tensors into one file, and verifying them on the way.

The header comes first and lists the tensors, but corruption shows only when a tensor is read. So
an intact source is copied once, and a corrupt one again without the tensors that failed.
"""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse, groupby
from typing import BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from trainvet.contents.copying import write_tensor
from trainvet.core import limits
from trainvet.core.dtypes import DTYPES
from trainvet.core.errors import TrainvetError
from trainvet.core.storage import Storage, allowed_work
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tree import Document, Path
from trainvet.parallel.tasks import Progress, split_into_jobs
from trainvet.sources import can_be_written, write_header
from trainvet.stats.measure import measure
from trainvet.stats.reading.checksums import BAD_CHECKSUM, ChecksumProblems
from trainvet.stats.reading.read_tasks import thread_buffer
from trainvet.stats.reading.small_views import SmallViews, small_layout

_BYTES_PER_BATCH, _TENSORS_PER_BATCH = 512 << 10, 512
_FLOAT32 = DTYPES["float32"]
_TOO_LARGE = Absent(f"it is far larger than its stored data; raise {limits.WORK.variable}")


class Copies:
    """The tensors to write, as parallel lists. Each is known by its number in them."""

    def __init__(self, paths: list[Path], names: list[str], tensors: list[Tensor]) -> None:
        self.paths, self.names, self.tensors = paths, names, tensors
        self.dtypes = [_FLOAT32 if t.element.kind == "quantized" else t.element for t in tensors]
        self.problems: dict[int, Absent] = {}  # why one was left out

    def saved(self) -> Iterator[int]:
        return filterfalse(self.problems.__contains__, range(len(self.tensors)))

    def lost(self) -> list[tuple[Path, Absent]]:
        return [(self.paths[number], why) for number, why in sorted(self.problems.items())]


class Extraction(NamedTuple):
    document: Document
    copies: Copies
    checksum_problems: ChecksumProblems


def write_intact(
    file: BinaryIO, copies: Copies, records: list[Storage], progress: Progress | None
) -> ChecksumProblems:
    """Note the problem of each copy left out, and verify the storages and `records`."""
    writer = _Writer(file, copies)
    while True:
        lost = len(copies.problems)
        writer.verify(writer.write(progress), records)
        if len(copies.problems) == lost:
            return writer.checksums


class _Writer:
    def __init__(self, file: BinaryIO, copies: Copies) -> None:
        self._file, self._copies, self._tensors = file, copies, copies.tensors
        self.checksums: ChecksumProblems = {}
        self._to_verify: list[Storage] = []  # if writing does not
        is_little = sys.byteorder == "little"
        self._layouts = [small_layout(t) if is_little else None for t in self._tensors]
        described = zip(self._layouts, self._tensors, copies.dtypes, strict=True)
        self._sizes = [small.size if small else t.size * d.size for small, t, d in described]
        self._leave_out_unwritable()
        if sum(self._sizes) > allowed_work(()):
            self._leave_out_too_large()

    def _leave_out_unwritable(self) -> None:
        copies, writable = self._copies, set[str]()
        for number, (tensor, layout) in enumerate(zip(self._tensors, self._layouts, strict=True)):
            if layout and layout.key in writable:
                continue
            if isinstance(tensor.data, Absent):
                copies.problems[number] = tensor.data
            elif not can_be_written(copies.dtypes[number], tensor.shape):
                copies.problems[number] = Absent(f"safetensors cannot hold {tensor.dtype}")
            elif layout:
                writable.add(layout.key)

    def _leave_out_too_large(self) -> None:
        """An expanded or sparse tensor of a few bytes could fill any disk."""
        stored = [number for number in self._copies.saved() if self._tensors[number].storages]
        allowed = allowed_work({storage for n in stored for storage in self._tensors[n].storages})
        for number in sorted(stored, key=self._sizes.__getitem__):
            allowed -= self._sizes[number]
            if allowed < 0:
                self._copies.problems[number] = _TOO_LARGE

    def write(self, progress: Progress | None) -> Sequence[int]:
        """Write the whole file anew, and return the tensors that it lists."""
        names, dtypes, tensors = self._copies.names, self._copies.dtypes, self._tensors
        # The widest elements first, which aligns every tensor for a reader that maps the file.
        order = array("q")
        for width in sorted({dtype.size for dtype in dtypes}, reverse=True):
            order.extend(n for n in self._copies.saved() if dtypes[n].size == width)
        self._file.seek(0)
        self._file.truncate()
        write_header(self._file, ((names[n], dtypes[n], tensors[n].shape) for n in order))
        done, total = 0, sum(map(self._sizes.__getitem__, order))
        for size in self._write_values(order):
            done += size
            if progress:
                progress(done, total)
        return order

    def _write_values(self, order: Iterable[int]) -> Iterator[int]:
        """Yield the size of each part that is written."""
        file, copies, size_of = self._file, self._copies, self._sizes.__getitem__
        for are_large, numbers in groupby(order, lambda number: self._layouts[number] is None):
            if not are_large:
                for batch in split_into_jobs(
                    numbers, size_of, _TENSORS_PER_BATCH, _BYTES_PER_BATCH
                ):
                    yield file.write(b"".join(self._read_small(batch)))
                continue
            for n in numbers:
                self._to_verify += self._tensors[n].storages
                try:
                    yield from write_tensor(
                        file, self._tensors[n], copies.dtypes[n], self.checksums
                    )
                except TrainvetError as error:
                    copies.problems[n] = Absent.of(error)

    def _read_small(self, numbers: list[int]) -> list[memoryview]:
        layouts = list(filter(None, map(self._layouts.__getitem__, numbers)))
        small = SmallViews([self._tensors[number] for number in numbers], layouts)
        block = small.ranges.read(thread_buffer())
        for k, error in block.failures.items():
            self._copies.problems[numbers[k]] = Absent.of(error)
        for k, view in enumerate(small.views):
            if (storage := view.storage).crc is None:
                continue
            if layouts[k].size == storage.source.size and k not in block.failures:
                crc = zlib_ng.crc32(small.stored(block, k))
                self.checksums[storage] = None if crc == storage.crc else BAD_CHECKSUM
            else:
                self._to_verify.append(storage)
        return [small.row_major(block, k) for k in range(len(numbers))]

    def verify(self, numbers: Sequence[int], records: list[Storage]) -> None:
        """Verify what writing did not, and leave out the tensors of the storages that fail."""
        checksums, tensors = self.checksums, self._tensors
        storages = chain(records, self._to_verify)
        if unverified := [s for s in storages if s.crc is not None and s not in checksums]:
            checksums |= measure([], unverified).checksum_problems
        if any(checksums.values()):
            for number in numbers:
                if problem := next(
                    filter(None, map(checksums.get, tensors[number].storages)), None
                ):
                    self._copies.problems[number] = problem
