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
from trainvet.stats.measure import measure
from trainvet.stats.read_tasks import thread_buffer

_BYTES_PER_ARRAY = 16 << 20
_BAD_CHECKSUM = Absent("its storage fails its checksum", "checksum")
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
    failed: set[Storage]  # storages that do not match their checksums


def write_intact(
    file: BinaryIO, copies: list[Copy], records: list[Storage], progress: Progress | None
) -> dict[Storage, bool]:
    """Set the `problem` of each copy left out, and return whether each checksum matched."""
    _leave_out_unwritable(copies)
    checksums: dict[Storage, bool] = {}
    while True:
        # The widest elements first, which aligns every tensor for a reader that maps the file.
        wanted = sorted((c for c in copies if not c.problem), key=lambda copy: -copy.dtype.size)
        file.seek(0)
        file.truncate()
        _write(file, wanted, checksums, progress)
        storages = [*records, *(storage for copy in wanted for storage in copy.tensor.storages)]
        checksums |= measure([], [s for s in storages if s not in checksums]).checksums
        for copy in wanted:
            if any(checksums.get(storage) is False for storage in copy.tensor.storages):
                copy.problem = _BAD_CHECKSUM
        if not any(copy.problem for copy in wanted):
            return checksums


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
    file: BinaryIO, copies: list[Copy], checksums: dict[Storage, bool], progress: Progress | None
) -> None:
    file.write(header_for((copy.name, copy.dtype, copy.tensor.shape) for copy in copies))
    done, total = 0, sum(copy.size for copy in copies)
    for copy in copies:
        try:
            for block in _blocks(copy, checksums):
                done += file.write(block)
                if progress:
                    progress(done, total)
        except TrainvetError as error:
            copy.problem = Absent.of(error)


def _blocks(copy: Copy, checksums: dict[Storage, bool]) -> Iterator[memoryview]:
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
            checksums[storage] = crc == storage.crc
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
