"""The readers, which start like DataLoader workers and load samples one by one."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from trainvet.loaders.sample_pass.forking import reopen_files
from trainvet.loaders.sample_pass.recorder import Recorder
from trainvet.loaders.sample_pass.totals import PartialTotals, PassSettings
from trainvet.loaders.sample_pass.workers import (
    COLLATING,
    STARTING,
    Worker,
    WorkerFailure,
    WorkerStatus,
)
from trainvet.loaders.samplers import indexes_by_batch
from trainvet.loaders.samples.leaves import fingerprint, leaves_of
from trainvet.loaders.samples.sample import SampleOptions
from trainvet.loaders.samples.source_files import watch_opened_files
from trainvet.loaders.samples.unbatching import samples_in
from trainvet.user_code.dataset_wrappers import has_own_getitems, is_datapipe
from trainvet.user_code.random_state import seed_cpu_generators
from trainvet.user_code.tracebacks import user_errors

END = object()
_MAX_ERRORS_IN_A_ROW = 100
_MAX_FILES_AHEAD = 2  # such as an index and a config, which only the first sample opens


@dataclass(frozen=True, slots=True)
class LoaderParts:
    """The parts of a loader that its workers get."""

    data: Any  # a dataset, or an iterable of batches
    options: SampleOptions
    collate: Any = None
    has_custom_collate: bool = False
    is_batched: bool = False  # whether `collate` takes a list of samples
    batch_size: int | None = None
    drop_last: bool = False
    workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    seed: int = 0  # of the first worker. Datasets rely on the others following it.
    indexes_by_batch: bool = False
    is_shared_out: bool = False  # among several readers, although the loader has no workers
    max_seconds: float = math.inf  # of the reader's CPU time
    deadline: float = math.inf  # by time.monotonic, which all processes share

    @classmethod
    def of(cls, settings: PassSettings) -> Self:
        source, loader = settings.source, settings.source.loader
        if loader is None:
            return cls(source.batches, settings.options, seed=random.getrandbits(62))
        return cls(
            loader.dataset,
            settings.options,
            loader.collate_fn,
            source.has_custom_collate,
            loader.batch_sampler is not None,
            source.batch_size,
            source.drops_last,
            source.workers if settings.timeout else 0,
            loader.worker_init_fn,
            random.getrandbits(62),
            indexes_by_batch(loader),
        )

    @property
    def fetches_batches(self) -> bool:
        return self.indexes_by_batch or (self.is_batched and has_own_getitems(self.data))

    def collate_list(self, items: list[Any]) -> Any:
        return self.collate and self.collate(items if self.is_batched else items[0])


class Reader:
    _is_first_sample = False

    def __init__(self, parts: LoaderParts, number: int, status: WorkerStatus) -> None:
        self._parts, self._status = parts, status
        self._opened: list[str] = []
        self._started = time.thread_time()
        status.begin(1, STARTING)
        if parts.workers:
            self._init_worker(number)
        elif status.is_shared:
            # Each fork starts from the same state, so two random splits would have equal samples.
            seed_cpu_generators(parts.seed)
            reopen_files()
        if status.is_shared:
            watch_opened_files(self._opened, status.set_file)

    def _init_worker(self, number: int) -> None:
        from torch.utils.data._utils import worker

        parts = self._parts
        seed_cpu_generators(parts.seed + number)
        # get_worker_info() reads this, and torch has no public way to set it.
        worker._worker_info = worker.WorkerInfo(
            id=number, num_workers=parts.workers, seed=parts.seed + number, dataset=parts.data
        )
        if is_datapipe(parts.data):
            with user_errors("sharding the DataPipe"):
                self._shard_datapipe(number)
        if parts.worker_init_fn:
            with user_errors("worker_init_fn"):
                parts.worker_init_fn(number)

    def _shard_datapipe(self, number: int) -> None:
        """Seed all workers alike and give this one its shard, as a DataLoader does."""
        import torch
        from torch.utils.data import graph_settings

        parts = self._parts
        graph_settings.apply_random_seed(parts.data, torch.Generator().manual_seed(parts.seed))
        graph_settings.apply_sharding(parts.data, parts.workers, number)

    def _load(self, recorder: Recorder, sample: Any, get: Callable[[], Any]) -> Any:
        """Load and record a sample. Return its fingerprint, None if it raised, or END."""
        self._opened.clear()
        start = time.perf_counter()
        try:
            item = get()
        except (Exception, SystemExit) as error:
            recorder.add_error(sample, error, self._opened)
            return None
        if item is END:
            return END
        self._status.has_loaded = True
        seconds, opened = time.perf_counter() - start, self._opened.copy()
        if self._is_first_sample:  # the first sample also pays for imports and for opening things
            self._is_first_sample, start = False, time.perf_counter()
            self._status.since = time.monotonic()
            with suppress(Exception):
                get()
                seconds = min(seconds, time.perf_counter() - start)
            self._opened[:] = opened
        return recorder.add(sample, item, seconds, self._own_files(sample, opened))

    def _own_files(self, sample: Any, opened: list[str]) -> list[str]:
        """Return those of the files just opened that belong to the sample just loaded."""
        return opened


class StreamReader(Reader):
    """Reads one batch for each task. Samples are numbered within the batch."""

    _stream: Iterator[Any] | None = None
    _first_files: int | None = None  # how many the first sample opened

    def _own_files(self, sample: Any, opened: list[str]) -> list[str]:
        """Return no files if the stream reads ahead, which shows in how many it opened first."""
        if self._first_files is None:
            self._first_files = len(opened)
        return [] if self._first_files > len(opened) + _MAX_FILES_AHEAD else opened

    def _next(self) -> Any:
        if self._stream is None:
            self._stream = iter(())  # so that it has ended if __iter__ raises
            self._stream = iter(self._parts.data)
        return next(self._stream, END)

    def __call__(self, task: None) -> PartialTotals:
        parts = self._parts
        recorder = Recorder(parts.options)
        report, size = recorder.report, parts.batch_size or 1
        while len(report.samples) < size and not report.has_ended:
            self._status.begin(1, report.checked)
            is_over = self._load(recorder, report.checked, self._next) is END
            errors = report.checked - len(report.samples)
            report.has_ended = is_over or errors >= _MAX_ERRORS_IN_A_ROW
        self._status.begin(1, COLLATING)
        is_dropped = parts.drop_last and len(report.samples) < size
        collate = None if is_dropped else parts.collate_list
        recorder.end_batch(collate, is_custom=parts.has_custom_collate)
        return recorder.finish()


class BatchReader(StreamReader):
    """Reads an iterable of batches, and splits each into samples."""

    def __call__(self, task: None) -> PartialTotals:
        recorder = Recorder(self._parts.options)
        self._status.begin(1, 0)
        self._opened.clear()
        start = time.perf_counter()
        try:
            batch = self._next()
        except (Exception, SystemExit) as error:
            recorder.add_error(0, error, self._opened, is_batch=True)
            batch = END
        recorder.report.has_ended = batch is END
        if batch is not END:
            self._status.has_loaded = True
            seconds, items = time.perf_counter() - start, samples_in(batch)
            if items is None:
                items, recorder.report.has_unsplit_batches = [batch], True
            for position, item in enumerate(items):
                recorder.add(position, item, seconds / len(items), ())
            recorder.report.slowest.clear()
        return recorder.finish()


def start_reader(
    settings: PassSettings, parts: LoaderParts, reader: type[Reader], number: int, stack: ExitStack
) -> Worker:
    fingerprint(leaves_of(0)[0])  # It imports what each fork would otherwise import anew.
    job: Any = partial(reader, parts, number)
    return stack.enter_context(closing(Worker(settings.context, job, settings.timeout)))


def ask(settings: PassSettings, reader: type[Reader], task: Any) -> Any:
    """Return a new reader's answer to one task, or None if it crashed or hung."""
    with ExitStack() as stack:
        worker = start_reader(settings, LoaderParts.of(settings), reader, 0, stack)
        worker.send(task)
        answer = worker.receive()
    return None if isinstance(answer, WorkerFailure) else answer
