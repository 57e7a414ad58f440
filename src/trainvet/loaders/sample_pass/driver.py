"""Running a pass: handing batches to workers, and replacing workers that crash or hang."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from trainvet.core.tree import Path
from trainvet.loaders.sample_pass import readers
from trainvet.loaders.sample_pass.observations import LoadFailure, Observation
from trainvet.loaders.sample_pass.readers import Batch, LoaderParts, Reader, ReaderTask, plain_index
from trainvet.loaders.sample_pass.source_files import listed_file
from trainvet.loaders.sample_pass.totals import PassSettings, SamplePass
from trainvet.loaders.sample_pass.workers import (
    COLLATING,
    STARTING,
    Worker,
    WorkerFailure,
    next_answer,
)
from trainvet.parallel.tasks import Progress

_MAX_CRASHES, _MAX_TIMEOUTS = 50, 10
_SAMPLES_PER_TASK = 128
_MAX_TAGS = 1000
Arrays = dict[Path, Any]


def run_pass(
    settings: PassSettings, max_samples: int | None, progress: Progress | None = None
) -> SamplePass:
    result = SamplePass(settings=settings)
    read = _read_by_index if settings.source.is_indexed else _read_stream
    with ExitStack() as stack:
        for _ in read(result, max_samples, stack):
            if progress:
                progress(result.checked, min(filter(None, (max_samples, result.total)), default=0))
    result.explain_failed_batches()
    return result


def load_arrays(settings: PassSettings, indices: list[Any]) -> dict[Any, Arrays]:
    """Load these samples again, and return the arrays of each that might be drawn."""
    with ExitStack() as stack:
        worker = _start_worker(settings, readers.ArrayReader, 0, stack)
        worker.send(indices)
        answer = worker.receive()
    return {} if isinstance(answer, WorkerFailure) else dict(zip(indices, answer, strict=True))


def _start_worker(
    settings: PassSettings, reader: type[Reader], number: int, stack: ExitStack
) -> Worker:
    job: Any = partial(reader, LoaderParts.of(settings), number)
    return stack.enter_context(closing(Worker(settings.context, job, settings.timeout)))


def _read_by_index(result: SamplePass, max_samples: int | None, stack: ExitStack) -> Iterator[None]:
    from trainvet.loaders.sample_pass.sampling import select

    batches, result.total, result.follows_sampler, limit = select(result.source, max_samples)
    start_worker = partial(_start_worker, result.settings, readers.IndexReader, stack=stack)
    processes = result.settings.processes
    expected = min(filter(None, (limit, result.total)), default=1 << 30)
    tasks = _tasks(batches, max(1, min(_SAMPLES_PER_TASK, expected // (8 * processes))))
    busy: dict[Worker, tuple[int, ReaderTask]] = {}
    for number, task in zip(range(processes), tasks, strict=False):
        busy[worker := start_worker(number)] = number, task
        worker.send(task)
    restarts_left = {"crash": _MAX_CRASHES, "timeout": _MAX_TIMEOUTS}
    while busy:
        worker, answer = next_answer(list(busy))
        number, task = busy.pop(worker)
        if isinstance(answer, WorkerFailure):
            indices = [] if answer.position == STARTING else task.batches[answer.batch].indices
            indices = [indices[answer.position]] if answer.position >= 0 else indices
            _record_failure(result, answer, tuple(map(plain_index, indices)))
            restarts_left[answer.cause] -= 1
            if answer.position == STARTING or not restarts_left[answer.cause]:
                result.stop_reason = "workers kept crashing or hanging"
                return
            task = task._replace(left_out={*task.left_out, (answer.batch, answer.position)})
            worker = start_worker(number)
        else:
            task = next(tasks, ReaderTask([]))
        if task.batches:
            busy[worker] = number, task
            worker.send(task)
        if not isinstance(answer, WorkerFailure):
            result.add(answer)
        yield
    if limit is None or result.checked < limit or result.checked == result.total:
        result.is_complete, result.total = True, result.checked


def _read_stream(result: SamplePass, max_samples: int | None, stack: ExitStack) -> Iterator[None]:
    """Workers take turns, as a DataLoader's do, so that positions match the loader's."""
    settings, source = result.settings, result.source
    result.total = source.dataset_len
    reader = readers.StreamReader if source.is_stream else readers.BatchReader
    workers = {n: _start_worker(settings, reader, n, stack) for n in range(settings.processes)}
    for worker in workers.values():
        worker.send(None)
    while workers:
        for number, worker in list(workers.items()):
            answer, start = worker.receive(), result.checked
            if isinstance(answer, WorkerFailure):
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
        if workers and max_samples is not None and result.checked >= max_samples:
            return
    if not result.stop_reason:
        result.is_complete, result.total = True, result.checked


def _record_failure(result: SamplePass, failed: WorkerFailure, samples: tuple[Any, ...]) -> None:
    fact, file = LoadFailure(failed.cause, failed.failure), failed.file
    if failed.position == STARTING:
        fact = fact._replace(stage="start")
    elif failed.position == COLLATING:
        fact = fact._replace(stage="collate" if samples else "collate a stream")
    else:
        result.checked += 1
        if not file and result.source.is_indexed:
            file = listed_file(result.source.dataset, samples[0])
    result.observe(Observation(fact, samples, file, variant=failed.cause))


def _tasks(batches: Iterator[Batch], size: int) -> Iterator[ReaderTask]:
    """Group batches into tasks of at least `size` samples."""
    task, samples = ReaderTask([], tests_randomness=True), 0
    for batch in batches:
        task.batches.append(batch)
        samples += batch.counted
        if samples >= size:
            yield task
            task, samples = ReaderTask([]), 0
    if task.batches:
        yield task
