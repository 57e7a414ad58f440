"""A thumbnail: a tensor's stored values at a few evenly spaced indices, in base64.

Most are never looked at, so they are decoded late. None of this needs NumPy, whose calls would
cost more than the work. Scan journals store thumbnails, so the lattice is part of their format.
"""

import math
import struct
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from trainvet.core import boxes
from trainvet.stats.dense_layout import FORMATS, unpack

_MIN_VALUES = 3
_MAX_POINTS, _MAX_POINTS_PER_AXIS, _MAX_AXES = 128, 16, 6


@lru_cache(1024)
def lattice(shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Return evenly spaced indices for each axis, or nothing if the shape gets no thumbnail.

    They are symmetric, so that a flipped tensor has the flipped thumbnail.
    """
    if math.prod(shape) < _MIN_VALUES or sum(length > 1 for length in shape) > _MAX_AXES:
        return ()
    counts = [min(length, 2) for length in shape]
    for wanted in range(4, _MAX_POINTS_PER_AXIS + 1, 2):
        for axis in reversed(range(len(shape))):
            more = min(shape[axis], wanted)
            if math.prod(counts) // counts[axis] * more <= _MAX_POINTS:
                counts[axis] = more
    return tuple(map(_symmetric_indices, shape, counts))


def _symmetric_indices(length: int, count: int) -> tuple[int, ...]:
    if count == length:
        return tuple(range(length))
    half = [(2 * n + 1) * length // (2 * count) for n in range(count // 2)]
    return (*half, *(length - 1 - index for index in reversed(half)))


class Picker(NamedTuple):
    """Takes the lattice's points from a block that holds one box of a tensor."""

    places: list[int]  # of those points, in the flat thumbnail
    bits: Any  # the format of an unsigned integer of the dtype's size
    get: Callable[[memoryview], Any]
    pack: Callable[..., bytes]

    def points_in(self, block: memoryview) -> bytes:
        return self.pack(*self.get(block.cast(self.bits)))


@lru_cache(256)
def picker(
    dtype: str, size: int, shape: tuple[int, ...], box: boxes.Box, strides: tuple[int, ...]
) -> Picker | None:
    """Return None if no point is in the box. `size` and `strides` are in bytes."""
    if dtype not in FORMATS or not (axes := lattice(shape)):
        return None
    places, offsets = [0], [0]
    for indices, part, stride in zip(axes, box, strides, strict=True):
        inside = [n for n, index in enumerate(indices) if index in part]
        steps = [(indices[n] - part.start) * stride // size for n in inside]
        places = [place * len(indices) + n for place in places for n in inside]
        offsets = [offset + step for offset in offsets for step in steps]
    if not places:
        return None
    bits, first = "BHIQ"[size.bit_length() - 1], offsets[0]
    get = itemgetter(*offsets) if len(offsets) > 1 else itemgetter(slice(first, first + 1))
    return Picker(places, bits, get, struct.Struct(f"{len(places)}{bits}").pack)


def encode(points: bytes) -> str:
    return b2a_base64(points, newline=False).decode()


def of_list(numbers: Sequence[Any]) -> str:
    """Raise `struct.error` if a point is not a real number."""
    points = [numbers[index] for indices in lattice((len(numbers),)) for index in indices]
    return encode(struct.pack(f"{len(points)}d", *points))


def decode(thumbnail: str, dtype: str | None) -> tuple[float, ...]:
    """Return its values in row-major order. A plain list has no dtype."""
    return unpack(a2b_base64(thumbnail), dtype or "float64")


def is_sorted(values: Sequence[float]) -> bool:
    """Whether they rise or fall throughout, as coordinates and time stamps do."""
    ordered = sorted(values)
    return len({*values}) > 2 and [*values] in (ordered, ordered[::-1])
