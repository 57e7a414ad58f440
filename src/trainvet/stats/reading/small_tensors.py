"""Measuring the small dense tensors. There may be 100,000, so they are kept in columns."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from trainvet.core.errors import TrainvetError
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent, Data, Tensor
from trainvet.core.tensor_data.strided import Strided
from trainvet.parallel.tasks import Progress, run_tasks
from trainvet.stats.dense_layout import DenseLayout, dense_layout
from trainvet.stats.reading import batches, elements
from trainvet.stats.reading.batches import BatchResult, Work, batches_for, run_batch
from trainvet.stats.reading.checksums import Checksums
from trainvet.stats.reading.joined_reads import Ranges
from trainvet.stats.reading.measurements import Measurement, Measurements
from trainvet.stats.reading.read_tasks import ByteRange, ReadPlan


class SmallTensors:
    """Takes the small ones among `tensors`, and leaves the positions of the rest in `others`.

    Attributes:
        positions: Those of the distinct small tensors.
        storages, starts, sizes: Their byte ranges, and then the gaps that were added.
    """

    def __init__(self, tensors: Sequence[Tensor], results: Measurements) -> None:
        self._tensors, self._results = tensors, results
        self.others: list[int] = []
        self.positions = array("I")
        self.storages: list[Storage] = []
        self.starts: list[int] = []
        self._layouts: list[DenseLayout] = []
        for position, tensor in enumerate(tensors):
            data = tensor.data
            if (
                isinstance(data, Strided)
                and data.is_verbatim
                and (layout := dense_layout(tensor.element.name, tensor.shape, data.strides))
                and layout.size <= batches.MAX_SIZE
            ):
                self.positions.append(position)
                self.storages.append(data.storage)
                self.starts.append(data.offset)
                self._layouts.append(layout)
            else:
                self.others.append(position)
        self.sizes = [layout.size for layout in self._layouts]
        same_as = self._repeats()
        results.same_as |= same_as
        self.drop(same_as)

    def _repeats(self) -> dict[int, int]:
        """Return the position of the first for each tensor that is the same view as an earlier."""
        views = Counter(self.storages)
        if len(views) == len(self.storages):
            return {}
        firsts: dict[tuple[Storage, int, str], int] = {}
        columns = zip(self.positions, self.storages, self.starts, self._layouts, strict=True)
        return {
            position: first
            for position, storage, start, layout in columns
            if views[storage] > 1
            and (first := firsts.setdefault((storage, start, layout.key), position)) != position
        }

    def drop(self, positions: Collection[int]) -> None:
        if positions:
            is_kept = [position not in positions for position in self.positions]
            self.positions = array("I", compress(self.positions, is_kept))
            columns: list[list[Any]] = [self.storages, self.starts, self.sizes, self._layouts]
            for column in columns:
                column[:] = compress(column, is_kept)

    def add_gaps(self, gaps: Iterable[ByteRange]) -> None:
        for storage, start, size in gaps:
            self.storages.append(storage)
            self.starts.append(start)
            self.sizes.append(size)

    def read(
        self,
        checksums: Checksums,
        is_verified: list[bool],
        is_sketched: bool,
        progress: Progress | None,
    ) -> None:
        """`is_verified` says for each byte range whether `checksums` needs it."""
        storages, starts, sizes = self.storages, self.starts, self.sizes
        ranges = Ranges.of([storage.source for storage in storages], starts, sizes)
        tasks = batches_for(Work(ranges, self._layouts, is_verified))
        run = partial(run_batch, is_sketched=is_sketched)
        for batch, result in run_tasks(run, tasks, sum(sizes), progress):
            numbers = batch.numbers
            verified = [(storages[k], starts[k], sizes[k]) for k in numbers if is_verified[k]]
            checksums.add(verified, result.crcs)
            for k, failure in result.failures.items():
                checksums.add_failure(storages[numbers[k]], failure)
            self._keep([self.positions[k] for k in numbers[: len(result.layouts)]], result)

    def _keep(self, positions: list[int], result: BatchResult) -> None:
        self._results.set_rows(positions, result)
        for k, layout in enumerate(result.layouts):
            if k in result.failures:
                self._results.set(positions[k], Measurement(absent=result.failures[k]))
            elif not layout.is_row_major:
                self._correct_first_indices(positions[k])

    def _correct_first_indices(self, position: int) -> None:
        """The kernel finds the NaN or Inf that is stored first. Another may have a lower index."""
        results, tensor = self._results, self._tensors[position]
        summary = results.summary(position)
        if not summary or max(summary.nan, summary.inf) < 2:
            return
        nan, inf = results.first_index(position, "nan"), results.first_index(position, "inf")
        if not any((nan or ()) + (inf or ())):
            return
        assert isinstance(tensor.data, Data)
        plan = ReadPlan.of(tensor, tensor.data)
        whole = [elements.Suspect(plan.box)]
        try:
            nan = nan and elements.first_index(plan, whole, "nan", summary.nan)
            inf = inf and elements.first_index(plan, whole, "inf", summary.inf)
            results.set(position, replace(results[position], first_nan=nan, first_inf=inf))
        except TrainvetError as error:
            results.set(position, Measurement(absent=Absent.of(error)))
