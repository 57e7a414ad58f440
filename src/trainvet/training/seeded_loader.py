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
from torch.utils.data import DataLoader, Dataset, Sampler, get_worker_info

from trainvet.core.errors import TrainvetError
from trainvet.targets.seeding import own_randomness
from trainvet.training.arguments import warn
from trainvet.training.randomness import rank_and_count, seed_cpu, seeds_for

Request = tuple[int, int, list[int]]  # seed, epoch, indices


@dataclass
class Order(Sampler[int]):
    """This rank's indices for the rest of the epoch."""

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
        rank, ranks = self.share
        # NumPy promises that RandomState's stream never changes; torch.randperm does not.
        generator = np.random.RandomState(seeds_for("order", self.seed, self.epoch))
        order = generator.permutation(self.size) if self.shuffle else np.arange(self.size)
        left = order[self.used :]
        # Equal shares, or one rank would wait for ever for another's last step.
        return map(int, left[: len(left) // ranks * ranks][rank::ranks])


@dataclass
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


@dataclass
class _Requests:
    order: Order
    batches: Any

    def __iter__(self) -> Iterator[Request]:
        seed, epoch = self.order.seed, self.order.epoch
        return ((seed, epoch, indices) for indices in self.batches)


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
        order = self._order
        if self._pass is not None:  # the one before was left early
            self._next_epoch()
        self._pass = this_pass = object()
        stride = (self.batch_size or 1) * order.share[1]
        for batch in self._fetcher():
            if self._pass is this_pass and order.is_train:
                order.used += stride
            yield batch
        if self._pass is this_pass:
            self._next_epoch()

    def _next_epoch(self) -> None:
        self._order.epoch += self._order.is_train  # validation is the same on every pass
        self._order.used, self._pass = 0, None

    def _fetcher(self) -> DataLoader[Any]:
        if self._inner is None or not self.persistent_workers:
            self._inner = DataLoader(
                _Batches(self.dataset, self.collate_fn),
                batch_size=None,
                sampler=_Requests(self._order, self.batch_sampler),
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
