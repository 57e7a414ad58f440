"""What holds the state of a loader that is given to `save` or `resume`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils import data

from trainvet.core.errors import MismatchError
from trainvet.training.framework_wrappers import (
    is_at_last_prepared_batch,
    prepared_batch_sampler,
    unwrap_loader,
)
from trainvet.training.loader_position import Position
from trainvet.training.seeded_loader import SeededLoader
from trainvet.training.seeded_sampler import SeededOrder
from trainvet.user_code.random_state import fork_random_state

_STATELESS_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_IS_FINISHED = "_iterator_finished"  # in every state of a StatefulDataLoader
_GENERATOR = "trainvet_sampler_generator"  # added to that state


@dataclass(frozen=True)
class StatefulLoader:
    """torchdata's StatefulDataLoader, which applies a loaded state only in its next `iter`."""

    loader: Any  # which may be accelerate's wrapper
    inner: Any

    @property
    def sampler(self) -> Any:
        return getattr(self.inner.batch_sampler, "sampler", self.inner.sampler)

    @property
    def unsaved_generator(self) -> torch.Generator | None:
        """The sampler's own generator, if torchdata leaves it out of the state."""
        return self.sampler.generator if type(self.sampler) in _STATELESS_SHUFFLERS else None

    def state_dict(self) -> Any:
        if self.inner.next_iter_state is not None:  # loaded, and not yet applied
            return self.inner.next_iter_state
        state, generator = self.loader.state_dict(), self.unsaved_generator
        return state if generator is None else state | {_GENERATOR: generator.get_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state and _IS_FINISHED not in state:
            hint = "Leave out the loader to resume all but the position in the data."
            raise MismatchError("the position is another kind of loader's", hint)
        self.loader.load_state_dict(state)
        # Not built here and now, which would come before the loop's set_epoch.
        self.inner._get_iterator = partial(self._rebuild_iterator, state.get(_GENERATOR))

    def _rebuild_iterator(self, generator_state: torch.Tensor | None) -> Any:
        """Build the saved run's iterator again, leaving the generators as that run had them."""
        loader = self.inner
        del loader._get_iterator
        with fork_random_state(None):  # that run drew the iterator's seed before it saved
            iterator = loader._get_iterator()
        shuffler = getattr(loader.sampler, "generator", None)
        if generator_state is not None and self.unsaved_generator is not None:
            self.unsaved_generator.set_state(generator_state)
        elif shuffler is not None and shuffler is loader.generator and not loader.num_workers:
            # It drew that seed after the shuffle, to which torchdata has rewound this generator.
            torch.empty((), dtype=torch.int64).random_(generator=shuffler)
        return iterator

    def undo_callback(self) -> Callable[[], object]:
        """The state dict would not do, since asking for it starts the workers and a pass."""
        before = dict(vars(self.inner))

        def undo() -> None:
            vars(self.inner).clear()
            vars(self.inner).update(before)

        return undo


def loader_state(given: Any) -> Any:
    """Return the object to save and load in place of a loader. Any other is returned as it is."""
    loader = unwrap_loader(given)
    if isinstance(loader, SeededLoader):
        return Position(loader.order, loader.batch_size)
    batcher = prepared_batch_sampler(loader)
    if isinstance(order := getattr(batcher, "sampler", None), SeededOrder):
        return Position(order, batcher.batch_size)
    inner = getattr(loader, "base_dataloader", loader)
    torchdata = sys.modules.get("torchdata.stateful_dataloader")
    if torchdata and isinstance(inner, torchdata.StatefulDataLoader):
        return StatefulLoader(loader, inner)
    return inner  # accelerate's wrapper has a state_dict even around a loader with no state


def rank_loader_name(rank: int) -> str:
    """Return the name in `extra` of another library's loader, for a rank above 0."""
    return f"loader of rank {rank}"


def resume_warnings(loader: Any, state: Any, epoch: Any) -> Iterator[str]:
    """Yield a warning if this state will not bring the loader back to where it is."""
    if isinstance(loader, StatefulLoader):
        yield from _stateful_warnings(loader, state)
    elif isinstance(loader, Position) and not loader.is_known:
        if loader.order.was_epoch_set and epoch == loader.order.epoch + 1:
            return  # the loop cut this epoch short, and will set the next one itself
        yield (
            "accelerate's loader does not say how far this epoch is, so a resumed run starts the "
            "epoch again. Save between epochs, or leave the loader out of accelerator.prepare: it "
            "splits each epoch among the ranks by itself. Then move each batch to the device."
        )


def _stateful_warnings(loader: StatefulLoader, state: Any) -> Iterator[str]:
    sampler = loader.sampler
    if is_at_last_prepared_batch(loader.loader):
        yield (
            "accelerate's loader counts the epoch as over at its last batch, so a resumed run "
            "starts with a whole pass. Save after the loop over the batches, with epoch=epoch + 1."
        )
    elif type(sampler) in _STATELESS_SHUFFLERS and not state.get(_IS_FINISHED):
        yield (
            f"torch's {type(sampler).__name__} has no state, so a resumed run draws the rest "
            "of this epoch from another order. Save between epochs, or give the "
            "StatefulDataLoader shuffle=True or a sampler with a state dict."
        )
    elif isinstance(sampler, SeededOrder) and sampler.shuffle:
        yield (
            "A StatefulDataLoader does not save the epoch of this sampler, so a resumed run has "
            "another order. Use the loader of make_loaders itself, which resumes exactly."
        )
