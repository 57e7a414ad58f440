"""How the values of a tensor fill one run of bytes. A model has few layouts, and many tensors."""

import math
import struct
from functools import lru_cache
from itertools import product
from operator import mul
from typing import NamedTuple

from trainvet.core import boxes
from trainvet.core.dtypes import DTYPES, byte_table
from trainvet.core.tree import Scalar
from trainvet.stats.kernel import reads_directly

MAX_TINY_SIZE = 8  # elements; all the values of a tiny tensor are shown
FORMATS = {"float64": "d", "float32": "f", "float16": "e", "bfloat16": "f", "bool": "?"}
FORMATS |= {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}
FORMATS |= {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}


class DenseLayout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    size: int  # in bytes
    is_tiny: bool
    is_row_major: bool
    key: str  # as text, because a file could choose numbers whose hashes collide

    def index_of(self, position: int) -> tuple[int, ...]:
        """Return the index of the value that is stored at this position."""
        offset = position * DTYPES[self.dtype].size
        axes = zip(self.strides, self.shape, strict=True)
        return tuple([offset // step % length if length > 1 else 0 for step, length in axes])

    def values_in(self, stored: bytes) -> tuple[Scalar, ...]:
        """Return the values in row-major order."""
        values = unpack(stored, self.dtype)
        if self.is_row_major:
            return values
        offsets = (sum(map(mul, at, self.strides)) for at in product(*boxes.full(self.shape)))
        return tuple(values[offset // DTYPES[self.dtype].size] for offset in offsets)


@lru_cache(1024)  # bounded, so that colliding hashes cost little
def dense_layout(
    dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> DenseLayout | None:
    """Return None unless the kernel reads this dtype, and each stored value is taken once."""
    element, count = DTYPES.get(dtype), math.prod(shape)
    if not (count and element and reads_directly(element)):
        return None
    axes = [(step, length) for step, length in zip(strides, shape, strict=True) if length > 1]
    size, in_stored_order = element.size, sorted(axes)
    for step, length in in_stored_order:
        if step != size:
            return None
        size *= length
    is_tiny, is_row_major = count <= MAX_TINY_SIZE, axes == in_stored_order[::-1]
    key = f"{dtype}{shape}{strides}"
    return DenseLayout(dtype, shape, strides, size, is_tiny, is_row_major, key)


def unpack(stored: bytes, dtype: str) -> tuple[float, ...]:
    """Decode a few values without NumPy, whose import would cost more than all the work."""
    if table := byte_table(dtype):
        return tuple(map(memoryview(table).cast("f").__getitem__, stored))
    code = FORMATS[dtype]
    if dtype == "bfloat16":  # the upper half of a float32
        halves = memoryview(stored).cast("H")
        stored = struct.pack(f"{len(halves)}I", *[half << 16 for half in halves])
    return struct.unpack(f"{len(stored) // struct.calcsize(code)}{code}", stored)
