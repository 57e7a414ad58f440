"""What `measure` returns. A position is an index into the tensors that it was given."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import compress, count
from operator import eq, or_
from typing import TYPE_CHECKING, Any, Literal, overload

from trainvet.core.tensor import Absent
from trainvet.core.tree import Scalar
from trainvet.stats import kernel, rows
from trainvet.stats.dense_layout import DenseLayout
from trainvet.stats.summary import Summary

if TYPE_CHECKING:
    from trainvet.stats.reading.batches import BatchResult
    from trainvet.stats.reading.checksums import ChecksumProblems
    from trainvet.stats.sketches.sketch import Sketch

Column = Literal["finite", "nan", "inf", "negative_inf", "zeros", "min", "max"]


@dataclass(slots=True)
class Measurement:
    """A summary of one tensor's values, or the reason why there is none."""

    summary: Summary | None = None
    absent: Absent | None = None
    histogram: tuple[int, ...] | None = None
    is_sampled: bool = False
    values: tuple[Scalar, ...] | None = None
    first_nan: tuple[int, ...] | None = None
    first_inf: tuple[int, ...] | None = None
    sketch: Sketch | None = None


class Measurements(Sequence[Measurement]):
    """Keeps a row for each small tensor, and makes a `Measurement` of it only when asked.

    Attributes:
        absent: Why a tensor has no summary, by ascending position.
        same_as: For a tensor with the same data as an earlier one, the position of the first.
    """

    def __init__(self, size: int) -> None:
        self.absent: dict[int, Absent] = {}
        self.same_as: dict[int, int] = {}
        self.checksum_problems: ChecksumProblems = {}
        self._objects: dict[int, Measurement] = {}  # of those without a row
        self._row_of = array("I", [0]) * size  # row 0 is empty, and stands for none
        self._rows = bytearray(rows.ROW.size)
        self._layouts: list[Any] = [None]  # a DenseLayout for each other row
        self._tiny_bytes: dict[int, bytes] = {}  # by position
        self._sketches: dict[int, Sketch] = {}  # likewise

    def set(self, position: int, measurement: Measurement) -> None:
        self._row_of[position], self._objects[position] = 0, measurement

    def set_rows(self, positions: Sequence[int], result: BatchResult) -> None:
        for row, position in enumerate(positions, len(self._layouts)):
            self._row_of[position] = row
        self._rows += result.rows
        self._layouts += result.layouts
        self._tiny_bytes |= {positions[k]: stored for k, stored in result.tiny_bytes.items()}
        self._sketches.update(zip(positions, result.sketches, strict=False))

    def finish(self) -> None:
        """Call this once, when each position that is not in `same_as` has been set."""
        self.same_as = dict(sorted(self.same_as.items()))
        for position, first in self.same_as.items():
            self._row_of[position] = self._row_of[first]
            if first in self._objects:
                self._objects[position] = self._objects[first]
        self.absent = {at: m.absent for at, m in sorted(self._objects.items()) if m.absent}

    def __len__(self) -> int:
        return len(self._row_of)

    def __iter__(self) -> Iterator[Measurement]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, position: int) -> Measurement: ...
    @overload
    def __getitem__(self, position: slice) -> list[Measurement]: ...
    def __getitem__(self, position: int | slice) -> Measurement | list[Measurement]:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        row = self._row_of[position]
        position %= len(self._row_of)
        if not row:
            return self._objects[position]
        summary, layout = rows.summary_in(self._rows, row), self._layouts[row]
        return Measurement(
            summary,
            None,
            rows.histogram_in(self._rows, row),
            summary.level > 0,
            self.values(position) if layout.is_tiny else None,
            self.first_index(position, "nan") if summary.nan else None,
            self.first_index(position, "inf") if summary.inf else None,
            self.sketch(position),
        )

    @property
    def read_count(self) -> int:
        """The number of tensors that have a summary."""
        return len(self) - sum(m.summary is None for m in self._objects.values())

    def summary(self, position: int) -> Summary | None:
        row = self._row_of[position]
        return rows.summary_in(self._rows, row) if row else self._objects[position].summary

    def values(self, position: int) -> tuple[Scalar, ...] | None:
        """Return all the values of a tiny tensor."""
        if not (row := self._row_of[position]):
            return self._objects[position].values
        layout: DenseLayout = self._layouts[row]
        stored = self._tiny_bytes.get(self.same_as.get(position, position))
        return None if stored is None else layout.values_in(stored)

    def sketch(self, position: int) -> Sketch | None:
        if not self._row_of[position]:
            return self._objects[position].sketch
        return self._sketches.get(self.same_as.get(position, position))

    def first_index(self, position: int, kind: Literal["nan", "inf"]) -> tuple[int, ...] | None:
        if not (row := self._row_of[position]):
            found = self._objects[position]
            return found.first_nan if kind == "nan" else found.first_inf
        count, first = rows.first_in(self._rows, row, kind)
        layout: DenseLayout = self._layouts[row]
        return layout.index_of(first) if count else None

    def column(self, name: Column) -> list[Any]:
        """Return one field of each summary, or 0 where there is none."""
        by_row = rows.column_in(self._rows, name)
        column = [by_row[row] for row in self._row_of]
        for position, measurement in self._objects.items():
            if measurement.summary:
                column[position] = getattr(measurement.summary, name)
        return column

    def non_finite(self) -> list[int]:
        return _where(map(or_, self.column("nan"), self.column("inf")))

    def with_zeros(self) -> list[int]:
        return _where(self.column("zeros"))

    def constant(self) -> list[int]:
        """Return the positions of those with several finite values, all of them equal."""
        equal = _where(map(eq, self.column("min"), self.column("max")))
        finite = self.column("finite") if equal else []
        return [position for position in equal if finite[position] > 1]

    def merged(self, positions: Iterable[int]) -> Summary | None:
        """Return the summary of all their values, or None if none of them was read."""
        numbers, objects = self._split(positions)
        summaries = [kernel.merge_rows(self._rows, numbers)] if numbers else []
        summaries += [m.summary for m in objects if m.summary]
        return reduce(Summary.merge, summaries) if summaries else None

    def merged_histogram(self, positions: Iterable[int], merged: Summary) -> list[float]:
        """Estimate how many of their values lie in each equal bin of the range of `merged`."""
        if not (width := (merged.max / 2 - merged.min / 2) / rows.BINS):
            return [0.0] * rows.BINS
        numbers, objects = self._split(positions)
        of_rows = kernel.spread_rows(self._rows, numbers, merged.min, width)
        parts = ((m.summary, m.histogram) for m in objects if m.summary)
        of_objects = rows.spread_bins(parts, merged.min, width)
        return [a + b for a, b in zip(of_rows, of_objects, strict=True)]

    def _split(self, positions: Iterable[int]) -> tuple[list[int], list[Measurement]]:
        """Return the rows of those that have one, and the measurements of the others."""
        positions, objects = list(positions), self._objects
        numbers = list(filter(None, map(self._row_of.__getitem__, positions)))
        if len(numbers) == len(positions):
            return numbers, []
        return numbers, [objects[position] for position in positions if position in objects]


def _where(flags: Iterable[object]) -> list[int]:
    return list(compress(count(), flags))
