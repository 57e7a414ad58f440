"""A tensor that is stored in rectangular chunks, and joined as it is read."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product

from trainvet.core import boxes
from trainvet.core.dtypes import Array, DType
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent, Data, Tensor
from trainvet.core.tensor_data.strided import Strided

Chunk = tuple[boxes.Box, Tensor]
_MAX_CUT_AXES = 6


class Tiling:
    """How a shape is cut into boxes, none of them empty. Tensors that are cut alike share one."""

    def __init__(self, shape: tuple[int, ...], parts: Sequence[boxes.Box]) -> None:
        self.shape, self.boxes = shape, parts
        self.shapes = list(map(boxes.shape_of, parts))
        self.is_whole = list(parts) == [boxes.full(shape)]

    @cached_property
    def problem(self) -> Absent | None:
        covered, size = sum(map(math.prod, self.shapes)), math.prod(self.shape)
        if covered < size:
            return Absent(f"its shards hold {covered:,} of {size:,} elements", "truncated")
        if self.boxes and not _covers_exactly(self.shape, self.boxes):
            return Absent("its shards overlap or lie outside it", "unreadable")
        return None

    @cached_property
    def row_major_order(self) -> list[int]:
        corners = list(map(boxes.corner, self.boxes))
        return sorted(range(len(corners)), key=corners.__getitem__)

    def near(self, box: boxes.Box) -> list[int]:
        """Return the numbers of the boxes that may overlap this one."""
        if len(self.boxes) < 2:
            return list(range(len(self.boxes)))
        axis, order, starts, reaches = self._along_finest_axis
        return order[bisect_right(reaches, box[axis].start) : bisect_left(starts, box[axis].stop)]

    @cached_property
    def _along_finest_axis(self) -> tuple[int, list[int], list[int], list[int]]:
        """That axis, the boxes' order along it, their starts, and the furthest stop up to each."""
        lengths = [sum(along) for along in zip(*self.shapes, strict=True)]
        axis = min(range(len(self.shape)), key=lambda n: lengths[n] / self.shape[n])
        order = sorted(range(len(self.boxes)), key=lambda k: self.boxes[k][axis].start)
        spans = [self.boxes[k][axis] for k in order]
        reaches = accumulate((span.stop for span in spans), max)
        return axis, order, [span.start for span in spans], list(reaches)


@dataclass(eq=False)
class Chunked(Data):
    """Its tiling has no problem. Its chunks' tensors are made when they are first needed."""

    dtype: DType
    tiling: Tiling
    make_tensors: Callable[[], list[Tensor]]  # one for each box, of this dtype and the box's shape

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return self.make_tensors()

    @property
    def chunks(self) -> list[Chunk]:
        """Sorted by first index, in row-major order."""
        return [(self.tiling.boxes[k], self._tensors[k]) for k in self.tiling.row_major_order]

    @property
    def storages(self) -> tuple[Storage, ...]:
        return self._storages

    @cached_property
    def _storages(self) -> tuple[Storage, ...]:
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
        for k in self.tiling.near(box):
            inside, target = [], []
            for wanted, held in zip(box, self.tiling.boxes[k], strict=True):
                start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
                inside.append(range(start - held.start, stop - held.start))
                target.append(slice(start - wanted.start, stop - wanted.start))
            if all(inside):
                values[tuple(target)] = self._tensors[k].read(tuple(inside))
        return values


def _covers_exactly(shape: tuple[int, ...], parts: Sequence[boxes.Box]) -> bool:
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
