"""Boxes: slices of a tensor along all its axes. Every read and unit of work covers one box."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from operator import mul

Box = tuple[range, ...]  # the indices taken along each axis, with step 1
ELEMENTS_PER_ARRAY = 1 << 18  # in a box that is read into a NumPy array


def full(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def corner(box: Box) -> tuple[int, ...]:
    return tuple(axis.start for axis in box)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def moved(box: Box, by: Sequence[int]) -> Box:
    return tuple(range(a.start + step, a.stop + step) for a, step in zip(box, by, strict=True))


def row_major(shape: Sequence[int], item: int = 1) -> tuple[int, ...]:
    """Return the strides of contiguous data."""
    strides = []
    for length in reversed(shape):
        strides.append(item)
        item *= max(length, 1)
    return tuple(reversed(strides))


def unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(position // stride % n for stride, n in zip(row_major(shape), shape, strict=True))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the distance from the first element of a non-empty view to its last."""
    return sum(map(mul, shape, strides)) - sum(strides)


def split(box: Box, limit: int, strides: Sequence[int] | None = None) -> Iterator[Box]:
    """Cut a box into parts of at most `limit` elements, in the order in which they are stored.

    Parts of contiguous data are themselves contiguous.
    """
    if size_of(box) <= limit:
        yield box
        return
    order = list(range(len(box)))
    if strides is not None:
        order.sort(key=lambda axis: -strides[axis])
    inner = 1
    while inner * len(box[order[-1]]) <= limit:
        inner *= len(box[order.pop()])
    *outer, cut = order
    step, part = limit // inner, list(box)
    for indices in product(*(box[axis] for axis in outer)):
        for axis, index in zip(outer, indices, strict=True):
            part[axis] = range(index, index + 1)
        for start in range(0, len(box[cut]), step):
            part[cut] = box[cut][start : start + step]
            yield tuple(part)


def inner_first(strides: Sequence[int]) -> list[int]:
    """Return the axes in the order of their strides. Those of stride 0 come last."""
    return sorted(range(len(strides)), key=lambda axis: (strides[axis] or math.inf, -axis))


def dense_strides(shape: Sequence[int], order: Sequence[int], item: int) -> tuple[int, ...]:
    """Return the strides of contiguous data whose axes are in the order of the strides `order`."""
    strides = [0] * len(shape)
    for axis in inner_first(order):
        strides[axis] = item
        item *= shape[axis]
    return tuple(strides)


def run_length(tile: Sequence[int], shape: Sequence[int], order: Sequence[int]) -> int:
    """Return how many elements of a tile follow each other, when all are taken in this order."""
    run = 1
    for axis in inner_first(order):
        run *= tile[axis]
        if tile[axis] < shape[axis]:
            break
    return run


def tile_shape(shape: Sequence[int], limit: int, orders: Sequence[Sequence[int]]) -> list[int]:
    """Return a tile of at most `limit` elements, with long runs in each order of strides.

    The runs have a length that does not depend on the shape, so the number of reads is linear.
    """
    if math.prod(shape) <= limit:
        return list(shape)
    tile = [1] * len(shape)
    while (size := math.prod(tile)) < limit:
        shortest = min(orders, key=lambda order: run_length(tile, shape, order))
        axis = next(axis for axis in inner_first(shortest) if tile[axis] < shape[axis])
        longer = min(shape[axis], 2 * tile[axis], limit // (size // tile[axis]))
        if longer == tile[axis]:
            break
        tile[axis] = longer
    return tile


def tiles(box: Box, tile: Sequence[int], order: Sequence[int]) -> Iterator[Box]:
    """Cut a box into tiles of this shape, and yield them in the order of these strides."""
    axes = inner_first(order)[::-1]
    part = list(box)
    for starts in product(*(range(0, len(box[axis]), tile[axis]) for axis in axes)):
        for axis, start in zip(axes, starts, strict=True):
            part[axis] = box[axis][start : start + tile[axis]]
        yield tuple(part)
