"""Copying tensors into one file, and verifying them on the way.

The header comes first and lists the tensors, but corruption shows only when a tensor is read. So
an intact source is copied once, and a corrupt one again without the tensors that failed.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from trainvet.core import boxes, limits
from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import TrainvetError
from trainvet.core.storage import Storage, allowed_work
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tensor_data.strided import Strided
from trainvet.core.tree import Document, Path
from trainvet.parallel.tasks import Progress
from trainvet.sources import can_be_written, header_for
from trainvet.stats.checksums import BAD_CHECKSUM, ChecksumProblems
from trainvet.stats.measure import measure
from trainvet.stats.read_tasks import thread_buffer

_BYTES_PER_ARRAY = 16 << 20
_TOO_LARGE = Absent(f"it is far larger than its stored data; raise {limits.WORK.variable}")


@dataclass(slots=True)
class Copy:
    path: Path
    name: str
    tensor: Tensor
    problem: Absent | None = None  # why it was left out

    @property
    def dtype(self) -> DType:
        return DTYPES["float32"] if self.tensor.element.kind == "quantized" else self.tensor.element

    @property
    def size(self) -> int:
        return self.tensor.size * self.dtype.size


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
        _write(file, wanted, problems, progress)
        storages = [*records, *(storage for copy in wanted for storage in copy.tensor.storages)]
        problems |= measure([], [s for s in storages if s not in problems]).checksum_problems
        for copy in wanted:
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
    for copy in sorted(stored, key=lambda copy: copy.size):
        allowed -= copy.size
        if allowed < 0:
            copy.problem = _TOO_LARGE


def _write(
    file: BinaryIO, copies: list[Copy], problems: ChecksumProblems, progress: Progress | None
) -> None:
    file.write(header_for((copy.name, copy.dtype, copy.tensor.shape) for copy in copies))
    done, total = 0, sum(copy.size for copy in copies)
    for copy in copies:
        try:
            for block in _blocks(copy, problems):
                done += file.write(block)
                if progress:
                    progress(done, total)
        except TrainvetError as error:
            copy.problem = Absent.of(error)


def _blocks(copy: Copy, problems: ChecksumProblems) -> Iterator[memoryview]:
    if not copy.size:
        return
    tensor, data = copy.tensor, copy.tensor.data
    if isinstance(data, Strided) and _can_copy_bytes(data, tensor.shape):
        storage, buffer, crc = data.storage, thread_buffer(), 0
        verifies = storage.crc is not None and copy.size == storage.source.size
        for start in range(0, copy.size, len(buffer)):
            block = buffer[: min(len(buffer), copy.size - start)]
            storage.source.read_into(block, data.offset + start)
            crc = zlib_ng.crc32(block, crc) if verifies else 0
            yield block
        if verifies:
            problems[storage] = None if crc == storage.crc else BAD_CHECKSUM
        return
    import numpy as np

    for box in boxes.split(boxes.full(tensor.shape), _BYTES_PER_ARRAY // copy.dtype.size):
        values = tensor.read(box)
        little_endian = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
        yield little_endian.reshape(-1).view("u1").data


def _can_copy_bytes(data: Strided, shape: tuple[int, ...]) -> bool:
    steps = zip(shape, data.strides, boxes.row_major(shape, data.dtype.size), strict=True)
    is_row_major = all(length == 1 or has == wanted for length, has, wanted in steps)
    return is_row_major and data.is_verbatim and sys.byteorder == "little"
