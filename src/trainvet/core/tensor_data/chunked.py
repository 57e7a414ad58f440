"""A tensor that is stored in rectangular chunks, and joined as it is read."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from trainvet.core import boxes
from trainvet.core.dtypes import Array, DType
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent, Data, Tensor
from trainvet.core.tensor_data.strided import Strided

Chunk = tuple[boxes.Box, Tensor]
_MAX_CUT_AXES = 6


@dataclass(frozen=True, slots=True, eq=False)
class Chunked(Data):
    """Make one with `chunked_tensor`, which checks that the chunks tile the tensor."""

    dtype: DType
    chunks: tuple[Chunk, ...]  # sorted by first index, in row-major order

    @property
    def storages(self) -> tuple[Storage, ...]:
        return tuple(storage for _, chunk in self.chunks for storage in chunk.storages)

    @property
    def is_row_major(self) -> bool:
        """Whether the chunks' stored values, one after another, are the tensor's in order."""
        return all(
            not any(boxes.corner(box)[1:])
            and isinstance(chunk.data, Strided)
            and chunk.data.strides == boxes.row_major(chunk.shape, self.dtype.size)
            for box, chunk in self.chunks
        )

    def read(self, box: boxes.Box) -> Array:
        import numpy as np

        values = np.empty(boxes.shape_of(box), self.dtype.raw_dtype)
        for chunk_box, chunk in self.chunks:
            both = boxes.overlap(box, chunk_box)
            if all(both):
                inside = boxes.moved(both, [-start for start in boxes.corner(chunk_box)])
                target = boxes.moved(both, [-start for start in boxes.corner(box)])
                values[boxes.slices(target)] = chunk.read(inside)
        return values


def chunked_tensor(dtype: DType, shape: tuple[int, ...], chunks: Sequence[Chunk]) -> Tensor:
    """Join chunks into a tensor. Each has this dtype and the shape of its box, or no data."""
    device = chunks[0][1].device if chunks else "cpu"
    for _, chunk in chunks:
        if isinstance(chunk.data, Absent):
            return Tensor(dtype, shape, device, chunk.data)
    if len(chunks) == 1 and chunks[0][0] == boxes.full(shape):
        return chunks[0][1]
    covered, size = sum(chunk.size for _, chunk in chunks), math.prod(shape)
    data: Data | Absent
    if covered < size:
        data = Absent(f"its shards hold {covered:,} of {size:,} elements", "truncated")
    elif chunks and not _covers_exactly(shape, [box for box, _ in chunks]):
        data = Absent("its shards overlap or lie outside it", "unreadable")
    else:
        data = Chunked(dtype, tuple(sorted(chunks, key=lambda chunk: boxes.corner(chunk[0]))))
    return Tensor(dtype, shape, device, data)


def _covers_exactly(shape: tuple[int, ...], parts: list[boxes.Box]) -> bool:
    """Whether boxes tile a shape: their corners, with alternating signs, add up to the shape's."""
    if any(len(part) != len(shape) for part in parts):
        return False
    cut = [n for n, length in enumerate(shape) if any(part[n] != range(length) for part in parts)]
    if len(cut) > _MAX_CUT_AXES:
        return False
    corners = Counter[str]()  # as text, because a file could choose numbers whose hashes collide
    for weight, box in ((-1, boxes.full(shape)), *((1, part) for part in parts)):
        for corner in product(*(((box[n].start, 1), (box[n].stop, -1)) for n in cut)):
            sign = math.prod(sign for _, sign in corner)
            corners[str([index for index, _ in corner])] += weight * sign
    return not any(corners.values())
