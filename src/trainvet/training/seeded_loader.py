"""A DataLoader whose batches are a function of seed, epoch and position.

Workers hold no state: each request carries its epoch and its indices. So the position is two
numbers, and nothing is replayed to get back to it.
"""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, get_worker_info

from trainvet.training.loader_position import Position
from trainvet.training.seeded_sampler import SeededOrder
from trainvet.user_code.random_state import fork_random_state, seed_each, seeds_for

_WORKER_OPTIONS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "pin_memory", "timeout"),
    *("worker_init_fn", "multiprocessing_context", "generator"),
)


class Request(NamedTuple):
    seed: int
    epoch: int
    indices: list[int]


@dataclass(eq=False)
class _Batches(Dataset[Any]):
    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, request: Request) -> Any:
        seed, epoch, indices = request
        with nullcontext() if get_worker_info() else fork_random_state(None):
            samples = []
            for index in indices:
                seed_each(*seeds_for("sample", seed, epoch, index))
                samples.append(self.dataset[index])
            seed_each(*seeds_for("batch", seed, epoch, indices))  # for mixup in a collate function
            return self.collate(samples)


@dataclass(eq=False)
class _Requests:
    """The inner loader's sampler. It is refilled for each pass, since workers may persist."""

    # `check` and `watch` report this loader, which the script knows, in place of the inner one.
    trainvet_owner: weakref.ref[DataLoader[Any]]
    of_this_pass: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.of_this_pass)


def _identity(batch: Any) -> Any:
    return batch


class SeededLoader(DataLoader[Any]):
    """It has the usual attributes of a DataLoader, and an inner DataLoader does the work.

    Lightning builds another from its public attributes, with a sampler or batch sampler of its own.
    """

    def __init__(self, dataset: Any, order: SeededOrder, **options: Any) -> None:
        # Without one, each pass would draw from the global one. It seeds accelerate's workers.
        seed = seeds_for("workers", order.seed, order.shard[0])[0]
        options["generator"] = torch.Generator().manual_seed(seed)
        super().__init__(dataset, **options)
        self.order = order if self.sampler is order else replace(order, used=0, open_pass=None)
        self._inner: DataLoader[Any] | None = None
        self._expose_set_epoch()

    def __copy__(self) -> Self:
        """Return a loader at the start of the same epoch, with its own position and workers."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), order=replace(self.order), _inner=None)
        clone.order.move_to(self.order.epoch)
        if (given := self._batched_order()) is not None:
            clone.order.shuffle = given.shuffle
            batcher: Any = copy.copy(self.batch_sampler)
            batcher.sampler = clone.order
            vars(clone).update(sampler=clone.order, batch_sampler=batcher)
            clone._expose_set_epoch()
        return clone

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inner": None}  # whose workers and pass cannot be pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_order" in state:  # its name in the pickles of earlier releases
            self.order = vars(self).pop("_order")
            self._expose_set_epoch()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return _EpochIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Hugging Face's Trainer calls this, where other loops call the sampler's."""
        self.order.set_epoch(epoch)

    def _expose_set_epoch(self) -> None:
        """When that Trainer resumes inside an epoch, it reaches only the batch sampler."""
        vars(self.batch_sampler)["set_epoch"] = self.order.set_epoch

    def _batched_order(self) -> SeededOrder | None:
        """Return the batch sampler's order, or None if a copy was given other samplers."""
        given = self.batch_sampler.sampler if type(self.batch_sampler) is BatchSampler else None
        return given if isinstance(given, SeededOrder) else None

    def _index_batches(self) -> Iterable[list[int]]:
        batcher: Any = self.batch_sampler
        if (given := self._batched_order()) is not None:
            indices = replace(self.order, shuffle=given.shuffle).remaining()
            return BatchSampler(indices, batcher.batch_size, batcher.drop_last)
        return map(list, batcher)

    def _fetch(self) -> Iterator[Any]:
        if self._inner is None or not self.persistent_workers:
            batches = _Batches(self.dataset, self.collate_fn)
            options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
            sampler = _Requests(weakref.ref(self))
            self._inner = DataLoader(
                batches, batch_size=None, sampler=sampler, collate_fn=_identity, **options
            )
        seed, epoch = self.order.seed, self.order.epoch
        requests = cast(_Requests, self._inner.sampler)
        requests.of_this_pass = (Request(seed, epoch, batch) for batch in self._index_batches())
        return iter(self._inner)

    def state_dict(self) -> dict[str, Any]:
        return Position(self.order, self.batch_size).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        Position(self.order, self.batch_size).load_state_dict(state)


class _EpochIterator(Iterator[Any]):
    """Not a generator, which could not continue after a failing sample as torch's iterators do."""

    def __init__(self, loader: SeededLoader) -> None:
        self._loader, self._order, self._token = loader, loader.order, object()
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:  # not sooner: frameworks call iter() only to see if they can
            self._token = self._order.begin_pass()
            self._batches = self._loader._fetch()
        try:
            batch = next(self._batches)
        except StopIteration:
            self._batches = iter(())
            if self._is_open:
                self._order.next_epoch()
            raise
        except Exception:
            self._advance()
            raise
        self._advance()
        return batch

    def __del__(self) -> None:
        if self._is_open:
            self._order.is_abandoned = True

    @property
    def _is_open(self) -> bool:
        return self._order.open_pass is self._token

    def _advance(self) -> None:
        if self._is_open and self._order.is_train:
            self._order.used += (self._loader.batch_size or 1) * self._order.shard[1]
