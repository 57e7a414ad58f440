"""Running a pass: handing batches to workers, and replacing workers that crash or hang."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from trainvet.conventions.frameworks import FRAMEWORKS
from trainvet.loaders.sample_pass import fork_trials
from trainvet.loaders.sample_pass.index_reader import Batch, IndexReader, ReaderTask, plain_index
from trainvet.loaders.sample_pass.observations import LoadFailure, Observation
from trainvet.loaders.sample_pass.readers import (
    BatchReader,
    LoaderParts,
    StreamReader,
    start_reader,
)
from trainvet.loaders.sample_pass.totals import PassSettings, SamplePass
from trainvet.loaders.sample_pass.workers import (
    COLLATING,
    FETCHING,
    STARTING,
    Worker,
    WorkerFailure,
    next_answer,
)
from trainvet.loaders.samplers import samplers_restored
from trainvet.loaders.samples.source_files import listed_file
from trainvet.parallel.tasks import Progress, thread_count

_MAX_CRASHES, _MAX_TIMEOUTS = 50, 10
_SAMPLES_PER_TASK = 128
_MAX_READERS = 4
_MIN_SHARED_SAMPLES = 8 * _MAX_READERS * _SAMPLES_PER_TASK  # Then tasks do not depend on the cores.
_MAX_TAGS = 1000
_MAX_WAIT_FACTOR = 4  # times `max_seconds`


class _HangsInForkError(Exception):
    """Ends a pass, since the samples hang only in a forked process."""


def run_pass(
    settings: PassSettings, max_samples: int | None, progress: Progress | None = None
) -> SamplePass:
    """Read the samples. Those of a loader without workers are read here if a fork breaks them."""
    read_here = partial(_read, replace(settings, fails_in_fork=True), max_samples, progress)
    try:
        result = _read(settings, max_samples, progress)
    except _HangsInForkError:
        return read_here()
    if not settings.adds_fork or result.has_crashed:
        return result
    if settings.source.is_indexed:
        return read_here() if fork_trials.fails_only_in_fork(result) else result
    # One sample of a stream cannot be tried alone.
    if _may_be_the_fork(result) and not _may_be_the_fork(second := read_here()):
        return second
    return result


def _may_be_the_fork(stream: SamplePass) -> bool:
    failures = fork_trials.harmless_failures(stream)
    return any(0 in group.samples or fork_trials.mentions_fork(group) for group in failures)


def _read(settings: PassSettings, max_samples: int | None, progress: Progress | None) -> SamplePass:
    deadline = time.monotonic() + _MAX_WAIT_FACTOR * settings.max_seconds
    result = SamplePass(settings=settings, deadline=deadline)
    read = _read_by_index if settings.source.is_indexed else _read_stream
    with samplers_restored(settings.source.loader), ExitStack() as stack:
        for _ in read(result, max_samples, stack):
            if progress:
                progress(result.checked, min(filter(None, (max_samples, result.total)), default=0))
    result.explain_failed_batches()
    return result


def _may_be_shared_out(settings: PassSettings, samples: int) -> bool:
    """Whether a long pass over a loader without workers would be the same in several processes."""
    is_long = samples >= _MIN_SHARED_SAMPLES and settings.max_seconds == math.inf
    if not (is_long and settings.adds_fork and settings.may_add_workers):
        return False
    dataset = settings.source.loader.dataset
    return any(each.is_read_only and each.is_read_only(dataset) for each in FRAMEWORKS)


def _read_by_index(result: SamplePass, max_samples: int | None, stack: ExitStack) -> Iterator[None]:
    from trainvet.loaders.sample_pass.sampling import select

    batches, result.total, result.follows_sampler, limit = select(result.source, max_samples)
    settings, processes = result.settings, result.settings.processes
    parts = replace(
        LoaderParts.of(settings), max_seconds=settings.max_seconds, deadline=result.deadline
    )
    batches = chain((Batch([index], 1) for index in settings.suspects), batches)
    expected = min(filter(None, (limit, result.total)), default=1 << 30)
    if _may_be_shared_out(settings, expected):
        parts, processes = replace(parts, is_shared_out=True), min(thread_count(), _MAX_READERS)
    start_worker = partial(start_reader, settings, parts, IndexReader, stack=stack)
    tasks = _tasks(batches, max(1, min(_SAMPLES_PER_TASK, expected // (8 * processes))))
    busy: dict[Worker, tuple[int, ReaderTask]] = {}
    for number, task in zip(range(processes), tasks, strict=False):
        busy[worker := start_worker(number)] = number, task
        worker.send(task)
    restarts_left = {"crash": _MAX_CRASHES, "timeout": _MAX_TIMEOUTS}
    first_hangs, is_cut_short = 0, False
    while busy:
        worker, answer = next_answer(list(busy))
        number, task = busy.pop(worker)
        if isinstance(answer, WorkerFailure):
            indices = [] if answer.position == STARTING else task.batches[answer.batch].indices
            indices = [indices[answer.position]] if answer.position >= 0 else indices
            if _hung_at_once(result, answer) and answer.position >= 0:
                first_hangs += 1  # one alone may be a bad sample
                trial = ReaderTask([Batch(indices, 1)], number=1)
                if first_hangs == 2 and fork_trials.finishes_here(settings, IndexReader, trial):
                    raise _HangsInForkError
            restarts_left[answer.cause] -= 1
            gives_up = answer.position == STARTING or not restarts_left[answer.cause]
            fact = LoadFailure(answer.cause, answer.failure, "fetch")
            if gives_up or answer.position != FETCHING:  # or else the reader finds the sample
                _record_failure(result, answer, tuple(map(plain_index, indices)))
            if gives_up:
                result.stop_reason = "workers kept crashing or hanging"
                return
            task = task._replace(left_out={**task.left_out, (answer.batch, answer.position): fact})
            worker = start_worker(number)
        else:
            is_cut_short |= answer.is_cut_short
            task = ReaderTask([]) if is_cut_short else next(tasks, ReaderTask([]))
        if task.batches:
            busy[worker] = number, task
            worker.send(task)
        if not isinstance(answer, WorkerFailure):
            result.add(answer)
        yield
    is_all = limit is None or result.checked < limit or result.checked == result.total
    if is_all and not is_cut_short:
        result.is_complete, result.total = True, result.checked


def _read_stream(result: SamplePass, max_samples: int | None, stack: ExitStack) -> Iterator[None]:
    """Read batches from each worker in turn, so that positions match the DataLoader's."""
    settings, source = result.settings, result.source
    result.total = source.dataset_len
    reader = StreamReader if source.is_stream and not source.batches_itself else BatchReader
    start_worker = partial(start_reader, settings, LoaderParts.of(settings), reader, stack=stack)
    workers = {number: start_worker(number) for number in range(settings.processes)}
    for worker in workers.values():
        worker.send(None)
    while workers:
        for number, worker in list(workers.items()):
            answer, start = worker.receive(), result.checked
            if isinstance(answer, WorkerFailure):
                # A trial would use up the start of an iterator.
                may_try = _hung_at_once(result, answer) and not hasattr(source.batches, "__next__")
                if may_try and fork_trials.finishes_here(settings, reader, None):
                    raise _HangsInForkError
                samples = (start + answer.position,) if answer.position >= 0 else ()
                _record_failure(result, answer, samples)
                result.stop_reason = "a stream cannot continue after a crash or a hang"
                del workers[number]
                continue
            if answer.has_ended:
                del workers[number]
                result.dropped += len(answer.samples) if source.drops_last else 0
                if answer.checked and answer.checked - 1 not in answer.samples:
                    result.stop_reason = "an exception ended the stream"
            else:
                worker.send(None)
            answer.shift(start)
            result.add(answer)
            result.worker_ids.extend([number] * len(answer.samples))
            tags = result.tags.setdefault(number, [])
            tags += answer.tags[: _MAX_TAGS - len(tags)]
            yield
        has_enough = max_samples is not None and result.checked >= max_samples
        is_late = result.seconds > settings.max_seconds or time.monotonic() > result.deadline
        if workers and (has_enough or is_late):
            return
    if not result.stop_reason:
        result.is_complete, result.total = True, result.checked


def _hung_at_once(result: SamplePass, failed: WorkerFailure) -> bool:
    """Whether a process that only trainvet forks hung before any sample had loaded."""
    has_loaded = failed.has_loaded or bool(result.inputs)
    return failed.cause == "timeout" and not has_loaded and result.settings.adds_fork


def _record_failure(result: SamplePass, failed: WorkerFailure, samples: tuple[Any, ...]) -> None:
    fact, file = LoadFailure(failed.cause, failed.failure), failed.file
    if failed.position == STARTING:
        fact = fact._replace(stage="start")
    elif failed.position == FETCHING:
        fact = fact._replace(stage="fetch")
    elif failed.position == COLLATING:
        fact = fact._replace(stage="collate" if samples else "collate a stream")
    else:
        result.checked += 1
        if not file and result.source.is_indexed:
            file = listed_file(result.source.dataset, samples[0])
    result.observe(Observation(fact, samples, file, variant=failed.cause))


def _tasks(batches: Iterator[Batch], size: int) -> Iterator[ReaderTask]:
    """Group batches into tasks of at least `size` samples."""
    task, samples = ReaderTask([]), 0
    for batch in batches:
        task.batches.append(batch)
        samples += batch.counted
        if samples >= size:
            yield task
            task, samples = ReaderTask([], task.number + 1), 0
    if task.batches:
        yield task
