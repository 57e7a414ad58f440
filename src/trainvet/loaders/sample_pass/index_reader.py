"""The reader of map-style datasets.

Where torch would fetch a batch in one call, so does this. Samples are then fetched one at a time
only to find which of them fails, or which file each has.
"""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from trainvet.loaders.sample_pass.observations import LoadFailure
from trainvet.loaders.sample_pass.readers import Reader
from trainvet.loaders.sample_pass.recorder import Recorder
from trainvet.loaders.sample_pass.totals import PartialTotals
from trainvet.loaders.sample_pass.workers import COLLATING, FETCHING
from trainvet.loaders.samples.leaves import Leaf, fingerprint
from trainvet.loaders.samples.source_files import is_media, listed_file
from trainvet.loaders.samples.unbatching import is_list_of_samples, samples_fetched
from trainvet.user_code.random_state import seed_cpu_generators
from trainvet.user_code.tracebacks import Failure

_RANDOMNESS_RELOADS = 12
_MIN_SAMPLES = 4
_MAX_TIMEOUTS_PER_FETCH = 4


class Batch(NamedTuple):
    indices: list[Any]
    counted: int  # how many are checked; the rest only fill the batch


class ReaderTask(NamedTuple):
    batches: list[Batch]
    number: int = 0  # among the tasks of the pass
    left_out: Mapping[tuple[int, int], LoadFailure] = {}  # crashes and hangs, by batch and position


class IndexReader(Reader):
    _is_first_sample = True
    _opens_in_order = False  # a batch was seen to open its samples' files in their order
    _may_list_media = True

    def __call__(self, task: ReaderTask) -> PartialTotals:
        parts = self._parts
        if parts.workers or parts.is_shared_out:  # or values would depend on which reader is free
            seed_cpu_generators(parts.seed + parts.workers + task.number)
        self._recorder, self._task = Recorder(parts.options, parts.data), task
        for number, batch in enumerate(task.batches):
            if self._is_late():
                break
            read = self._read_together if parts.fetches_batches else self._read_one_by_one
            if read(number, batch) and all(other != number for other, _ in task.left_out):
                report = self._recorder.report
                report.valid_batch = report.valid_batch or batch.indices
        if parts.fetches_batches:
            self._recorder.report.slowest.clear()  # each has the average of its batch
        return self._recorder.finish()

    def _own_files(self, sample: Any, opened: list[str]) -> list[str]:
        """Without an opened file, return the one that the dataset lists: C decoders are unseen."""
        if opened or not self._may_list_media:
            return opened
        file = listed_file(self._parts.data, sample)
        self._may_list_media = bool(file and is_media(file))
        return [file] if file and self._may_list_media else []

    def _is_late(self) -> bool:
        """Whether the time is up. The first task reads a few samples in any case."""
        report = self._recorder.report
        parts = self._parts
        if parts.deadline < math.inf and (self._task.number or report.checked >= _MIN_SAMPLES):
            report.is_cut_short |= time.thread_time() - self._started > parts.max_seconds
            report.is_cut_short |= time.monotonic() > parts.deadline
        return report.is_cut_short

    def _is_collated(self, number: int, batch: Batch) -> bool:
        if self._recorder.report.is_cut_short:
            return False
        is_dropped = self._parts.drop_last and len(batch.indices) < (self._parts.batch_size or 0)
        return not is_dropped and (number, COLLATING) not in self._task.left_out

    def _read_one_by_one(self, number: int, batch: Batch) -> bool:
        """Return whether the batch loaded and collated."""
        self._load_each(number, batch)
        self._status.begin(number, COLLATING)
        collate = self._parts.collate_list if self._is_collated(number, batch) else None
        is_valid = self._recorder.end_batch(collate, is_custom=self._parts.has_custom_collate)
        return is_valid and collate is not None

    def _load_each(self, number: int, batch: Batch) -> None:
        recorder = self._recorder
        for position, index in enumerate(batch.indices):
            if (number, position) in self._task.left_out:
                continue
            if self._is_late():
                return
            self._status.begin(number, position)
            if position >= batch.counted:
                recorder.add_filler(plain_index(index), partial(self._get, index))
                continue
            found = self._load(recorder, plain_index(index), partial(self._get, index))
            if found and not (number or self._task.number) and position < _RANDOMNESS_RELOADS:
                self._reload(position, [index], [found], len(batch.indices))
            elif found and not (number or position):  # only a part of the dataset may be augmented
                self._reload(position, [index], [found], _RANDOMNESS_RELOADS)

    def _read_together(self, number: int, batch: Batch) -> bool:
        indices, left_out = batch.indices, self._task.left_out
        if any(other == number and position != COLLATING for other, position in left_out):
            return self._find_culprits(number, batch, left_out.get((number, FETCHING)))
        self._begin_fetch(number, FETCHING, indices)
        start = time.perf_counter()
        try:
            fetched = self._fetch(indices)
        except (Exception, SystemExit) as error:
            failure = LoadFailure("exception", Failure.of(error), "fetch")
            return self._find_culprits(number, batch, failure, type(error).__name__)
        self._status.has_loaded = True
        seconds = (time.perf_counter() - start) / len(indices)
        items = samples_fetched(fetched, len(indices))
        if items is None:
            self._recorder.add_unsplit([*map(plain_index, indices)], batch.counted, seconds)
        else:
            self._record_fetched(number, batch, items, seconds)
        self._status.begin(number, COLLATING)
        if not self._is_collated(number, batch):
            self._recorder.end_batch(None)
            return False
        return self._collate_fetched(fetched, indices)

    def _record_fetched(self, number: int, batch: Batch, items: list[Any], seconds: float) -> None:
        opened, recorder = self._opened.copy(), self._recorder
        files, found = self._files_of_each(number, batch.indices, opened), []
        for position, (index, item) in enumerate(zip(batch.indices, items, strict=True)):
            self._status.begin(number, position)
            if position < batch.counted:
                found.append(recorder.add(plain_index(index), item, seconds, files[position]))
            else:
                recorder.add_filler(plain_index(index), partial(items.__getitem__, position))
        if any(found) and not (number or self._task.number):
            self._opened[:] = opened
            self._reload(FETCHING, batch.indices, found, len(batch.indices))

    def _collate_fetched(self, fetched: Any, indices: list[Any]) -> bool:
        parts, recorder = self._parts, self._recorder
        if not parts.indexes_by_batch and is_list_of_samples(fetched, len(indices)):
            return recorder.end_batch(parts.collate_list, is_custom=parts.has_custom_collate)
        is_listed = parts.indexes_by_batch and parts.is_batched  # with batch_size=1
        collate = partial(parts.collate, [fetched] if is_listed else fetched)
        return recorder.end_fetched_batch(collate, is_custom=parts.has_custom_collate)

    def _find_culprits(
        self, number: int, batch: Batch, failure: LoadFailure | None, variant: str | None = None
    ) -> bool:
        """Load the samples of a failed batch one by one. If each loads, blame them together."""
        self._load_each(number, batch)
        has_crashed = any(b == number and position >= 0 for b, position in self._task.left_out)
        if self._recorder.end_batch(None) and failure and not has_crashed:
            samples = tuple(map(plain_index, batch.indices))
            self._recorder.add_batch_failure(samples, failure, variant or failure.cause)
        return False

    def _begin_fetch(self, number: int, position: int, indices: list[Any]) -> None:
        self._opened.clear()
        self._status.begin(number, position, min(len(indices), _MAX_TIMEOUTS_PER_FETCH))

    def _fetch(self, indices: list[Any]) -> Any:
        dataset = self._parts.data
        return dataset[indices] if self._parts.indexes_by_batch else dataset.__getitems__(indices)

    def _get(self, index: Any) -> Any:
        parts = self._parts
        has_getitems = parts.is_batched and getattr(parts.data, "__getitems__", None)
        if not (parts.indexes_by_batch or has_getitems):
            return parts.data[index]
        fetched = self._fetch([index])
        return (samples_fetched(fetched, 1) or [fetched])[0]

    def _files_of_each(self, number: int, indices: list[Any], opened: list[str]) -> list[list[str]]:
        """Share out the files that a batch opened among its samples."""
        if len(set(opened)) < 2 or len(indices) == 1:
            return [opened] * len(indices)
        each, rest = divmod(len(opened), len(indices))
        in_order = [opened[n * each : (n + 1) * each] for n in range(len(indices))]
        if self._opens_in_order and not rest:
            return in_order
        files = []
        for position, index in enumerate(indices):
            self._begin_fetch(number, position, [index])
            with suppress(Exception):
                self._get(index)
            files.append(self._opened.copy())
        self._opens_in_order = files == in_order
        return files

    def _reload(self, position: int, indices: list[Any], before: list[int], size: int) -> None:
        """Load samples of a first batch again, to see whether they or their files change."""
        report, opened = self._recorder.report, set(self._opened)
        # In a small batch, each sample is reloaded more often.
        for _ in range(math.ceil(_RANDOMNESS_RELOADS / size)):
            samples = self._leaves(indices, position)
            inputs = [[leaf for leaf in leaves if leaf.role == "input"] for leaves in samples]
            report.is_random |= [*map(fingerprint, inputs[: len(before)])] != before
            # Fewer files may only mean that some are cached.
            report.has_random_files |= not opened.issuperset(self._opened)

    def _leaves(self, indices: list[Any], position: int = 0) -> list[list[Leaf]]:
        """Return the leaves of each of these samples, or empty lists if loading them fails."""
        self._begin_fetch(0, position, indices)
        try:
            if len(indices) == 1:
                items: Sequence[Any] = [self._get(indices[0])]
            else:
                items = samples_fetched(self._fetch(indices), len(indices)) or ()
            return [self._parts.options.leaves(item)[0] for item in items]
        except Exception:
            return [[] for _ in indices]


def plain_index(index: Any) -> Any:
    """Convert an index to a number, a string or a tuple of them, for the report."""
    if type(index) is int or isinstance(index, str):
        return index
    if hasattr(index, "tolist"):
        index = index.tolist()
    if isinstance(index, list | tuple):
        return tuple(map(plain_index, index))
    return index if isinstance(index, int) else repr(index)
