"""Reading tensors for their statistics, each distinct one once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress, groupby
from typing import TYPE_CHECKING

from trainvet.core import limits
from trainvet.core.errors import TrainvetError
from trainvet.core.storage import Storage, allowed_work
from trainvet.core.tensor import Absent, Data, Tensor
from trainvet.core.tensor_data.sparse import Sparse
from trainvet.core.tensor_data.strided import Strided
from trainvet.parallel.tasks import Progress, run_tasks
from trainvet.stats import batches, elements, kernel
from trainvet.stats.batches import Batch, BatchResult, batches_for, run_batch
from trainvet.stats.checksums import Checksums
from trainvet.stats.dense_layout import DenseLayout, dense_layout
from trainvet.stats.joined_reads import Ranges
from trainvet.stats.measurements import Measurement, Measurements
from trainvet.stats.read_tasks import (
    ByteRange,
    ReadPlan,
    Results,
    checksum_tasks,
    run_task,
    tasks_for,
)
from trainvet.stats.rows import BINS
from trainvet.stats.summary import Summary

if TYPE_CHECKING:
    from trainvet.stats.sketch import Sketcher

__all__ = ["BINS", "Measurement", "Measurements", "measure", "unmeasured"]

_SKIPPED_BYTES_PER_BYTE_OF_WORK = 64
_TOO_MUCH_WORK = Absent(f"views that repeat their storage too often; raise {limits.WORK.variable}")


def measure(
    tensors: Sequence[Tensor],
    records: Iterable[Storage] = (),
    progress: Progress | None = None,
    *,
    verifies: bool = True,
    sketches: bool = False,
) -> Measurements:
    """Compute the statistics of `tensors`, and verify their storages and `records`.

    With `sketches`, each one that is not sparse gets a sketch in place of its histogram.
    """
    reading = _Reading(tensors, sketches)
    storages = dict.fromkeys(chain(records, reading.storages, reading.other_storages))
    reading.limit_work(allowed_work(storages))
    return reading.run(Checksums(storages if verifies else ()), progress)


def unmeasured(tensors: Sequence[Tensor]) -> Measurements:
    """Return what is known of the tensors without reading any."""
    results, unread = Measurements(len(tensors)), Measurement()
    firsts: dict[Hashable, int] = {}
    same_as = {}
    for position, tensor in enumerate(tensors):
        data = tensor.data
        results.set(position, Measurement(absent=data) if isinstance(data, Absent) else unread)
        if (first := firsts.setdefault(tensor.identity, position)) != position:
            same_as[position] = first
    results.finish(same_as)
    return results


class _Reading:
    """Small dense tensors are read in batches, and each of the others by a plan of its own."""

    def __init__(self, tensors: Sequence[Tensor], sketches: bool) -> None:
        self._tensors, self._sketches = tensors, sketches
        self._results = Measurements(len(tensors))
        self._same_as: dict[int, int] = {}
        self._plans: dict[ReadPlan, int] = {}  # with their positions
        self.other_storages: list[Storage] = []
        # An item in each for every small tensor. Small gaps later follow in `storages`, `_starts`
        # and `_sizes`.
        self.storages: list[Storage] = []
        self._starts: list[int] = []
        self._positions: list[int] = []
        self._layouts: list[DenseLayout] = []
        self._divide()
        self._sizes = [layout.size for layout in self._layouts]

    def _divide(self) -> None:
        firsts: dict[Hashable, int] = {}
        for position, tensor in enumerate(self._tensors):
            data = tensor.data
            if (
                isinstance(data, Strided)
                and data.is_verbatim
                and (layout := dense_layout(tensor.element.name, tensor.shape, data.strides))
                and layout.size <= batches.MAX_SIZE
            ):
                first = firsts.setdefault((data.storage, data.offset, layout.key), position)
                if first == position:
                    self._positions.append(position)
                    self.storages.append(data.storage)
                    self._starts.append(data.offset)
                    self._layouts.append(layout)
            elif (first := firsts.setdefault(tensor.identity, position)) == position:
                self._add_plan(position, tensor)
            if first != position:
                self._same_as[position] = first

    def _add_plan(self, position: int, tensor: Tensor) -> None:
        self.other_storages += tensor.storages
        if isinstance(plan := _plan(tensor), Measurement):
            self._results.set(position, plan)
        else:
            plan.is_sketched = self._sketches and not isinstance(plan.data, Sparse)
            self._plans[plan] = position

    def limit_work(self, allowed: int) -> None:
        """Keep as many of the cheapest tensors as the limit allows, and drop the rest."""
        work = [*self._sizes, *map(_work_of, self._plans)]
        if sum(work) <= allowed:
            return
        dropped = set()
        for own, position in sorted(
            zip(work, [*self._positions, *self._plans.values()], strict=True)
        ):
            allowed -= own
            if allowed < 0:
                dropped.add(position)
                self._results.set(position, Measurement(absent=_TOO_MUCH_WORK))
        self._plans = {plan: at for plan, at in self._plans.items() if at not in dropped}
        is_kept = [position not in dropped for position in self._positions]
        for column in (self._positions, self.storages, self._starts, self._sizes, self._layouts):
            column[:] = compress(column, is_kept)

    def run(self, checksums: Checksums, progress: Progress | None) -> Measurements:
        is_verified, gaps = self._cover(checksums)
        small = sum(self._sizes)
        large = sum(plan.cost for plan in self._plans) + sum(gap.size for gap in gaps)
        self._run_batches(is_verified, checksums, _part_of(progress, 0, small + large))
        self._run_plans(gaps, large, checksums, _part_of(progress, small, small + large))
        self._results.checksum_problems = checksums.problems()
        self._results.finish(self._same_as)
        return self._results

    def _cover(self, checksums: Checksums) -> tuple[list[bool], list[ByteRange]]:
        """Decide who computes checksums. Return that for each small range, and the large gaps."""
        plans = [*self._plans, *(part for plan in self._plans for _, part in plan.parts)]
        ranges = {plan: plan.byte_range for plan in plans if plan.byte_range}
        is_needed, gaps = checksums.cover(
            self.storages + [each.storage for each in ranges.values()],
            self._starts + [each.start for each in ranges.values()],
            self._sizes + [each.size for each in ranges.values()],
        )
        for plan, flag in zip(ranges, is_needed[len(self._sizes) :], strict=True):
            plan.computes_checksum = flag
        del is_needed[len(self._sizes) :]
        for storage, start, size in gaps:
            if size <= batches.MAX_SIZE:
                self.storages.append(storage)
                self._starts.append(start)
                self._sizes.append(size)
                is_needed.append(True)
        return is_needed, [gap for gap in gaps if gap.size > batches.MAX_SIZE]

    def _run_batches(
        self, is_verified: list[bool], checksums: Checksums, progress: Progress | None
    ) -> None:
        sources = [storage.source for storage in self.storages]
        ranges = Ranges.of(sources, self._starts, self._sizes)
        tasks = batches_for(ranges, self._layouts, is_verified)
        run = partial(run_batch, sketches=self._sketches)
        for batch, result in run_tasks(run, tasks, sum(self._sizes), progress):
            storages = [self.storages[number] for number in batch.numbers]
            own = zip(storages, batch.ranges.starts, batch.ranges.sizes, strict=True)
            checksums.add(compress(own, batch.is_verified), result.crcs)
            for k, failure in result.failures.items():
                checksums.add_failure(storages[k], failure)
            self._keep_batch(batch, result)

    def _keep_batch(self, batch: Batch, result: BatchResult) -> None:
        positions = [self._positions[number] for number in batch.numbers[: len(batch.layouts)]]
        self._results.set_rows(positions, batch.layouts, result)
        for k, layout in enumerate(batch.layouts):
            if k in result.failures:
                self._results.set(positions[k], Measurement(absent=result.failures[k]))
            elif not layout.is_row_major:
                self._correct_first_indices(positions[k])

    def _correct_first_indices(self, position: int) -> None:
        """The kernel finds the NaN or Inf that is stored first, which may not be the first."""
        tensor, found = self._tensors[position], self._results[position]
        if not (found.summary and any([*(found.first_nan or ()), *(found.first_inf or ())])):
            return
        assert isinstance(tensor.data, Data)
        plan, summary = ReadPlan.of(tensor, tensor.data), found.summary
        whole = [elements.Suspect(plan.box)]
        try:
            nan = elements.first_index(plan, whole, "nan", summary.nan) if summary.nan else None
            inf = elements.first_index(plan, whole, "inf", summary.inf) if summary.inf else None
            self._results.set(position, replace(found, first_nan=nan, first_inf=inf))
        except TrainvetError as error:
            self._results.set(position, Measurement(absent=Absent.of(error)))

    def _run_plans(
        self, gaps: list[ByteRange], cost: int, checksums: Checksums, progress: Progress | None
    ) -> None:
        tasks = chain(chain.from_iterable(map(tasks_for, self._plans)), checksum_tasks(gaps))
        run, new_sketcher = run_task, None
        if self._sketches:  # imported here, since other commands would start more slowly
            from trainvet.stats import sketch, sketch_tasks

            run, new_sketcher = sketch_tasks.run_and_sketch, sketch.Sketcher
        results = _noting_checksums(run_tasks(run, tasks, cost, progress), checksums)
        for plan, of_plan in groupby(results, lambda pair: pair[0].plan):
            if plan:
                sketcher = (
                    new_sketcher(plan.tensor.element, plan.tensor.shape)
                    if new_sketcher and plan.is_sketched
                    else None
                )
                self._results.set(self._plans[plan], _merged(plan, of_plan, sketcher))


def _part_of(progress: Progress | None, before: int, total: int) -> Progress | None:
    return progress and (lambda done, _: progress(before + done, total))


def _noting_checksums(results: Results, checksums: Checksums) -> Results:
    for task, result in results:
        if task.byte_range and result.failure:
            checksums.add_failure(task.byte_range.storage, result.failure)
        elif task.byte_range and result.crc is not None:
            checksums.add([task.byte_range], [result.crc])
        yield task, result


def _plan(tensor: Tensor) -> ReadPlan | Measurement:
    """Plan the read. If there are no numbers to read, return the measurement instead."""
    if isinstance(tensor.data, Absent):
        return Measurement(absent=tensor.data)
    if not tensor.element.is_numeric:
        try:
            reason = Absent(f"trainvet takes no statistics of {tensor.dtype}")
            return Measurement(absent=reason, values=elements.tiny_values(tensor, None))
        except TrainvetError as error:
            return Measurement(absent=Absent.of(error))
    return ReadPlan.of(tensor, tensor.data) if tensor.size else Measurement(Summary(), values=())


def _work_of(plan: ReadPlan) -> int:
    work = plan.cost if plan.data.storages else 0
    if plan.byte_range is None and isinstance(plan.data, Strided):
        work += plan.data.extent_of(plan.box) // _SKIPPED_BYTES_PER_BYTE_OF_WORK
    return work


def _merged(plan: ReadPlan, results: Results, sketcher: Sketcher | None) -> Measurement:
    into = Measurement()
    summary: Summary | None = None
    with_nan, with_inf = [], []
    for task, (part, _, failure, firsts, digest, sketch_parts) in results:
        into.absent = into.absent or failure
        if sketcher:
            sketcher.add(digest, sketch_parts)
        if part:
            summary = summary.merge(part) if summary else part
            if part.nan:
                with_nan.append(elements.Suspect.of(task, firsts and firsts[0]))
            if part.inf:
                with_inf.append(elements.Suspect.of(task, firsts and firsts[1]))
    if into.absent or summary is None:
        return into
    try:
        into.values = elements.tiny_values(plan.tensor, summary)
        if with_nan:
            into.first_nan = elements.first_index(plan, with_nan, "nan", summary.nan)
        if with_inf:
            into.first_inf = elements.first_index(plan, with_inf, "inf", summary.inf)
    except TrainvetError as error:
        into.absent = Absent.of(error)
        return into
    into.histogram = None if plan.is_sketched else kernel.histogram(summary, BINS)
    into.is_sampled = summary.level > 0
    if into.histogram and plan.repeats > 1:
        into.histogram = tuple(count * plan.repeats for count in into.histogram)
    # Keeping a sample for each of many tensors would take most of the memory.
    summary = summary._replace(sample=b"")
    into.summary = summary if plan.repeats == 1 else summary.repeated(plan.repeats)
    if sketcher:
        into.sketch = sketcher.finish(summary)
    return into
