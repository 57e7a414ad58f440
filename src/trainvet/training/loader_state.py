"""What holds the state of a loader that is given to `save` or `resume`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils import data

from trainvet.core.errors import MismatchError
from trainvet.training.framework_wrappers import prepared_batch_sampler, unwrap_loader
from trainvet.training.loader_position import Position
from trainvet.training.seeded_loader import SeededLoader
from trainvet.training.seeded_sampler import SeededOrder
from trainvet.user_code.random_state import fork_random_state

_STATELESS_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_IS_FINISHED = "_iterator_finished"  # in every state of a StatefulDataLoader


@dataclass(frozen=True)
class StatefulLoader:
    """torchdata's StatefulDataLoader, which applies a loaded state only in its next `iter`."""

    loader: Any  # which may be accelerate's wrapper
    inner: Any

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state and _IS_FINISHED not in state:
            hint = "Leave out the loader to resume all but the position in the data."
            raise MismatchError("the position is another kind of loader's", hint)
        self.loader.load_state_dict(state)
        # Not built here and now, which would come before the loop's set_epoch.
        self.inner._get_iterator = partial(_rebuild_iterator, self.inner)

    def undo_callback(self) -> Callable[[], object]:
        """The state dict would not do, since asking for it starts the workers and a pass."""
        before = dict(vars(self.inner))

        def undo() -> None:
            vars(self.inner).clear()
            vars(self.inner).update(before)

        return undo


def _rebuild_iterator(loader: Any) -> Any:
    """Build the saved run's iterator again, leaving the generators as that run had them."""
    del loader._get_iterator
    with fork_random_state(None):  # that run drew the iterator's seed before it saved
        iterator = loader._get_iterator()
    shuffler = getattr(loader.sampler, "generator", None)
    if shuffler is not None and shuffler is loader.generator and not loader.num_workers:
        # It drew that seed after the shuffle, to which torchdata has rewound this generator.
        torch.empty((), dtype=torch.int64).random_(generator=shuffler)
    return iterator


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


def resume_warnings(loader: Any, state: Any) -> Iterator[str]:
    """Yield a warning if this state will not bring the loader back to where it is."""
    if isinstance(loader, Position) and not loader.is_known:
        yield (
            "accelerate's loader does not say how far this epoch is, so a resumed run starts the "
            "epoch again. Save between epochs, or leave the loader out of accelerator.prepare: it "
            "splits each epoch among the ranks by itself. Then move each batch to the device."
        )
    if isinstance(loader, StatefulLoader) and not state.get(_IS_FINISHED):
        sampler = getattr(loader.inner.batch_sampler, "sampler", loader.inner.sampler)
        if type(sampler) in _STATELESS_SHUFFLERS:
            yield (
                f"torch's {type(sampler).__name__} has no state, so a resumed run draws the rest "
                "of this epoch from another order. Save between epochs, or give the "
                "StatefulDataLoader shuffle=True or a sampler with a state dict."
            )
