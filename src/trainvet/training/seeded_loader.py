"""A DataLoader whose batches are a function of seed, epoch and position.

Workers hold no state: each request carries its epoch and its indices. So the position is two
numbers, and nothing is replayed to get back to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, Sampler, get_worker_info

from trainvet.core.errors import TrainvetError
from trainvet.targets.seeding import own_randomness
from trainvet.training.arguments import warn
from trainvet.training.randomness import rank_and_count, seed_cpu, seeds_for

Request = tuple[int, int, list[int]]  # seed, epoch, indices


@dataclass(eq=False)
class Order(Sampler[int]):
    """Which indices this rank gets in each epoch, and how far the run has come."""

    size: int
    seed: int
    shuffle: bool
    is_train: bool
    epoch: int = 0
    used: int = 0  # samples of this epoch, over all ranks

    @property
    def share(self) -> tuple[int, int]:
        return rank_and_count() if self.is_train else (0, 1)

    def __len__(self) -> int:
        return self.size // self.share[1]

    def __iter__(self) -> Iterator[int]:
        """For code that builds its own DataLoader from this sampler: each pass moves on."""
        indices = self.remaining()
        self.next_epoch()
        yield from indices

    def next_epoch(self) -> None:
        self.epoch += self.is_train  # validation is the same on every pass
        self.used = 0

    def remaining(self) -> Iterator[int]:
        rank, ranks = self.share
        # NumPy promises that RandomState's stream never changes; torch.randperm does not.
        generator = np.random.RandomState(seeds_for("order", self.seed, self.epoch))
        order = generator.permutation(self.size) if self.shuffle else np.arange(self.size)
        left = order[self.used :]
        # Equal shares, or one rank would wait for ever for another's last step.
        return map(int, left[: len(left) // ranks * ranks][rank::ranks])


@dataclass(eq=False)
class _Batches(Dataset[Any]):
    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, request: Request) -> Any:
        seed, epoch, indices = request
        with nullcontext() if get_worker_info() else own_randomness(None):
            samples = []
            for index in indices:
                seed_cpu("sample", seed, epoch, index)
                samples.append(self.dataset[index])
            seed_cpu("batch", seed, epoch, indices)  # for a collate function that mixes samples
            return self.collate(samples)


@dataclass(eq=False)
class _Requests:
    order: Order
    batch_size: int

    def __iter__(self) -> Iterator[Request]:
        seed, epoch = self.order.seed, self.order.epoch
        batches = BatchSampler(self.order.remaining(), self.batch_size, self.order.is_train)
        return ((seed, epoch, indices) for indices in batches)


def _as_it_is(batch: Any) -> Any:
    return batch


class SeededLoader(DataLoader[Any]):
    """Its own attributes describe it as any DataLoader's do. An inner loader does the work."""

    def __init__(
        self, dataset: Any, order: Order, *, batch_size: int, collate: Any, **workers: Any
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            sampler=order,
            collate_fn=collate,
            drop_last=order.is_train,
            generator=torch.Generator(),  # or each pass would draw from the global one
            **workers,
        )
        self._order = order
        self._inner: DataLoader[Any] | None = None
        self._pass: object = None  # the pass that moves the position

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return _Pass(self)

    def _next_epoch(self) -> None:
        self._order.next_epoch()
        self._pass = None

    def _fetcher(self) -> DataLoader[Any]:
        if self._inner is None or not self.persistent_workers:
            self._inner = DataLoader(
                _Batches(self.dataset, self.collate_fn),
                batch_size=None,
                sampler=_Requests(self._order, self.batch_size or 1),
                collate_fn=_as_it_is,
                num_workers=self.num_workers,
                persistent_workers=self.persistent_workers,
                prefetch_factor=self.prefetch_factor,
                pin_memory=self.pin_memory,
                timeout=self.timeout,
                worker_init_fn=self.worker_init_fn,
                multiprocessing_context=self.multiprocessing_context,
                generator=self.generator,
            )
        return self._inner

    def state_dict(self) -> dict[str, Any]:
        order = self._order
        return {
            "epoch": order.epoch,
            "used": order.used,
            "seed": order.seed,
            "shuffle": order.shuffle,
            "size": order.size,
            "batch_size": self.batch_size,
            "ranks": order.share[1],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own, order = self.state_dict(), self._order
        hint = "Leave out the loader to resume all but the position in the data."
        if not own.keys() <= state.keys():
            raise TrainvetError("mismatch", "the position is another kind of loader's", hint)
        if state["size"] != order.size:
            message = f"the loader had {state['size']:,} samples, and has {order.size:,} now"
            raise TrainvetError("mismatch", message, hint)
        for name, outcome in (
            ("seed", "the saved one wins"),
            ("shuffle", "the saved one wins"),
            ("batch_size", "it goes on from the same sample, in other batches"),
            ("ranks", "it goes on from the same sample, in other batches"),
        ):
            if state[name] != own[name]:
                warn(f"The loader had {name}={state[name]}, and now {own[name]}: {outcome}.")
        order.epoch, order.used = state["epoch"], state["used"]
        order.seed, order.shuffle = state["seed"], state["shuffle"]
        self._pass = None


class _Pass(Iterator[Any]):
    """Not a generator, which could not go on after a sample that fails, as torch's iterators do."""

    def __init__(self, loader: SeededLoader) -> None:
        self._loader, self._token = loader, object()
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        if self._batches is None:  # not sooner: frameworks call iter() only to see if they can
            if loader._pass is not None:  # the one before was left early
                loader._next_epoch()
            loader._pass, self._batches = self._token, iter(loader._fetcher())
        try:
            batch = next(self._batches)
        except StopIteration:
            self._batches = iter(())
            if loader._pass is self._token:
                loader._next_epoch()
            raise
        except Exception:
            self._move_on()
            raise
        self._move_on()
        return batch

    def _move_on(self) -> None:
        order = self._loader._order
        if self._loader._pass is self._token and order.is_train:
            order.used += (self._loader.batch_size or 1) * order.share[1]
