"""The difference between two tensors, in a form that can be summed over their parts."""

from __future__ import annotations

import decimal
import math
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from trainvet.core.tensor import Absent

_CONTEXT = decimal.Context()  # the caller's own may round coarsely
_SAFE_SQUARES = (1e-200, 1e200)


class Tolerance(NamedTuple):
    relative: float = 0.0
    absolute: float = 0.0


def are_in_range(sums: tuple[float, ...]) -> bool:
    """Whether float64 held these sums of squares without overflow or underflow."""
    return _SAFE_SQUARES[0] < max(sums[:2]) < _SAFE_SQUARES[1]


def to_decimals(sums: Iterable[float], unit: float = 1.0) -> tuple[Decimal, ...]:
    """Convert sums of squares of values that were divided by `unit`, and undo the division."""
    scale = _CONTEXT.power(Decimal.from_float(unit), 2)
    return tuple(_CONTEXT.multiply(Decimal.from_float(value), scale) for value in sums)


@dataclass(slots=True)
class Difference:
    """Sums over the elements where both are finite. They are decimals, which cannot overflow."""

    differs: bool = False
    finite: int = 0
    non_finite: int = 0  # elements where one has NaN or Inf, and the other differs
    max_abs: float = 0.0
    sums: tuple[Decimal, ...] = (Decimal(0),) * 4  # of a², b², ab and (a - b)²
    failure: Absent | None = None

    def add(self, other: Difference, times: int = 1) -> None:
        self.differs |= other.differs
        self.finite += other.finite * times
        self.non_finite += other.non_finite * times
        self.max_abs = max(self.max_abs, other.max_abs)
        both = zip(self.sums, other.sums, strict=True)
        self.sums = tuple(_CONTEXT.fma(theirs, times, ours) for ours, theirs in both)
        self.failure = self.failure or other.failure

    @property
    def rel_l2(self) -> float | None:
        """|a - b| / |a|"""
        first, _, _, gap = self.sums
        if not first:
            return math.inf if gap else None
        return float(_CONTEXT.sqrt(_CONTEXT.divide(gap, first)))

    @property
    def cosine(self) -> float | None:
        first, second, product, _ = self.sums
        if not (first and second):
            return None
        norms = _CONTEXT.sqrt(_CONTEXT.multiply(first, second))
        return max(-1.0, min(1.0, float(_CONTEXT.divide(product, norms))))
