"""A strided view of stored bytes, which is what nearly every saved tensor is."""

import math
import sys
from collections.abc import Hashable
from dataclasses import dataclass

from trainvet.core import boxes
from trainvet.core.dtypes import Array, DType
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent, Data

_MAX_BYTES_PER_GATHER = 2 << 20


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
        # As text, because a file could choose numbers whose hashes collide.
        return id(self.storage), f"{self.offset}{self.strides}", self.conj, self.neg

    @property
    def is_verbatim(self) -> bool:
        """Whether the stored bytes need no byte swap, conjugation or negation."""
        return not (self.conj or self.neg or self._is_swapped)

    @property
    def _is_swapped(self) -> bool:
        return self.storage.big_endian != (sys.byteorder == "big")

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

        if boxes.size_of(box) == 0:
            return np.empty(boxes.shape_of(box), self.dtype.raw_dtype)
        if self.is_dense(box):
            return self._resolve(self._read_extent(box))
        values = np.empty(boxes.shape_of(box), self.dtype.raw_dtype)
        self._gather(box, values)
        return self._resolve(values)

    def _read_extent(self, box: boxes.Box) -> Array:
        import numpy as np

        raw = self.storage.source.read(self.start_of(box), self.extent_of(box))
        strides = [s if len(axis) > 1 else 0 for axis, s in zip(box, self.strides, strict=True)]
        return np.ndarray(boxes.shape_of(box), self.dtype.raw_dtype, raw, 0, strides)

    def _gather(self, box: boxes.Box, out: Array) -> None:
        """Read a scattered view through bounded extents, halving along the widest stride."""
        if self.extent_of(box) <= max(_MAX_BYTES_PER_GATHER, self.dtype.size):
            out[...] = self._read_extent(box)
            return
        axis = max(range(len(box)), key=lambda a: self.strides[a] if len(box[a]) > 1 else 0)
        middle = len(box[axis]) // 2
        for half in (slice(None, middle), slice(middle, None)):
            part = (*box[:axis], box[axis][half], *box[axis + 1 :])
            self._gather(part, out[(slice(None),) * axis + (half,)])

    def _resolve(self, values: Array) -> Array:
        import numpy as np

        if self.is_verbatim:
            return values
        flat = np.array(values, order="C").reshape(-1)
        is_complex = self.dtype.kind == "complex"
        # The 16-bit complex types are one raw integer, but each half is swapped on its own.
        parts = flat.view("u2") if is_complex and self.dtype.size == 4 else flat
        if self._is_swapped:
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
