"""What statistics do not tell: which values a tensor holds, and where.

A sketch is taken from the blocks that are read for the statistics, while they are in the cache.
Of most blocks it looks at only a few values. Scan journals store sketches as they are.
"""

import math
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from zlib_ng import zlib_ng

from trainvet.core import boxes
from trainvet.core.dtypes import DType
from trainvet.stats.sketches import thumbnails
from trainvet.stats.summary import Summary

_MIN_GRID_SIDE, _MAX_GRID_SIDE = 4, 1 << 14
_MAX_RUNS_PER_AXIS = 3
_UNUSED = re.compile(b"\0\0*")  # a literal start is searched for faster than a repeat
# Those integers hold pixels and packed fields; others hold ids.
_GRID_DTYPES = {"float64", "float32", "float16", "bfloat16", "uint8", "int16", "uint16"}
_PROBE = struct.Struct("d480x" * 16)  # 16 values from the first 1,000 of a sample
_MIN_DISTINCT_VALUES = 8  # among those


class Sketch(NamedTuple):
    digest: int
    thumbnail: str = ""
    # The longest runs of slices that hold only zeros, each as its axis, start and stop.
    zero_runs: Sequence[Sequence[int]] = ()


class SketchPart(NamedTuple):
    """What one block of a tensor adds to its sketch."""

    box: boxes.Box
    places: Sequence[int]  # of its points, in the thumbnail
    points: bytes
    is_used: list[bytes] | None  # by axis: which slices hold more than zeros. None if all do.


def is_grid(dtype: str, shape: Sequence[int]) -> bool:
    """Whether it may hold measurements over two axes or more, in which zeros are looked for."""
    return dtype in _GRID_DTYPES and len(shape) > 1 and sorted(shape)[-2] >= _MIN_GRID_SIDE


def needs_checksum(summary: Summary) -> bool:
    """Whether other values may well have the same statistics and the same sample.

    That takes few distinct values, as in a mask whose object has moved a little.
    """
    if not summary.level or summary.min == summary.max:  # the sample has all that they say
        return False
    is_short = len(summary.sample) < _PROBE.size
    return is_short or len({*_PROBE.unpack_from(summary.sample)}) < _MIN_DISTINCT_VALUES


def sample_digest(summary: Summary) -> int:
    return zlib_ng.crc32(summary.sample, (summary.finite + summary.zeros) % 2**32)


def sketch_part(
    element: DType,
    shape: tuple[int, ...],
    box: boxes.Box,
    block: memoryview,
    strides: tuple[int, ...],
    zeros: int,
) -> SketchPart:
    """`block` holds the values in `box`, of which `zeros` are 0. Nothing refers to it later."""
    is_used = None
    may_fill_a_slice = zeros and zeros * max(map(len, box), default=1) * element.size >= len(block)
    if may_fill_a_slice and is_grid(element.name, shape):
        is_used = _used_slices(element, boxes.shape_of(box), block, strides)
    if picker := thumbnails.picker(element.name, element.size, shape, box, strides):
        return SketchPart(box, picker.places, picker.points_in(block), is_used)
    return SketchPart(box, (), b"", is_used)


def _used_slices(
    element: DType, shape: tuple[int, ...], block: memoryview, strides: tuple[int, ...]
) -> list[bytes]:
    import numpy as np

    steps = [stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True)]
    raw = np.ndarray(shape, element.raw_dtype, block, 0, steps)
    if element.name.endswith("float16"):  # NumPy is slow on these; the shift drops the sign of -0
        raw = raw.view(np.uint16) << np.uint16(1)
    rest, by_axis = raw != 0, []
    for length in shape[:-1]:
        rows = rest.reshape(length, -1)
        by_axis.append(rows.any(1).tobytes() if length <= _MAX_GRID_SIDE else b"")
        rest = rest.any(0)
    return [*by_axis, rest.tobytes()]


class Sketcher:
    """Merges the parts of one tensor, in the order in which they are stored."""

    def __init__(self, element: DType, shape: tuple[int, ...]) -> None:
        self._element, self._shape, self._digest = element, shape, 0
        self._parts: list[SketchPart] = []
        self._is_used: dict[int, int] = {}  # by axis, with a byte for each slice

    def add(self, digest: int, parts: Sequence[SketchPart]) -> None:
        self._digest = zlib_ng.crc32(digest.to_bytes(4), self._digest) if self._parts else digest
        for part in parts:
            if part.is_used:  # merged now, since keeping them all could take much memory
                self._mark(part.box, part.is_used)
            self._parts.append(part._replace(is_used=[]) if part.is_used else part)

    def _mark(self, box: boxes.Box, is_used: Sequence[bytes] | None) -> None:
        for axis, indices in enumerate(box):
            if self._shape[axis] <= _MAX_GRID_SIDE:
                flags = is_used[axis] if is_used else b"\1" * len(indices)
                own = int.from_bytes(flags, "little") << 8 * indices.start
                self._is_used[axis] = self._is_used.get(axis, 0) | own

    def finish(self, summary: Summary) -> Sketch:
        """`summary` is that of the parts."""
        if summary.total < math.prod(self._shape):  # it is expanded, and only its storage was read
            return Sketch(self._digest)
        return Sketch(self._digest, thumbnails.encode(self._points()), self._zero_runs())

    def _points(self) -> bytes:
        if len(self._parts) == 1:
            return self._parts[0].points
        size = self._element.size
        by_place = {
            place: part.points[n * size : (n + 1) * size]
            for part in self._parts
            for n, place in enumerate(part.places)
        }
        return b"".join(by_place[place] for place in sorted(by_place))

    def _zero_runs(self) -> list[tuple[int, int, int]]:
        if not self._is_used:
            return []
        for part in self._parts:
            if part.is_used is None:
                self._mark(part.box, None)
        runs = []
        for axis, is_used in self._is_used.items():
            if is_used:  # a tensor of only zeros has no gap
                flags = is_used.to_bytes(self._shape[axis], "little")
                spans = [match.span() for match in _UNUSED.finditer(flags)]
                spans.sort(key=lambda span: span[0] - span[1])
                runs += [(axis, *span) for span in spans[:_MAX_RUNS_PER_AXIS]]
        return runs
