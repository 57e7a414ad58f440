"""The base of the readers, which start like DataLoader workers and load single samples."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainvet.loaders.sample_pass.recorder import Recorder
from trainvet.loaders.sample_pass.sample import SampleOptions
from trainvet.loaders.sample_pass.settings import PassSettings
from trainvet.loaders.sample_pass.source_files import OpenedFiles
from trainvet.loaders.sample_pass.workers import STARTING, WorkerStatus
from trainvet.loaders.splits import is_array
from trainvet.user_code.random_state import seed_cpu_generators
from trainvet.user_code.tracebacks import user_errors

END = object()


@dataclass(frozen=True, slots=True)
class LoaderParts:
    """The parts of a loader that its workers get."""

    data: Any  # a dataset, or an iterable of batches
    options: SampleOptions
    collate: Callable[[Any], Any] | None = None
    is_batched: bool = False  # whether `collate` takes a list of samples
    batch_size: int | None = None
    drop_last: bool = False
    workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    seed: int = 0

    @classmethod
    def of(cls, settings: PassSettings) -> LoaderParts:
        source, loader = settings.source, settings.source.loader
        if loader is None:
            return cls(source.batches, settings.options)
        return cls(
            loader.dataset,
            settings.options,
            loader.collate_fn,
            loader.batch_sampler is not None,
            source.batch_size,
            source.drops_last,
            source.workers if settings.timeout else 0,
            loader.worker_init_fn,
            random.getrandbits(62),
        )

    @property
    def has_custom_collate(self) -> bool:
        return not getattr(self.collate, "__module__", "").startswith("torch.utils.data")

    def collate_list(self, items: list[Any]) -> Any:
        return self.collate and self.collate(items if self.is_batched else items[0])


class Reader:
    _is_first_sample = False

    def __init__(self, parts: LoaderParts, number: int, status: WorkerStatus) -> None:
        self._parts, self._status, self._opened = parts, status, OpenedFiles()
        status.begin(1, STARTING)
        if parts.workers:
            self._init_worker(number)
        if status.is_shared:
            self._opened.watch(status.set_file)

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
        opened: list[str] = []
        self._opened.files = opened
        start = time.perf_counter()
        try:
            item = get()
        except (Exception, SystemExit) as error:
            recorder.add_error(sample, error, opened)
            return None
        if item is END:
            return END
        seconds, self._opened.files = time.perf_counter() - start, []
        if self._is_first_sample:  # the first sample also pays for imports and for opening things
            self._is_first_sample, start = False, time.perf_counter()
            self._status.restart_timer()
            with suppress(Exception):
                get()
                seconds = min(seconds, time.perf_counter() - start)
        return recorder.add(sample, item, seconds, opened)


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
