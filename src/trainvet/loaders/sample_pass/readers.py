"""The readers, which start like DataLoader workers and load samples one by one."""

import math
import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from trainvet.core.dtypes import decode
from trainvet.loaders.leaves import Leaf, fingerprint
from trainvet.loaders.sample_pass.recorder import Recorder
from trainvet.loaders.sample_pass.sample import SampleOptions
from trainvet.loaders.sample_pass.source_files import watch_opened_files
from trainvet.loaders.sample_pass.totals import PartialTotals, PassSettings
from trainvet.loaders.sample_pass.workers import COLLATING, STARTING, WorkerStatus
from trainvet.loaders.splits import is_array
from trainvet.user_code.random_state import seed_cpu_generators
from trainvet.user_code.tracebacks import user_errors

END = object()
_RANDOMNESS_RELOADS = 12
_MAX_ARRAY_BYTES = 1 << 25
_TORCH_DATASETS = "torch.utils.data.dataset"  # whose __getitem__ only raises or delegates
_MAX_ERRORS_IN_A_ROW = 100


@dataclass(frozen=True, slots=True)
class LoaderParts:
    """The parts of a loader that its workers get."""

    data: Any  # a dataset, or an iterable of batches
    options: SampleOptions
    collate: Callable[[Any], Any] | None = None
    has_custom_collate: bool = False
    is_batched: bool = False  # whether `collate` takes a list of samples
    batch_size: int | None = None
    drop_last: bool = False
    workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    seed: int = 0

    @classmethod
    def of(cls, settings: PassSettings) -> Self:
        source, loader = settings.source, settings.source.loader
        if loader is None:
            return cls(source.batches, settings.options)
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
        )

    def collate_list(self, items: list[Any]) -> Any:
        return self.collate and self.collate(items if self.is_batched else items[0])


class Reader:
    _is_first_sample = False

    def __init__(self, parts: LoaderParts, number: int, status: WorkerStatus) -> None:
        self._parts, self._status = parts, status
        self._opened: list[str] = []
        status.begin(1, STARTING)
        if parts.workers:
            self._init_worker(number)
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
        if parts.worker_init_fn:
            with user_errors("worker_init_fn"):
                parts.worker_init_fn(number)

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
        seconds, opened = time.perf_counter() - start, self._opened.copy()
        if self._is_first_sample:  # the first sample also pays for imports and for opening things
            self._is_first_sample, start = False, time.perf_counter()
            self._status.since = time.monotonic()
            with suppress(Exception):
                get()
                seconds = min(seconds, time.perf_counter() - start)
        return recorder.add(sample, item, seconds, opened)


class Batch(NamedTuple):
    indices: list[Any]
    counted: int  # how many are checked; the rest only fill the batch


class ReaderTask(NamedTuple):
    batches: list[Batch]
    left_out: Collection[tuple[int, int]] = ()  # the batch and position of each crash or hang
    tests_randomness: bool = False


class IndexReader(Reader):
    _is_first_sample = True

    def __call__(self, task: ReaderTask) -> PartialTotals:
        parts = self._parts
        recorder = Recorder(parts.options, parts.data)
        report, reloads = recorder.report, _RANDOMNESS_RELOADS if task.tests_randomness else 0
        for number, (indices, counted) in enumerate(task.batches):
            for position, index in enumerate(indices):
                if (number, position) in task.left_out:
                    continue
                self._status.begin(number, position)
                if position >= counted:
                    recorder.add_filler(plain_index(index), partial(self._get, index))
                    continue
                found = self._load(recorder, plain_index(index), partial(self._get, index))
                if found and not number and position < reloads:
                    # In a small batch, each sample is reloaded more often.
                    for _ in range(math.ceil(reloads / len(indices))):
                        self._status.begin(number, position)
                        report.is_random = report.is_random or self._differs(index, found)
            self._status.begin(number, COLLATING)
            is_dropped = parts.drop_last and len(indices) < (parts.batch_size or 0)
            skips = is_dropped or (number, COLLATING) in task.left_out
            collate = None if skips else partial(self._collate, indices)
            is_valid = recorder.end_batch(collate, is_custom=parts.has_custom_collate)
            if is_valid and collate and all(batch != number for batch, _ in task.left_out):
                report.valid_batch = report.valid_batch or indices
        return recorder.finish()

    def _get(self, index: Any) -> Any:
        dataset = self._parts.data
        module = getattr(getattr(type(dataset), "__getitem__", None), "__module__", _TORCH_DATASETS)
        if module != _TORCH_DATASETS or not hasattr(dataset, "__getitems__"):
            return dataset[index]
        batch = dataset.__getitems__([index])
        return batch[0] if isinstance(batch, list) and len(batch) == 1 else samples_in(batch)[0]

    def _collate(self, indices: list[Any], items: list[Any]) -> Any:
        parts = self._parts
        try:
            return parts.collate_list(items)
        except Exception:
            # __getitems__ may give the collate function something other than a list of samples.
            has_all = parts.is_batched and len(items) == len(indices)
            if has_all and hasattr(parts.data, "__getitems__"):
                return parts.collate_list(parts.data.__getitems__(indices))
            raise

    def _leaves(self, index: Any) -> list[Leaf]:
        try:
            return self._parts.options.leaves(self._get(index))[0]
        except Exception:
            return []

    def _differs(self, index: Any, before: int) -> bool:
        return fingerprint([x for x in self._leaves(index) if x.role == "input"]) != before


class ArrayReader(IndexReader):
    """Returns each sample's arrays of two or more axes, for pictures."""

    def __call__(self, indices: Any) -> Any:
        return [self._arrays(index) for index in indices]

    def _arrays(self, index: Any) -> dict[Any, Any]:
        self._status.begin(0, 0)
        return {
            leaf.path: decode(leaf.element, leaf.values)
            for leaf in self._leaves(index)
            if leaf.values is not None
            and leaf.values.ndim > 1
            and leaf.values.nbytes < _MAX_ARRAY_BYTES
        }


class StreamReader(Reader):
    """Reads one batch for each task. Samples are numbered within the batch."""

    _stream: Iterator[Any] | None = None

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
        start = time.perf_counter()
        try:
            batch = self._next()
        except (Exception, SystemExit) as error:
            recorder.add_error(0, error, self._opened, is_batch=True)
            batch = END
        recorder.report.has_ended = batch is END
        if batch is not END:
            seconds, items = time.perf_counter() - start, samples_in(batch)
            for position, item in enumerate(items):
                recorder.add(position, item, seconds / len(items), ())
            recorder.report.slowest.clear()
        return recorder.finish()


def samples_in(batch: Any) -> list[Any]:
    """Split a batch into samples, or return it as one if its fields differ in length."""

    def lengths(value: Any, is_top: bool) -> set[int]:
        if isinstance(value, Mapping) or (is_top and isinstance(value, tuple | list)):
            parts = value.values() if isinstance(value, Mapping) else value
            return set().union(*(lengths(part, False) for part in parts))
        is_sized = (is_array(value) and value.ndim) or isinstance(value, tuple | list)
        return {len(value) if is_sized else 0}

    def part(value: Any, position: int, is_top: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: part(item, position, False) for key, item in value.items()}
        if is_top and isinstance(value, tuple | list):
            return tuple(part(item, position, False) for item in value)
        return value[position]

    found = lengths(batch, True)
    size = found.pop() if len(found) == 1 else 0
    return [part(batch, position, True) for position in range(size)] or [batch]


def plain_index(index: Any) -> Any:
    """Convert an index to a number, a string or a tuple of them, for the report."""
    if type(index) is int or isinstance(index, str):
        return index
    if hasattr(index, "tolist"):
        index = index.tolist()
    if isinstance(index, list | tuple):
        return tuple(map(plain_index, index))
    return index if isinstance(index, int) else repr(index)
