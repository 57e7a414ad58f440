"""The pass over the data: handing batches to workers, and replacing those that are lost."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trainvet.core.tree import Path
from trainvet.loaders.opening import Feed, is_map
from trainvet.loaders.sample_pass import collation
from trainvet.loaders.sample_pass.index_readers import (
    Batch,
    IndexReader,
    PortraitReader,
    Task,
    plain_index,
)
from trainvet.loaders.sample_pass.readers import Source, source_of
from trainvet.loaders.sample_pass.recorder import Report, Rules
from trainvet.loaders.sample_pass.source_files import listed_file
from trainvet.loaders.sample_pass.stream_readers import BatchReader, StreamReader
from trainvet.loaders.sample_pass.totals import Survey
from trainvet.loaders.sample_pass.workers import (
    STARTING,
    Child,
    Job,
    Lost,
    context_for,
    is_tied_here,
    next_answer,
)
from trainvet.parallel.executor import Progress

_MOST_CRASHES, _MOST_TIMEOUTS = 50, 10
_SAMPLES_PER_TASK = 128
_MOST_TAGS = 1000


@dataclass(frozen=True, slots=True)
class Surveyor:
    feed: Feed
    rules: Rules
    timeout: float
    may_add_workers: bool = False  # whether the user has left their number open

    @property
    def is_indexed(self) -> bool:
        return self.feed.loader is not None and is_map(self.feed.loader)

    @property
    def workers(self) -> int:
        return int(getattr(self.feed.loader, "num_workers", 0))

    @property
    def context(self) -> Any:
        """How its workers start; None to read in this process."""
        data = self.feed.batches if self.feed.loader is None else self.feed.dataset
        if not self.timeout or (not self.workers and is_tied_here(data)):
            return None
        return context_for(self.feed.loader)

    @property
    def processes(self) -> int:
        return max(self.workers, 1) if self.timeout else 1

    @property
    def supposes_workers(self) -> bool:
        """A bare dataset is also tried with workers, which it will probably be given."""
        return self.may_add_workers and self.feed.is_wrapped and self.context is not None

    def _child(self, stack: ExitStack, number: int, reader: Any = None) -> Child:
        loader = self.feed.loader
        job: Job
        if loader is None:
            job = partial(BatchReader, Source(self.feed.batches, self.rules), number)
        else:
            source = source_of(loader, self.rules, random.getrandbits(62))
            source = source if self.timeout else replace(source, workers=0)
            reader = reader or (IndexReader if self.is_indexed else StreamReader)
            job = partial(reader, source, number)
        return stack.enter_context(closing(Child(self.context, job, self.timeout)))

    def run(self, most: int | None, progress: Progress | None) -> Survey:
        survey = Survey()
        with ExitStack() as stack:
            steps = self._by_index if self.is_indexed else self._by_stream
            for _ in steps(stack, survey, most):
                if progress:
                    progress(
                        survey.checked, min(filter(None, (most, survey.population)), default=0)
                    )
        survey.settle_clashes()
        return survey

    def portraits(self, indices: list[Any]) -> list[dict[Path, Any]]:
        with ExitStack() as stack:
            child = self._child(stack, 0, PortraitReader)
            child.ask(indices)
            answer = next_answer([child])[1]
        return [] if isinstance(answer, Lost) else list(answer)

    def _by_index(self, stack: ExitStack, survey: Survey, most: int | None) -> Iterator[None]:
        from trainvet.loaders.sample_pass.sampling import choose

        batches, survey.population, survey.is_drawn, most = choose(self.feed.loader, most)
        survey.how = (
            "the first that the sampler draws" if survey.is_drawn else "spread over the dataset"
        )
        processes = self.processes
        due = min(filter(None, (most, survey.population)), default=1 << 30)
        tasks = _tasks(batches, max(1, min(_SAMPLES_PER_TASK, due // (8 * processes))))
        busy: dict[Child, tuple[int, Task]] = {}
        for number, task in zip(range(processes), tasks, strict=False):
            busy[child := self._child(stack, number)] = number, task
            child.ask(task)
        losses = {"worker-crash": _MOST_CRASHES, "timeout": _MOST_TIMEOUTS}
        while busy:
            child, answer = next_answer(list(busy))
            number, task = busy.pop(child)
            if isinstance(answer, Lost):
                self._blame(survey, answer, task)
                losses[answer.code] -= 1
                if answer.place == STARTING or not losses[answer.code]:
                    survey.cut_short = "workers kept crashing or hanging"
                    return
                following = task._replace(left_out={*task.left_out, (answer.batch, answer.place)})
                child = self._child(stack, number)
            else:
                following = next(tasks, Task([]))
            if following.batches:
                busy[child] = number, following
                child.ask(following)
            if not isinstance(answer, Lost):
                survey.take(answer)
            yield
        if most is None or survey.checked < most or survey.checked == survey.population:
            survey.is_complete, survey.population = True, survey.checked

    def _blame(self, survey: Survey, lost: Lost, task: Task) -> None:
        indices = [] if lost.place == STARTING else task.batches[lost.batch].indices
        indices = [indices[lost.place]] if lost.place >= 0 else indices
        samples = tuple(map(plain_index, indices))
        survey.lose(
            lost, samples, listed_file(self.feed.dataset, samples[0]) if lost.place >= 0 else None
        )

    def _by_stream(self, stack: ExitStack, survey: Survey, most: int | None) -> Iterator[None]:
        """Workers take turns, as a DataLoader's do, so that a position means the same."""
        survey.population = self.feed.dataset_len
        turns = {number: self._child(stack, number) for number in range(self.processes)}
        for child in turns.values():
            child.ask(True)
        batcher = getattr(self.feed.loader, "batch_sampler", None)
        while turns:
            for number, child in list(turns.items()):
                answer, start = next_answer([child])[1], survey.checked
                if isinstance(answer, Lost):
                    survey.lose(answer, (start + answer.place,) if answer.place >= 0 else (), None)
                    survey.cut_short = "a stream cannot go on after a crash or a hang"
                    del turns[number]
                    continue
                if answer.has_ended:
                    del turns[number]
                    survey.dropped += len(answer.samples) * getattr(batcher, "drop_last", False)
                    if answer.tried - 1 not in answer.samples and answer.tried:
                        survey.cut_short = "an exception ended the stream"
                else:
                    child.ask(True)
                survey.take(_moved(answer, start))
                survey.readers.extend([number] * len(answer.samples))
                tags = survey.tags.setdefault(number, [])
                tags += answer.tags[: _MOST_TAGS - len(tags)]
                yield
            if turns and most is not None and survey.checked >= most:
                return
        if not survey.cut_short:
            survey.is_complete, survey.population = True, survey.checked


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

    report.samples = [start + place for place in report.samples]
    report.faults = [f._replace(samples=tuple(start + s for s in f.samples)) for f in report.faults]
    report.slowest = [
        (seconds, n, start + place, file) for seconds, n, place, file in report.slowest
    ]
    report.clashes = [
        clash._replace(
            camps=[list(map(member, camp)) for camp in clash.camps],
            loners=[(member(loner), failure) for loner, failure in clash.loners],
        )
        for clash in report.clashes
    ]
    return report
