"""Two short epochs of the real loader, with its real workers: its randomness and its start."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from trainvet.core.tree import Path
from trainvet.loaders.leaves import fingerprint
from trainvet.loaders.loader_copies import plain_loader
from trainvet.loaders.sample_pass.driver import Surveyor
from trainvet.loaders.sample_pass.recorder import SampleOptions
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.sample_pass.workers import (
    Worker,
    WorkerFailure,
    WorkerStatus,
    context_for,
    next_answer,
)
from trainvet.user_code.tracebacks import Failure

Draw = dict[Path, int]  # the fingerprint of each field of a batch
_MOST_DRAWS, _LEAST_DRAWS = 24, 8
_SECONDS_PER_EPOCH = 1.0
_PROBE_SAMPLES = 2
_STREAM_BATCHES = 4
# Fewer draws that stand out, as with a rare augmentation, could agree between workers by chance.
_LEAST_SURPRISES = 3


@dataclass(slots=True)
class Trial:
    workers: int
    first_batch_seconds: list[float] = field(default_factory=list)  # of each epoch
    epochs: list[list[Draw]] = field(default_factory=list)
    failure: Failure | None = None
    code: str = "sample-error"  # of the failure

    def _runs(self, epoch: int, path: Path) -> list[list[int | None]]:
        """What each worker made of the same samples, time after time."""
        step = max(self.workers, 1)
        return [[draw.get(path) for draw in self.epochs[epoch][w::step]] for w in range(step)]

    @property
    def random_fields(self) -> list[Path]:
        return [path for path in self.epochs[0][0] if _is_random(self._runs(0, path)[0])]

    def shared_by_workers(self) -> list[Path]:
        runs = {path: self._runs(0, path) for path in self.random_fields}
        return [path for path, found in runs.items() if found[0] in found[1:]]

    def repeated_by_epochs(self) -> list[Path]:
        return [p for p in self.random_fields if self._runs(0, p)[0] == self._runs(1, p)[0]]


def _is_random(run: list[int | None]) -> bool:
    return len(run) - max(Counter(run).values()) >= _LEAST_SURPRISES


def trial(surveyor: Surveyor, sample_pass: SamplePass, loader: Any) -> Trial:
    batch, shares = sample_pass.valid_batch, max(loader.num_workers, 1)
    if batch is None:  # a stream
        copy = plain_loader(loader, batch_size=getattr(loader.batch_sampler, "batch_size", None))
        return _run(surveyor, copy, 0, _STREAM_BATCHES * shares, copy.batch_size or 1)
    # A few samples are quicker, but a collate function may need the whole batch.
    for size in sorted({min(_PROBE_SAMPLES, len(batch)), len(batch)}):
        affordable = int(_SECONDS_PER_EPOCH / (size * sample_pass.seconds_per_sample + 1e-9))
        draws = shares * max(_LEAST_DRAWS, min(_MOST_DRAWS, affordable))
        # Batches go to the workers in turn: first a whole one each, which is timed.
        plan = [batch] * shares + [batch[:size]] * draws
        if loader.batch_sampler is None:
            copy = plain_loader(loader, batch_size=None, sampler=[indices[0] for indices in plan])
        else:
            copy = plain_loader(loader, batch_sampler=plan)
        found = _run(surveyor, copy, shares, draws, len(batch))
        if not (found.failure and found.first_batch_seconds):
            break
    return found


def _run(surveyor: Surveyor, loader: Any, lead: int, draws: int, size: int) -> Trial:
    job = partial(_Runner, loader, surveyor.rules, lead, draws, size)
    # The runner only starts workers, in the loader's own way, so it is forked where it can be.
    context = surveyor.context and (context_for(None) or context_for(loader))
    with closing(Worker(context, job, surveyor.timeout)) as worker:
        worker.ask(True)
        answer: Trial | WorkerFailure = next_answer([worker])[1]
    if isinstance(answer, WorkerFailure):
        return Trial(loader.num_workers, failure=answer.failure, code=answer.code)
    return answer


@dataclass(slots=True)
class _Runner:
    loader: Any
    rules: SampleOptions
    lead: int
    draws: int
    batch_size: int
    status: WorkerStatus

    def __call__(self, task: object) -> Trial:
        found = Trial(self.loader.num_workers)
        try:
            for _ in range(2):
                found.epochs.append(list(self._epoch(found.first_batch_seconds.append)))
        except Exception as error:
            found.failure = Failure.of(error)
        return found

    def _epoch(self, started: Callable[[float], None]) -> Iterator[Draw]:
        self.status.begin(1, 0, timeouts=self.batch_size, is_start=True)
        start = time.perf_counter()
        for number, batch in enumerate(islice(self.loader, self.lead + self.draws)):
            if not number:
                started(time.perf_counter() - start)
            self.status.begin(1, 0, timeouts=self.batch_size)
            if number >= self.lead:
                yield {leaf.path: fingerprint([leaf]) for leaf in self.rules.leaves(batch)[0]}
