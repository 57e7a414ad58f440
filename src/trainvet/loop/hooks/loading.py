"""Hooks into the DataLoader: each pass, and each batch with its dataset indices."""

import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset, _utils, dataloader

from trainvet.loop.hooks.patcher import Patcher


class LoadingListener(Protocol):
    def loader_built(self, loader: Any) -> None: ...
    def start_pass(self, loader: Any) -> Any: ...
    def give_batch(self, pass_: Any, batch: Any, index: Any, seconds: float) -> Any:
        """Return another batch in its place, or None."""

    def loading_raised(self, pass_: Any, error: BaseException, index: Any) -> None: ...
    def end_pass(self, pass_: Any, is_exhausted: bool) -> None: ...


@dataclass
class _Iteration:
    loader: Any
    is_inner: bool  # whether the indices come in the requests of a `make_loaders` loader
    indices: deque[Any] = field(default_factory=deque)  # of batches that are not yet given
    pass_: Any = None

    def take_index(self) -> Any:
        """Return what the sampler drew for the batch that is due, or None if that says nothing."""
        index = self.indices.popleft() if self.indices else None
        if self.is_inner and index:
            index = index.indices
        is_stream = isinstance(getattr(self.loader, "dataset", None), IterableDataset)
        return index if getattr(self.loader, "in_order", True) and not is_stream else None


def _owner_of(loader: Any) -> Any:
    """Return the loader of `training.make_loaders` that this one fetches for, or None."""
    owner = getattr(getattr(loader, "sampler", None), "trainvet_owner", None)
    return owner and owner()


class LoadingHooks:
    """Reports passes and batches. Before each batch, `should_cut` may end the pass."""

    def __init__(
        self,
        hooks: Patcher,
        listener: LoadingListener,
        should_cut: Callable[[Any], bool] | None = None,
    ) -> None:
        self._hooks, self._listener, self._should_cut = hooks, listener, should_cut
        self._iterations = weakref.WeakKeyDictionary[Any, _Iteration]()

    def install(self) -> None:
        patch, iterator = self._hooks.patch, getattr(dataloader, "_BaseDataLoaderIter", None)
        patch(DataLoader, "__init__", self._build_loader)
        # A prefetching thread goes on loading while the backward pass runs.
        patch(iterator, "__init__", self._start_iteration, even_in_backward=True)
        patch(iterator, "_reset", self._start_iteration, even_in_backward=True)
        patch(iterator, "__next__", self._next_batch, even_in_backward=True)
        patch(iterator, "_next_index", self._next_index, even_if_paused=True)
        patch(_utils.worker, "_worker_loop", self._hooks.unobserved)

    def _build_loader(self, build: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        build(loader, *args, **kwargs)
        if _owner_of(loader) is None:
            self._hooks.tell(self._listener.loader_built, loader)

    def _start_iteration(
        self, start: Any, iterator: Any, /, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Start a pass, also on the iterator that persistent workers keep and `_reset`."""
        if (old := self._iterations.get(iterator)) and old.pass_:
            self._hooks.tell(self._listener.end_pass, old.pass_, False)
        owner = _owner_of(loader)
        is_inner = owner is not None
        self._iterations[iterator] = _Iteration(owner if is_inner else loader, is_inner)
        start(iterator, loader, *args, **kwargs)

    def _next_index(self, draw: Any, iterator: Any) -> Any:
        index = draw(iterator)
        if not self._hooks.is_off and (iteration := self._iterations.get(iterator)):
            # A copy, since a batch sampler may fill the same list again.
            iteration.indices.append(index.copy() if isinstance(index, list) else index)
        return index

    def _next_batch(self, load: Any, iterator: Any) -> Any:
        listener, iteration = self._listener, self._iterations.get(iterator)
        if iteration is None or self._hooks.is_off:
            return load(iterator)
        if iteration.pass_ is None:
            iteration.pass_ = self._hooks.tell(listener.start_pass, iteration.loader)
            if iteration.pass_ is not None:
                weakref.finalize(iterator, listener.end_pass, iteration.pass_, False).atexit = False
        start = time.perf_counter()
        try:
            if self._should_cut and self._hooks.tell(self._should_cut, iteration.pass_):
                raise StopIteration
            batch = self._hooks.unobserved(load, iterator)
        except StopIteration:
            self._hooks.tell(listener.end_pass, iteration.pass_, True)
            raise
        except Exception as error:
            self._hooks.tell(
                listener.loading_raised, iteration.pass_, error, iteration.take_index()
            )
            raise
        seconds = time.perf_counter() - start
        index = iteration.take_index()
        given = self._hooks.tell(listener.give_batch, iteration.pass_, batch, index, seconds)
        return batch if given is None else given
