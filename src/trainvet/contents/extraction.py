"""Copying tensors into one file, and verifying them on the way.

The header comes first and lists the tensors, but corruption shows only when a tensor is read. So
an intact source is copied once, and a corrupt one again without the tensors that failed.
"""

import sys
from collections.abc import Iterator
from itertools import chain, groupby
from operator import attrgetter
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
from trainvet.sources import can_be_written, header_for
from trainvet.stats.checksums import BAD_CHECKSUM, ChecksumProblems
from trainvet.stats.measure import measure
from trainvet.stats.read_tasks import thread_buffer
from trainvet.stats.small_views import SmallViews, small_layout

_BYTES_PER_BATCH, _TENSORS_PER_BATCH = 1536 << 10, 2048
_TOO_LARGE = Absent(f"it is far larger than its stored data; raise {limits.WORK.variable}")


class Copy:
    __slots__ = ("dtype", "layout", "name", "path", "problem", "size", "tensor")

    def __init__(self, path: Path, name: str, tensor: Tensor) -> None:
        self.path, self.name, self.tensor = path, name, tensor
        self.dtype = DTYPES["float32"] if tensor.element.kind == "quantized" else tensor.element
        self.layout = layout = small_layout(tensor) if sys.byteorder == "little" else None
        self.size = layout.size if layout else tensor.size * self.dtype.size
        self.problem: Absent | None = None  # why it was left out


class Extraction(NamedTuple):
    document: Document
    copies: list[Copy]
    checksum_problems: ChecksumProblems


def write_intact(
    file: BinaryIO, copies: list[Copy], records: list[Storage], progress: Progress | None
) -> ChecksumProblems:
    """Set the `problem` of each copy left out, and verify the storages and `records`."""
    _leave_out_unwritable(copies)
    problems: ChecksumProblems = {}
    while True:
        # The widest elements first, which aligns every tensor for a reader that maps the file.
        wanted = sorted((c for c in copies if not c.problem), key=lambda copy: -copy.dtype.size)
        file.seek(0)
        file.truncate()
        file.write(header_for((copy.name, copy.dtype, copy.tensor.shape) for copy in wanted))
        done, total = 0, sum(copy.size for copy in wanted)
        for size in _write(file, wanted, problems):
            done += size
            if progress:
                progress(done, total)
        storages = chain(records, (storage for copy in wanted for storage in copy.tensor.storages))
        unverified = [s for s in storages if s.crc is not None and s not in problems]
        problems |= measure([], unverified).checksum_problems
        for copy in wanted if any(problems.values()) else ():
            copy.problem = next(filter(None, map(problems.get, copy.tensor.storages)), copy.problem)
        if not any(copy.problem for copy in wanted):
            return problems


def _leave_out_unwritable(copies: list[Copy]) -> None:
    for copy in copies:
        if isinstance(copy.tensor.data, Absent):
            copy.problem = copy.tensor.data
        elif not can_be_written(copy.dtype, copy.tensor.shape):
            copy.problem = Absent(f"safetensors cannot hold {copy.tensor.dtype}")
    # An expanded or sparse tensor of a few bytes could fill any disk.
    stored = [copy for copy in copies if not copy.problem and copy.tensor.storages]
    allowed = allowed_work({storage for copy in stored for storage in copy.tensor.storages})
    for copy in sorted(stored, key=attrgetter("size")):
        allowed -= copy.size
        if allowed < 0:
            copy.problem = _TOO_LARGE


def _write(file: BinaryIO, copies: list[Copy], problems: ChecksumProblems) -> Iterator[int]:
    """Yield the size of each part that is written."""
    for are_small, alike in groupby(copies, lambda copy: copy.layout is not None):
        if are_small:
            size_of = attrgetter("size")
            for batch in split_into_jobs(alike, size_of, _TENSORS_PER_BATCH, _BYTES_PER_BATCH):
                yield file.write(b"".join(_read_small(batch, problems)))
            continue
        for copy in alike:
            try:
                yield from write_tensor(file, copy.tensor, copy.dtype, problems)
            except TrainvetError as error:
                copy.problem = Absent.of(error)


def _read_small(copies: list[Copy], problems: ChecksumProblems) -> Iterator[memoryview]:
    small = SmallViews([copy.tensor for copy in copies], [c.layout for c in copies if c.layout])
    block = small.ranges.read(thread_buffer())
    for number, (copy, view) in enumerate(zip(copies, small.views, strict=True)):
        if number in block.failures:
            copy.problem = Absent.of(block.failures[number])
            continue
        storage = view.storage
        if storage.crc is not None and copy.size == storage.source.size:
            crc = zlib_ng.crc32(small.stored(block, number))
            problems[storage] = None if crc == storage.crc else BAD_CHECKSUM
        yield small.row_major(block, number)
