"""Checking the sizes that a file declares."""

import math

from trainvet.core.limits import MAX_ELEMENTS, MAX_RANK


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
