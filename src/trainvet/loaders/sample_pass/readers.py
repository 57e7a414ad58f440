"""What all workers share: they start as a DataLoader's would, and load one sample at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainvet.loaders.sample_pass.recorder import Examiner, Rules
from trainvet.loaders.sample_pass.source_files import Opened
from trainvet.loaders.sample_pass.workers import STARTING, Pulse
from trainvet.loaders.splits import is_array
from trainvet.user_code import user_errors
from trainvet.user_code.random_state import seed_all

END = object()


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


class Reader:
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
            with user_errors("worker_init_fn"):
                source.start_worker(number)

    def _load(self, examiner: Examiner, sample: Any, get: Callable[[], Any]) -> Any:
        """The fingerprint of what it gave; None if it raised, and END if a stream has ended."""
        opened: list[str] = []
        self._opened.files = opened
        start = time.perf_counter()
        try:
            item = get()
        except (Exception, SystemExit) as error:
            examiner.failed(sample, error, opened)
            return None
        if item is END:
            return END
        seconds, self._opened.files = time.perf_counter() - start, []
        if self._is_cold:  # the first sample also pays for imports and for opening things
            self._is_cold, start = False, time.perf_counter()
            self._pulse.again()
            with suppress(Exception):
                get()
                seconds = min(seconds, time.perf_counter() - start)
        return examiner.add(sample, item, seconds, opened)


def samples_in(batch: Any) -> list[Any]:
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
