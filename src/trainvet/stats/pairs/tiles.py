"""Comparing one pair of any size and layout, a tile at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from trainvet.core import boxes
from trainvet.core.errors import TrainvetError
from trainvet.core.tensor import Absent, Data, Tensor
from trainvet.core.tensor_data.gather import TILE_BUFFER
from trainvet.core.tensor_data.sparse import Sparse
from trainvet.core.tensor_data.strided import Strided
from trainvet.parallel.tasks import can_read_in_parallel
from trainvet.stats.pairs.buffers import Types, compare_arrays, compare_bytes
from trainvet.stats.pairs.difference import Difference, DifferenceTable, Tolerance
from trainvet.stats.reading.read_tasks import thread_buffer

_BYTES_PER_TILE = 4 << 20  # of each side
# Tiles of stored bytes can be larger, which saves reads: at most one side is held, and only once.
_STORED_TILE_FACTOR = 4


class TiledPair(NamedTuple):
    number: int
    types: Types
    a: Data
    b: Data
    box: boxes.Box  # without the axes on which both have stride 0
    repeats: int  # of that box
    tolerance: Tolerance

    @classmethod
    def of(
        cls, number: int, x: Tensor, a: Data, y: Tensor, b: Data, tolerance: Tolerance
    ) -> TiledPair:
        box = boxes.full(x.shape)
        if (first := a.order) and (second := b.order):
            steps = zip(box, first, second, strict=True)
            box = tuple(axis if one or other else axis[:1] for axis, one, other in steps)
        repeats = x.size // boxes.size_of(box)
        return cls(number, (x.element, y.element), a, b, box, repeats, tolerance)

    @property
    def cost(self) -> int:
        if isinstance(self.a, Sparse) and isinstance(self.b, Sparse):
            return 16 * (self.a.values.size + self.b.values.size)
        return boxes.size_of(self.box) * (self.types[0].size + self.types[1].size)

    @property
    def stored(self) -> tuple[Strided, Strided] | None:
        """Both sides, if their stored bytes can be compared as they are."""
        a, b = self.a, self.b
        if isinstance(a, Strided) and isinstance(b, Strided) and a.is_plain and b.is_plain:
            return a, b
        return None

    def tiles(self) -> Iterator[Tile]:
        limit = max(1, _BYTES_PER_TILE // max(self.types[0].size, self.types[1].size, 2))
        limit *= _STORED_TILE_FACTOR if self.stored else 1
        are_sparse = isinstance(self.a, Sparse) and isinstance(self.b, Sparse)
        if are_sparse or boxes.size_of(self.box) <= limit:
            yield Tile(self)
            return
        shape = boxes.shape_of(self.box)
        orders = [data.order or boxes.row_major(shape) for data in (self.a, self.b)]
        tile = boxes.tile_shape(shape, limit, orders)
        a, b = (d.for_tiles(shape, tile) if isinstance(d, Strided) else d for d in (self.a, self.b))
        for box in boxes.tiles(self.box, tile, orders[0]):
            yield Tile(self._replace(a=a, b=b, box=box))


class Tile:
    """A task of `run_tasks`."""

    __slots__ = ("_pair", "cost", "number", "repeats")

    def __init__(self, pair: TiledPair) -> None:
        self._pair, self.cost, self.number, self.repeats = (
            pair,
            pair.cost,
            pair.number,
            pair.repeats,
        )

    @property
    def is_thread_safe(self) -> bool:
        return can_read_in_parallel(self._pair.a) and can_read_in_parallel(self._pair.b)

    def compare(self) -> DifferenceTable:
        table = DifferenceTable(1)
        try:
            table[0] = _compare(self._pair)
        except TrainvetError as error:
            table.failures[0] = Absent.of(error)
        return table


def _compare(pair: TiledPair) -> Difference:
    _, types, a, b, box, _, tolerance = pair
    if stored := pair.stored:
        total = Difference()
        for x, y in _pieces(*stored, box):
            total.add(compare_bytes(types, x, y, tolerance))
        return total
    if isinstance(a, Sparse) and isinstance(b, Sparse):
        from trainvet.stats.pairs.numpy_difference import compare_sparse

        return compare_sparse(a, b, tolerance)
    return compare_arrays(types, a.read(box), b.read(box), tolerance)


def _pieces(a: Strided, b: Strided, box: boxes.Box) -> Iterator[tuple[memoryview, memoryview]]:
    """Yield the bytes of both in the order of A, in pieces that fit the cache."""
    buffer, shape, count = thread_buffer(), boxes.shape_of(box), boxes.size_of(box)
    half, size_a, size_b = len(buffer) // 2, a.dtype.size, b.dtype.size
    for_a, for_b, step = buffer[:half], buffer[half:], half // max(size_a, size_b)
    order, order_of_b = (boxes.dense_strides(shape, side.strides, 1) for side in (a, b))
    if any(n > 1 and x != y for n, x, y in zip(shape, order, order_of_b, strict=True)):
        rest = b.read_into(TILE_BUFFER.of(count * size_b), box, order)
        for part in boxes.split(box, step, order):
            size = boxes.size_of(part) * size_b
            yield a.read_into(for_a, part, order), rest[:size]
            rest = rest[size:]
    elif a.is_dense(box) and b.is_dense(box):
        start_a, start_b = a.start_of(box), b.start_of(box)
        for done in range(0, count, step):
            length = min(step, count - done)
            a.storage.source.read_into(x := for_a[: length * size_a], start_a + done * size_a)
            b.storage.source.read_into(y := for_b[: length * size_b], start_b + done * size_b)
            yield x, y
    else:
        for part in boxes.split(box, step, order):
            yield a.read_into(for_a, part, order), b.read_into(for_b, part, order)
