"""Measuring the tensors that need a plan of their own: large, scattered, sparse or live ones."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING

from trainvet.core.errors import TrainvetError
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tensor_data.sparse import Sparse
from trainvet.core.tensor_data.strided import Strided
from trainvet.parallel.tasks import Progress, run_tasks
from trainvet.stats import kernel
from trainvet.stats.reading import elements
from trainvet.stats.reading.checksums import Checksums
from trainvet.stats.reading.measurements import Measurement, Measurements
from trainvet.stats.reading.read_tasks import (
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
    from trainvet.stats.sketches.sketch import Sketcher

_SKIPPED_BYTES_PER_BYTE_OF_WORK = 64


class PlannedTensors:
    """Plans the reading of the tensors at `positions`, each distinct one once."""

    def __init__(
        self, tensors: Sequence[Tensor], positions: Iterable[int], results: Measurements
    ) -> None:
        self._results = results
        self._plans: dict[ReadPlan, int] = {}  # with their positions
        self._gaps: list[ByteRange] = []
        self.storages: list[Storage] = []
        firsts: dict[Hashable, int] = {}
        for position in positions:
            tensor = tensors[position]
            if (first := firsts.setdefault(tensor.identity, position)) != position:
                results.same_as[position] = first
                continue
            self.storages += tensor.storages
            if isinstance(plan := _plan(tensor), Measurement):
                results.set(position, plan)
            else:
                self._plans[plan] = position

    def work(self) -> list[tuple[int, int]]:
        """Return the work that each one counts for, in bytes, with its position."""
        return [(_work_of(plan), position) for plan, position in self._plans.items()]

    def drop(self, positions: Collection[int]) -> None:
        self._plans = {plan: at for plan, at in self._plans.items() if at not in positions}

    def byte_ranges(self) -> dict[ReadPlan, ByteRange]:
        """Return the bytes that are read as they are stored, by the plan of a tensor or chunk."""
        plans = [*self._plans, *(part for plan in self._plans for _, part in plan.parts)]
        return {plan: plan.byte_range for plan in plans if plan.byte_range}

    def add_gaps(self, gaps: Iterable[ByteRange]) -> None:
        self._gaps += gaps

    @property
    def cost(self) -> int:
        return sum(plan.cost for plan in self._plans) + sum(gap.size for gap in self._gaps)

    def read(self, checksums: Checksums, is_sketched: bool, progress: Progress | None) -> None:
        tasks = chain(chain.from_iterable(map(tasks_for, self._plans)), checksum_tasks(self._gaps))
        run = run_task
        if is_sketched:  # imported here, since other commands would start more slowly
            from trainvet.stats.reading.sketch_tasks import run_and_sketch
            from trainvet.stats.sketches.sketch import Sketcher

            run = run_and_sketch
            for each in self._plans:
                each.is_sketched = not isinstance(each.data, Sparse)
        results = _noting_checksums(run_tasks(run, tasks, self.cost, progress), checksums)
        for plan, of_plan in groupby(results, lambda pair: pair[0].plan):
            if plan:
                tensor = plan.tensor
                sketcher = Sketcher(tensor.element, tensor.shape) if plan.is_sketched else None
                self._results.set(self._plans[plan], _merged(plan, of_plan, sketcher))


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
