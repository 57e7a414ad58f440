"""A strided view of stored bytes, which is what nearly every saved tensor is."""

import marshal
import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from trainvet.core import boxes
from trainvet.core.dtypes import Array, DType
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent, Data

_IS_BIG_ENDIAN = sys.byteorder == "big"


@dataclass(slots=True, eq=False)  # not frozen, which would triple the cost of making one
class Strided(Data):
    """Offset and strides count bytes. Make one with `view`, which checks the bounds."""

    storage: Storage
    dtype: DType
    offset: int
    strides: tuple[int, ...]
    conj: bool = False
    neg: bool = False

    @property
    def order(self) -> tuple[int, ...]:
        return self.strides

    @property
    def storages(self) -> tuple[Storage, ...]:
        return (self.storage,)

    @property
    def identity(self) -> Hashable:
        # As bytes, because a file could choose numbers whose hashes collide.
        place = marshal.dumps((self.offset, self.strides), 2)
        return id(self.storage), place, self.conj, self.neg

    @property
    def is_verbatim(self) -> bool:
        """Whether the stored bytes need no byte swap, conjugation or negation."""
        return not (self.conj or self.neg) and self.storage.big_endian == _IS_BIG_ENDIAN

    @property
    def is_plain(self) -> bool:
        """Whether the stored bytes are numbers, and verbatim."""
        return self.dtype.kind != "opaque" and self.is_verbatim

    def start_of(self, box: boxes.Box) -> int:
        steps = zip(box, self.strides, strict=True)
        return self.offset + sum(axis.start * stride for axis, stride in steps)

    def extent_of(self, box: boxes.Box) -> int:
        return boxes.span(boxes.shape_of(box), self.strides) + self.dtype.size

    def is_dense(self, box: boxes.Box) -> bool:
        """Whether the box's elements fill a run of bytes exactly once, in any order."""
        expected = self.dtype.size
        for stride, length in sorted(zip(self.strides, map(len, box), strict=True)):
            if length > 1:
                if stride != expected:
                    return False
                expected *= length
        return True

    def read(self, box: boxes.Box) -> Array:
        import numpy as np

        shape, raw_dtype = boxes.shape_of(box), self.dtype.raw_dtype
        if 0 in shape:
            return np.empty(shape, raw_dtype)
        if self.is_dense(box):
            raw = self.storage.source.read(self.start_of(box), self.extent_of(box))
            strides = [s if n > 1 else 0 for n, s in zip(shape, self.strides, strict=True)]
            return self._resolve(np.ndarray(shape, raw_dtype, raw, 0, strides))
        raw = bytearray(math.prod(shape) * self.dtype.size)
        self.read_into(memoryview(raw), box, boxes.row_major(shape))
        return self._resolve(np.ndarray(shape, raw_dtype, raw))

    def read_into(self, buffer: memoryview, box: boxes.Box, order: Sequence[int]) -> memoryview:
        """Read the stored bytes of a box without gaps, with its axes in the order of these strides.

        Return the part of the buffer that holds them.
        """
        from trainvet.core.tensor_data.gather import Axis, gather

        shape, item = boxes.shape_of(box), self.dtype.size
        axes = map(Axis, shape, self.strides, boxes.dense_strides(shape, order, item))
        gather(buffer, self.storage.source, self.start_of(box), item, axes)
        return buffer[: math.prod(shape) * item]

    def for_tiles(self, shape: Sequence[int], tile: Sequence[int]) -> "Strided":
        """Return this view, or one of a temporary copy if its source is slow to read by tiles."""
        from trainvet.core.tensor_data.gather import locate

        if boxes.run_length(tile, shape, self.strides) == math.prod(tile):
            return self
        size = self.extent_of(boxes.full(shape))
        file, start = locate(self.storage.source, self.offset, size)
        if (copy := file.local_copy(start, size)) is None:
            return self
        crc = self.storage.crc if size == self.storage.source.size else None
        return replace(self, storage=Storage(copy, crc, self.storage.big_endian), offset=0)

    def _resolve(self, values: Array) -> Array:
        import numpy as np

        if self.is_verbatim:
            return values
        flat = np.array(values, order="C").reshape(-1)
        is_complex = self.dtype.kind == "complex"
        # The 16-bit complex types are one raw integer, but each half is swapped on its own.
        parts = flat.view("u2") if is_complex and self.dtype.size == 4 else flat
        if self.storage.big_endian != _IS_BIG_ENDIAN:
            parts.byteswap(inplace=True)
        if is_complex and (self.neg or self.conj):
            bits = flat.view(f"u{self.dtype.size // 2}")
            sign = bits.dtype.type(1 << (4 * self.dtype.size - 1))
            if self.neg:
                bits ^= sign
            if self.conj:
                bits[1::2] ^= sign
        elif self.neg and self.dtype.kind == "float":
            bits = flat.view(f"u{self.dtype.size}")
            bits ^= bits.dtype.type(1 << (8 * self.dtype.size - 1))
        elif self.neg and self.dtype.kind == "int":
            np.negative(flat, out=flat)
        return flat.reshape(values.shape)


def view(
    storage: Storage,
    dtype: DType,
    shape: tuple[int, ...],
    *,
    offset: int = 0,
    strides: tuple[int, ...] | None = None,
    conj: bool = False,
    neg: bool = False,
) -> Strided | Absent:
    """Return a view after checking that it lies inside its storage, or the reason why not."""
    if strides is None:
        strides = boxes.row_major(shape, dtype.size)
    if len(strides) != len(shape) or offset < 0 or min(strides, default=0) < 0:
        return Absent("its offset and strides do not describe a view", "unreadable")
    end = offset + boxes.span(shape, strides) + dtype.size
    if math.prod(shape) and end > storage.source.size:
        reason = f"it needs {end:,} bytes, but its storage has {storage.source.size:,}"
        return Absent(reason, "unreadable")
    return Strided(storage, dtype, offset, strides, conj, neg)
