"""Writing the values of one tensor to a file, row-major and little-endian, in flat memory."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from zlib_ng import zlib_ng

from trainvet.core import boxes
from trainvet.core.dtypes import DType
from trainvet.core.tensor import Data, Tensor
from trainvet.core.tensor_data.gather import TILE_BUFFER, row_major_bytes
from trainvet.core.tensor_data.strided import Strided
from trainvet.stats.measure import measure
from trainvet.stats.reading.checksums import BAD_CHECKSUM, ChecksumProblems
from trainvet.stats.reading.read_tasks import thread_buffer

_BYTES_PER_TILE = 32 << 20
_COPIES_IN_NUMPY = 2  # of a tile that has to be converted


def write_tensor(
    file: BinaryIO, tensor: Tensor, dtype: DType, problems: ChecksumProblems
) -> Iterator[int]:
    """Yield the size of each part written. A checksum that needs no other read is verified."""
    data, shape = tensor.data, tensor.shape
    if not (tensor.size and isinstance(data, Data)):
        return
    rows = boxes.row_major(shape, dtype.size)
    limit = _BYTES_PER_TILE // dtype.size
    if isinstance(data, Strided) and _has_output_bytes(data):
        steps = zip(shape, data.strides, rows, strict=True)
        if all(length == 1 or has == wanted for length, has, wanted in steps):
            yield from _copy_bytes(file, data, tensor.size * dtype.size, problems)
            return
    else:
        limit //= _COPIES_IN_NUMPY
    tile = boxes.tile_shape(shape, limit, [rows, data.order or rows])
    source = data.for_tiles(shape, tile) if isinstance(data, Strided) else data
    yield from _write_tiles(file, replace(tensor, data=source), tile, dtype.size)
    if source is not data and source.storages[0].crc is not None:  # the copy is quicker to read
        (problems[data.storages[0]],) = measure([], source.storages).checksum_problems.values()


def _has_output_bytes(data: Strided) -> bool:
    return data.is_verbatim and sys.byteorder == "little"


def _copy_bytes(
    file: BinaryIO, data: Strided, size: int, problems: ChecksumProblems
) -> Iterator[int]:
    storage, buffer, crc = data.storage, thread_buffer(), 0
    verifies = storage.crc is not None and size == storage.source.size
    for start in range(0, size, len(buffer)):
        block = buffer[: min(len(buffer), size - start)]
        storage.source.read_into(block, data.offset + start)
        crc = zlib_ng.crc32(block, crc) if verifies else 0
        yield file.write(block)
    if verifies:
        problems[storage] = None if crc == storage.crc else BAD_CHECKSUM


def _write_tiles(file: BinaryIO, tensor: Tensor, tile: list[int], item: int) -> Iterator[int]:
    """Write each tile's rows to their places, so that neither side is passed over twice."""
    data, rows = tensor.data, boxes.row_major(tensor.shape, item)
    origin = file.tell()
    for box in boxes.tiles(boxes.full(tensor.shape), tile, rows):
        if isinstance(data, Strided) and _has_output_bytes(data):
            values = data.read_into(TILE_BUFFER.of(boxes.size_of(box) * item), box, rows)
        else:
            values = _little_endian(tensor, box)
        run = item * boxes.run_length(boxes.shape_of(box), tensor.shape, rows)
        starts = [origin]
        for axis, stride in zip(box, rows, strict=True):
            indices = axis if stride >= run else axis[:1]
            starts = [start + index * stride for start in starts for index in indices]
        for start, offset in zip(starts, range(0, len(values), run), strict=True):
            file.seek(start)
            file.write(values[offset : offset + run])
        yield len(values)


def _little_endian(tensor: Tensor, box: boxes.Box) -> memoryview:
    values = tensor.read(box)
    return row_major_bytes(values.astype(values.dtype.newbyteorder("<"), copy=False))
