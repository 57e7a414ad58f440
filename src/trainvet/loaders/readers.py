"""What a worker does with a dataset: as a DataLoader's would, but one sample at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from trainvet.core.dtypes import decode
from trainvet.loaders.examiner import Examiner, Report, Rules
from trainvet.loaders.leaves import Leaf, fingerprint
from trainvet.loaders.origins import Opened, listed_file
from trainvet.loaders.processes import COLLATING, STARTING, Pulse
from trainvet.loaders.splits import is_array
from trainvet.targets import their_code
from trainvet.targets.seeding import seed_all

_SAMPLES_DRAWN_AGAIN = 12
_MOST_ERRORS_IN_A_ROW = 100
_ABSTRACT = "torch.utils.data.dataset"  # where a __getitem__ only raises, or passes the call on
_END = object()


class Batch(NamedTuple):
    indices: list[Any]
    counted: int  # how many are examined; the rest are there to be collated with


class Task(NamedTuple):
    batches: list[Batch]
    left_out: Collection[tuple[int, int]] = ()  # batch and place of what killed a worker
    tests_randomness: bool = False


@dataclass(frozen=True, slots=True)
class Source:
    """The parts of a loader that its workers get."""

    data: Any  # a dataset, or an iterable of batches
    rules: Rules
    collate: Callable[[Any], Any] | None = None
    is_batched: bool = False  # whether `collate` takes a list of samples
    batch_size: int | None = None
    drop_last: bool = False
    workers: int = 0
    start_worker: Callable[[int], None] | None = None
    seed: int = 0

    @property
    def has_own_collate(self) -> bool:
        return not getattr(self.collate, "__module__", "").startswith("torch.utils.data")

    def collate_list(self, items: list[Any]) -> Any:
        return self.collate and self.collate(items if self.is_batched else items[0])


class _Reader:
    _is_cold = False

    def __init__(self, source: Source, number: int, pulse: Pulse) -> None:
        self._source, self._pulse, self._opened = source, pulse, Opened()
        pulse.begin(1, STARTING)
        if source.workers:
            self._become_worker(number)
        if pulse.is_shared:
            self._opened.watch(pulse.opened)

    def _become_worker(self, number: int) -> None:
        from torch.utils.data._utils import worker

        source = self._source
        seed_all(source.seed + number)
        # get_worker_info() reads this, and torch has no public way to set it.
        worker._worker_info = worker.WorkerInfo(
            id=number, num_workers=source.workers, seed=source.seed + number, dataset=source.data
        )
        if source.start_worker:
            with their_code("worker_init_fn"):
                source.start_worker(number)

    def _load(self, examiner: Examiner, sample: Any, get: Callable[[], Any]) -> Any:
        """The fingerprint of what it gave; None if it raised, and _END if a stream has ended."""
        opened: list[str] = []
        self._opened.files = opened
        start = time.perf_counter()
        try:
            item = get()
        except (Exception, SystemExit) as error:
            examiner.failed(sample, error, opened)
            return None
        if item is _END:
            return _END
        seconds, self._opened.files = time.perf_counter() - start, []
        if self._is_cold:  # the first sample also pays for imports and for opening things
            self._is_cold, start = False, time.perf_counter()
            self._pulse.again()
            with suppress(Exception):
                get()
                seconds = min(seconds, time.perf_counter() - start)
        return examiner.add(sample, item, seconds, opened)


class IndexReader(_Reader):
    _is_cold = True

    def __call__(self, task: Task) -> Report:
        source = self._source
        examiner = Examiner(source.rules, partial(listed_file, source.data))
        retries = _SAMPLES_DRAWN_AGAIN if task.tests_randomness else 0
        for number, (indices, counted) in enumerate(task.batches):
            for place, index in enumerate(indices):
                if (number, place) in task.left_out:
                    continue
                self._pulse.begin(number, place)
                if place >= counted:
                    examiner.accompany(plain_index(index), partial(self._get, index))
                    continue
                found = self._load(examiner, plain_index(index), partial(self._get, index))
                # A dataset of few samples draws each of them more often.
                for _ in range(-(-retries // len(indices)) if found and not number else 0):
                    if place < retries and not examiner.report.is_random:
                        self._pulse.begin(number, place)
                        examiner.report.is_random = self._differs(index, found)
            self._pulse.begin(number, COLLATING)
            is_dropped = source.drop_last and len(indices) < (source.batch_size or 0)
            skips = is_dropped or (number, COLLATING) in task.left_out
            collate = None if skips else partial(self._collate, indices)
            is_sound = examiner.end_batch(collate, is_custom=source.has_own_collate)
            if is_sound and collate and all(batch != number for batch, _ in task.left_out):
                examiner.report.sound_batch = examiner.report.sound_batch or indices
        return examiner.finish()

    def _get(self, index: Any) -> Any:
        dataset = self._source.data
        home = getattr(getattr(type(dataset), "__getitem__", None), "__module__", _ABSTRACT)
        if home != _ABSTRACT or not hasattr(dataset, "__getitems__"):
            return dataset[index]
        batch = dataset.__getitems__([index])
        return batch[0] if isinstance(batch, list) and len(batch) == 1 else _samples_in(batch)[0]

    def _collate(self, indices: list[Any], items: list[Any]) -> Any:
        source = self._source
        try:
            return source.collate_list(items)
        except Exception:
            # __getitems__ may give the collate function something other than a list of samples.
            if (
                source.is_batched
                and len(items) == len(indices)
                and hasattr(source.data, "__getitems__")
            ):
                return source.collate_list(source.data.__getitems__(indices))
            raise

    def _leaves(self, index: Any) -> list[Leaf] | None:
        try:
            return self._source.rules.leaves(self._get(index))[0]
        except Exception:
            return None

    def _differs(self, index: Any, before: int) -> bool:
        return fingerprint([x for x in self._leaves(index) or () if x.role == "input"]) != before


class PortraitReader(IndexReader):
    """Gives the arrays of a sample that might be drawn."""

    def __call__(self, indices: Any) -> Any:
        return [self._portrait(index) for index in indices]

    def _portrait(self, index: Any) -> dict[Any, Any]:
        self._pulse.begin(0, 0)
        return {
            leaf.path: decode(leaf.element, leaf.values)
            for leaf in self._leaves(index) or ()
            if leaf.values is not None and leaf.values.ndim > 1 and leaf.values.nbytes < 1 << 25
        }


class StreamReader(_Reader):
    """Gives a batch for each task. Samples are numbered within the batch."""

    _stream: Iterator[Any] | None = None

    def _next(self) -> Any:
        if self._stream is None:
            self._stream = iter(())
            self._stream = iter(self._source.data)
        return next(self._stream, _END)

    def __call__(self, task: object) -> Report:
        source = self._source
        examiner = Examiner(source.rules, None)
        report, size = examiner.report, source.batch_size or 1
        while len(report.samples) < size and not report.has_ended:
            self._pulse.begin(1, report.tried)
            is_over = self._load(examiner, report.tried, self._next) is _END
            report.has_ended = (
                is_over or report.tried - len(report.samples) >= _MOST_ERRORS_IN_A_ROW
            )
        self._pulse.begin(1, COLLATING)
        is_dropped = source.drop_last and len(report.samples) < size
        examiner.end_batch(
            None if is_dropped else source.collate_list, is_custom=source.has_own_collate
        )
        return examiner.finish()


class BatchReader(StreamReader):
    """For what yields whole batches. They are taken apart where their fields agree on a length."""

    def __call__(self, task: object) -> Report:
        examiner = Examiner(self._source.rules, None)
        self._pulse.begin(1, 0)
        start = time.perf_counter()
        try:
            batch = self._next()
        except (Exception, SystemExit) as error:
            examiner.failed(0, error, self._opened.files)
            (fault,) = examiner.report.faults
            examiner.report.faults = [fault._replace(text=f"begins a batch that {fault.text}")]
            batch = _END
        examiner.report.has_ended = batch is _END
        if batch is not _END:
            seconds, items = time.perf_counter() - start, _samples_in(batch)
            for place, item in enumerate(items):
                examiner.add(place, item, seconds / len(items), ())
            examiner.report.slowest.clear()
        return examiner.finish()


def _samples_in(batch: Any) -> list[Any]:
    def lengths(value: Any, is_top: bool) -> set[int]:
        if isinstance(value, Mapping) or (is_top and isinstance(value, tuple | list)):
            parts = value.values() if isinstance(value, Mapping) else value
            return set().union(*(lengths(part, False) for part in parts))
        is_sized = (is_array(value) and value.ndim) or isinstance(value, tuple | list)
        return {len(value) if is_sized else 0}

    def part(value: Any, place: int, is_top: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: part(item, place, False) for key, item in value.items()}
        is_record = is_top and isinstance(value, tuple | list)
        return tuple(part(item, place, False) for item in value) if is_record else value[place]

    found = lengths(batch, True)
    size = found.pop() if len(found) == 1 else 0
    return [part(batch, place, True) for place in range(size)] or [batch]


def plain_index(index: Any) -> Any:
    """An index as it is reported: a number, a string or a tuple of them."""
    if type(index) is int or isinstance(index, str):
        return index
    if hasattr(index, "tolist"):
        index = index.tolist()
    if isinstance(index, list | tuple):
        return tuple(map(plain_index, index))
    return index if isinstance(index, int) else repr(index)


def source_of(loader: Any, rules: Rules, seed: int) -> Source:
    batcher = loader.batch_sampler
    size = getattr(batcher, "batch_size", None)
    return Source(
        loader.dataset,
        rules,
        loader.collate_fn,
        batcher is not None,
        size if type(size) is int else None,
        bool(getattr(batcher, "drop_last", False)),
        loader.num_workers,
        loader.worker_init_fn,
        seed,
    )
