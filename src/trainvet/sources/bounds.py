"""Keeping the sizes that a file declares within the limits, and reads within the file."""

import math

from trainvet.core.limits import MAX_ELEMENTS, MAX_RANK
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.tree import Missing

FILE_CUT_OFF = Missing("is cut off")
DATA_CUT_OFF = Absent("the file ends before its data does", "truncated")


def read_up_to(file: ByteSource, start: int, size: int) -> bytes:
    """Read `size` bytes, or fewer if the file ends first."""
    return bytes(file.read(start, min(size, file.size - start))) if start < file.size else b""


def as_counts(value: object) -> tuple[int, ...] | None:
    """Return a short sequence of non-negative integers as a tuple, or None for anything else."""
    if not isinstance(value, list | tuple) or len(value) > MAX_RANK:
        return None
    for number in value:
        if type(number) is not int or not 0 <= number <= MAX_ELEMENTS:
            return None
    return tuple(value)


def as_shape(value: object) -> tuple[int, ...] | None:
    shape = as_counts(value)
    return shape if shape is not None and math.prod(filter(None, shape)) <= MAX_ELEMENTS else None
