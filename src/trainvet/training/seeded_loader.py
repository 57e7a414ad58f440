"""A DataLoader whose batches are a function of seed, epoch and position.

Workers hold no state: each request carries its epoch and its indices. So the position is two
numbers, and nothing is replayed to get back to it.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, get_worker_info

from trainvet.core.errors import MismatchError
from trainvet.training.argument_checks import warn
from trainvet.training.seeded_sampler import SeededSampler
from trainvet.user_code.random_state import fork_random_state, seed_each, seeds_for

Request = tuple[int, int, list[int]]  # seed, epoch, indices
_WORKER_OPTIONS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "pin_memory", "timeout"),
    *("worker_init_fn", "multiprocessing_context", "generator"),
)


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

    of_this_pass: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.of_this_pass)


def _identity(batch: Any) -> Any:
    return batch


class SeededLoader(DataLoader[Any]):
    """It has the usual attributes of a DataLoader, and an inner DataLoader does the work."""

    def __init__(self, dataset: Any, order: SeededSampler, **options: Any) -> None:
        options["generator"] = torch.Generator()  # or each pass would draw from the global one
        super().__init__(dataset, sampler=order, drop_last=order.is_train, **options)
        self._order = order
        self._requests = _Requests()
        self._inner: DataLoader[Any] | None = None

    def __copy__(self) -> Self:
        """Return a loader at the start of the same epoch, with its own position and workers."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _order=replace(self._order), _inner=None)
        clone._requests = _Requests()
        clone._order.move_to(self._order.epoch)
        if isinstance(given := getattr(self.batch_sampler, "sampler", None), SeededSampler):
            clone._order.shuffle = given.shuffle
            batcher: Any = copy.copy(self.batch_sampler)
            batcher.sampler = clone._order
            vars(clone).update(sampler=clone._order, batch_sampler=batcher)
        return clone

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return _EpochIterator(self)

    def _index_batches(self) -> Iterable[list[int]]:
        """Return this pass's indices. A copy may have been given another batch sampler."""
        batcher: Any = self.batch_sampler
        if isinstance(given := getattr(self.batch_sampler, "sampler", None), SeededSampler):
            indices = replace(self._order, shuffle=given.shuffle).remaining()
            return BatchSampler(indices, batcher.batch_size, batcher.drop_last)
        return map(list, batcher)

    def _fetch(self) -> Iterator[Any]:
        seed, epoch = self._order.seed, self._order.epoch
        self._requests.of_this_pass = ((seed, epoch, batch) for batch in self._index_batches())
        if self._inner is None or not self.persistent_workers:
            batches = _Batches(self.dataset, self.collate_fn)
            options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
            self._inner = DataLoader(
                batches, batch_size=None, sampler=self._requests, collate_fn=_identity, **options
            )
        return iter(self._inner)

    def state_dict(self) -> dict[str, Any]:
        order = self._order
        return {
            "epoch": order.epoch,
            "used": order.used,
            "seed": order.seed,
            "shuffle": order.shuffle,
            "size": order.size,
            "batch_size": self.batch_size,
            "ranks": order.shard[1],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own, order = self.state_dict(), self._order
        hint = "Leave out the loader to resume all but the position in the data."
        if not own.keys() <= state.keys():
            raise MismatchError("the position is another kind of loader's", hint)
        if state["size"] != order.size:
            message = f"the loader had {state['size']:,} samples, and has {order.size:,} now"
            raise MismatchError(message, hint)
        for name, outcome in (
            ("seed", "the saved one wins"),
            ("shuffle", "the saved one wins"),
            ("batch_size", "it goes on from the same sample, in other batches"),
            ("ranks", "it goes on from the same sample, in other batches"),
        ):
            if state[name] != own[name]:
                warn(f"The loader had {name}={state[name]}, and now {own[name]}: {outcome}.")
        order.move_to(state["epoch"], state["used"])
        order.seed, order.shuffle = state["seed"], state["shuffle"]


class _EpochIterator(Iterator[Any]):
    """Not a generator, which could not continue after a failing sample as torch's iterators do."""

    def __init__(self, loader: SeededLoader) -> None:
        self._loader, self._order, self._token = loader, loader._order, object()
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
