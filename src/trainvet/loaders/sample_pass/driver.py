"""The pass over the data: handing batches to workers, and replacing those that are lost."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trainvet.core.tree import Path
from trainvet.loaders.opening import DataSource, is_map_style
from trainvet.loaders.sample_pass import collation
from trainvet.loaders.sample_pass.index_readers import (
    ArrayReader,
    Batch,
    IndexReader,
    Task,
    plain_index,
)
from trainvet.loaders.sample_pass.readers import LoaderParts, parts_of
from trainvet.loaders.sample_pass.recorder import Report, SampleOptions
from trainvet.loaders.sample_pass.source_files import listed_file
from trainvet.loaders.sample_pass.stream_readers import BatchReader, StreamReader
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.sample_pass.workers import (
    STARTING,
    Job,
    Worker,
    WorkerFailure,
    context_for,
    holds_threads,
    next_answer,
)
from trainvet.parallel.executor import Progress

_MOST_CRASHES, _MOST_TIMEOUTS = 50, 10
_SAMPLES_PER_TASK = 128
_MOST_TAGS = 1000


@dataclass(frozen=True, slots=True)
class Surveyor:
    source: DataSource
    rules: SampleOptions
    timeout: float
    may_add_workers: bool = False  # whether the user has left their number open

    @property
    def is_indexed(self) -> bool:
        return self.source.loader is not None and is_map_style(self.source.loader)

    @property
    def workers(self) -> int:
        return int(getattr(self.source.loader, "num_workers", 0))

    @property
    def context(self) -> Any:
        """How its workers start; None to read in this process."""
        data = self.source.batches if self.source.loader is None else self.source.dataset
        if not self.timeout or (not self.workers and holds_threads(data)):
            return None
        return context_for(self.source.loader)

    @property
    def processes(self) -> int:
        return max(self.workers, 1) if self.timeout else 1

    @property
    def supposes_workers(self) -> bool:
        """A bare dataset is also tried with workers, which it will probably be given."""
        return self.may_add_workers and self.source.is_wrapped and self.context is not None

    def _child(self, stack: ExitStack, number: int, reader: Any = None) -> Worker:
        loader = self.source.loader
        job: Job
        if loader is None:
            job = partial(BatchReader, LoaderParts(self.source.batches, self.rules), number)
        else:
            parts = parts_of(loader, self.rules, random.getrandbits(62))
            parts = parts if self.timeout else replace(parts, workers=0)
            reader = reader or (IndexReader if self.is_indexed else StreamReader)
            job = partial(reader, parts, number)
        return stack.enter_context(closing(Worker(self.context, job, self.timeout)))

    def run(self, max_samples: int | None, progress: Progress | None) -> SamplePass:
        sample_pass = SamplePass()
        with ExitStack() as stack:
            steps = self._by_index if self.is_indexed else self._by_stream
            for _ in steps(stack, sample_pass, max_samples):
                if progress:
                    progress(
                        sample_pass.checked,
                        min(filter(None, (max_samples, sample_pass.total)), default=0),
                    )
        sample_pass.settle_clashes()
        return sample_pass

    def portraits(self, indices: list[Any]) -> list[dict[Path, Any]]:
        with ExitStack() as stack:
            worker = self._child(stack, 0, ArrayReader)
            worker.ask(indices)
            answer = next_answer([worker])[1]
        return [] if isinstance(answer, WorkerFailure) else list(answer)

    def _by_index(
        self, stack: ExitStack, sample_pass: SamplePass, max_samples: int | None
    ) -> Iterator[None]:
        from trainvet.loaders.sample_pass.sampling import choose

        batches, sample_pass.total, sample_pass.is_drawn, max_samples = choose(
            self.source.loader, max_samples
        )
        sample_pass.how = (
            "the first that the sampler draws"
            if sample_pass.is_drawn
            else "spread over the dataset"
        )
        processes = self.processes
        due = min(filter(None, (max_samples, sample_pass.total)), default=1 << 30)
        tasks = _tasks(batches, max(1, min(_SAMPLES_PER_TASK, due // (8 * processes))))
        busy: dict[Worker, tuple[int, Task]] = {}
        for number, task in zip(range(processes), tasks, strict=False):
            busy[worker := self._child(stack, number)] = number, task
            worker.ask(task)
        losses = {"worker-crash": _MOST_CRASHES, "timeout": _MOST_TIMEOUTS}
        while busy:
            worker, answer = next_answer(list(busy))
            number, task = busy.pop(worker)
            if isinstance(answer, WorkerFailure):
                self._blame(sample_pass, answer, task)
                losses[answer.code] -= 1
                if answer.position == STARTING or not losses[answer.code]:
                    sample_pass.cut_short = "workers kept crashing or hanging"
                    return
                following = task._replace(
                    left_out={*task.left_out, (answer.batch, answer.position)}
                )
                worker = self._child(stack, number)
            else:
                following = next(tasks, Task([]))
            if following.batches:
                busy[worker] = number, following
                worker.ask(following)
            if not isinstance(answer, WorkerFailure):
                sample_pass.take(answer)
            yield
        if (
            max_samples is None
            or sample_pass.checked < max_samples
            or sample_pass.checked == sample_pass.total
        ):
            sample_pass.is_complete, sample_pass.total = True, sample_pass.checked

    def _blame(self, sample_pass: SamplePass, lost: WorkerFailure, task: Task) -> None:
        indices = [] if lost.position == STARTING else task.batches[lost.batch].indices
        indices = [indices[lost.position]] if lost.position >= 0 else indices
        samples = tuple(map(plain_index, indices))
        sample_pass.lose(
            lost,
            samples,
            listed_file(self.source.dataset, samples[0]) if lost.position >= 0 else None,
        )

    def _by_stream(
        self, stack: ExitStack, sample_pass: SamplePass, max_samples: int | None
    ) -> Iterator[None]:
        """Workers take turns, as a DataLoader's do, so that a position means the same."""
        sample_pass.total = self.source.dataset_len
        turns = {number: self._child(stack, number) for number in range(self.processes)}
        for worker in turns.values():
            worker.ask(True)
        batcher = getattr(self.source.loader, "batch_sampler", None)
        while turns:
            for number, worker in list(turns.items()):
                answer, start = next_answer([worker])[1], sample_pass.checked
                if isinstance(answer, WorkerFailure):
                    sample_pass.lose(
                        answer, (start + answer.position,) if answer.position >= 0 else (), None
                    )
                    sample_pass.cut_short = "a stream cannot go on after a crash or a hang"
                    del turns[number]
                    continue
                if answer.has_ended:
                    del turns[number]
                    sample_pass.dropped += len(answer.samples) * getattr(
                        batcher, "drop_last", False
                    )
                    if answer.tried - 1 not in answer.samples and answer.tried:
                        sample_pass.cut_short = "an exception ended the stream"
                else:
                    worker.ask(True)
                sample_pass.take(_moved(answer, start))
                sample_pass.readers.extend([number] * len(answer.samples))
                tags = sample_pass.tags.setdefault(number, [])
                tags += answer.tags[: _MOST_TAGS - len(tags)]
                yield
            if turns and max_samples is not None and sample_pass.checked >= max_samples:
                return
        if not sample_pass.cut_short:
            sample_pass.is_complete, sample_pass.total = True, sample_pass.checked


def _tasks(batches: Iterator[Batch], size: int) -> Iterator[Task]:
    group: list[Batch] = []
    is_first, held = True, 0
    for batch in batches:
        group.append(batch)
        if (held := held + batch.counted) >= size:
            yield Task(group, tests_randomness=is_first)
            group, is_first, held = [], False, 0
    if group:
        yield Task(group, tests_randomness=is_first)


def _moved(report: Report, start: int) -> Report:
    """With places in the batch turned into positions in the stream."""

    def member(old: collation.Member) -> collation.Member:
        return old._replace(sample=start + old.sample)

    report.samples = [start + position for position in report.samples]
    report.faults = [f._replace(samples=tuple(start + s for s in f.samples)) for f in report.faults]
    report.slowest = [
        (seconds, n, start + position, file) for seconds, n, position, file in report.slowest
    ]
    report.clashes = [
        clash._replace(
            camps=[list(map(member, camp)) for camp in clash.camps],
            loners=[(member(loner), failure) for loner, failure in clash.loners],
        )
        for clash in report.clashes
    ]
    return report
