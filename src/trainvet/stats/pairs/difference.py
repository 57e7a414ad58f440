"""The difference between two tensors, in a form that can be summed over their parts."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainvet.core.tensor import Absent

# A row holds a Difference as float64. These columns and flags are also in _pairs.h.
SUM_AA, SUM_BB, SUM_AB, SUM_GAP, MAX_ABS, FINITE, NON_FINITE, FLAGS, EXPONENT, COLUMNS = range(10)
DIFFERS, A_IS_NO_CAST, B_IS_NO_CAST, NEEDS_NUMPY = 1, 2, 4, 8
NO_CAST = A_IS_NO_CAST | B_IS_NO_CAST


class Tolerance(NamedTuple):
    relative: float = 0.0
    absolute: float = 0.0


def rel_l2_of(first: float, gap: float) -> float | None:
    """Return |a - b| / |a|, given the squares of both."""
    if not first:
        return math.inf if gap else None
    return math.sqrt(gap) / math.sqrt(first)


def cosine_of(first: float, second: float, product: float) -> float | None:
    if not (first and second):
        return None
    norms = math.sqrt(first * second)  # is exact if they are equal
    if not 1e-150 < norms < math.inf:
        norms = math.sqrt(first) * math.sqrt(second)
    return max(-1.0, min(1.0, product / norms))


@dataclass(slots=True)
class Difference:
    """Sums over the elements where both are finite."""

    differs: bool = False
    finite: int = 0
    non_finite: int = 0  # elements where one has NaN or Inf, and the other differs
    max_abs: float = 0.0
    sums: tuple[float, ...] = (0.0,) * 4  # of a², b², ab and (a - b)²
    exponent: int = 0  # the values were divided by 2 ** exponent, so that their squares fit
    no_cast: int = 0  # flags: the sides that are not exactly the other, rounded to their dtype
    failure: Absent | None = None

    @classmethod
    def of(cls, row: Sequence[float], failure: Absent | None = None) -> Difference:
        flags = int(row[FLAGS])
        return cls(
            differs=bool(flags & DIFFERS),
            finite=int(row[FINITE]),
            non_finite=int(row[NON_FINITE]),
            max_abs=row[MAX_ABS],
            sums=tuple(row[:MAX_ABS]),
            exponent=int(row[EXPONENT]),
            no_cast=flags & NO_CAST,
            failure=failure,
        )

    def row(self) -> array[float]:
        rest = self.finite, self.non_finite, self.differs | self.no_cast, self.exponent
        return array("d", (*self.sums, self.max_abs, *rest))

    def add(self, other: Difference, times: int = 1) -> None:
        self.differs |= other.differs
        self.finite += other.finite * times
        self.non_finite += other.non_finite * times
        self.max_abs = max(self.max_abs, other.max_abs)
        self.no_cast |= other.no_cast
        self.failure = self.failure or other.failure
        ours, theirs = self.sums, other.sums
        if self.exponent != other.exponent:
            exponent = max((d.exponent for d in (self, other) if any(d.sums)), default=0)
            ours, theirs = (
                tuple(math.ldexp(value, 2 * (d.exponent - exponent)) for value in d.sums)
                for d in (self, other)
            )
            self.exponent = exponent
        self.sums = tuple([x + y * times for x, y in zip(ours, theirs, strict=True)])

    @property
    def rel_l2(self) -> float | None:
        return rel_l2_of(self.sums[SUM_AA], self.sums[SUM_GAP])

    @property
    def cosine(self) -> float | None:
        return cosine_of(*self.sums[:SUM_GAP])

    @property
    def is_cast(self) -> bool:
        """For floats of two dtypes: whether one is exactly the other in its own dtype."""
        return self.no_cast != NO_CAST


class DifferenceTable:
    """The differences of many pairs, as the rows of one array."""

    def __init__(self, length: int = 0) -> None:
        self.rows = array("d", [0.0]) * (COLUMNS * length)
        self.failures: dict[int, Absent] = {}

    def __len__(self) -> int:
        return len(self.rows) // COLUMNS

    def __iter__(self) -> Iterator[Difference]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Difference:
        return Difference.of(self.row(number), self.failures.get(number))

    def __setitem__(self, number: int, difference: Difference) -> None:
        self.put(number, difference.row(), difference.failure)

    def row(self, number: int) -> array[float]:
        return self.rows[number * COLUMNS : (number + 1) * COLUMNS]

    def put(self, number: int, row: array[float], failure: Absent | None = None) -> None:
        self.rows[number * COLUMNS : (number + 1) * COLUMNS] = row
        if failure:
            self.failures[number] = failure

    def put_rows(self, numbers: Sequence[int], rows: array[float]) -> None:
        own = self.rows
        for start, number in zip(range(0, len(rows), COLUMNS), numbers, strict=True):
            own[number * COLUMNS : (number + 1) * COLUMNS] = rows[start : start + COLUMNS]

    def column(self, column: int) -> array[float]:
        return self.rows[column::COLUMNS]

    def flags(self) -> bytes:
        return bytes(map(int, self.column(FLAGS)))

    def rel_l2s(self) -> array[float]:
        """Return each rel L2, or 0 where it is undefined."""
        sums = zip(self.column(SUM_AA), self.column(SUM_GAP), strict=True)
        return array("d", (rel_l2_of(first, gap) or 0.0 for first, gap in sums))

    def figures_with(self, more: Sequence[Difference]) -> DifferenceTable:
        """Return its rows and more, without the failures, whose errors keep files open."""
        table = DifferenceTable()
        table.rows = self.rows[:] if more else self.rows
        for difference in more:
            table.rows += difference.row()
        return table

    def total(self) -> Difference:
        """Return the difference of all the pairs, taken as one."""
        total = Difference(failure=self.failures[min(self.failures)] if self.failures else None)
        if any(self.column(EXPONENT)):
            for difference in self:
                total.add(difference)
            return total
        row = [sum(self.column(column)) for column in range(COLUMNS)]
        row[MAX_ABS], flags = max(self.column(MAX_ABS), default=0.0), 0
        for distinct in set(self.flags()):
            flags |= distinct
        row[FLAGS] = flags
        return Difference.of(row, total.failure)
