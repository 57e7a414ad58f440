"""Which batches a micro-step works on.

It is not always the newest: accelerate, the Trainer and prefetchers read ahead. `check` follows a
batch through each operation, which is too slow here. So a batch is known by its memory where the
model gets that, and otherwise by its place in the queue.
"""

import sys
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from trainvet.loop.incidents.micro_step import KeptBatch, LoaderKey, LoaderKeys
from trainvet.loop.recording.current_batch import samples_of
from trainvet.loop.tensors import has_plain_values, tensors_in
from trainvet.loop.watching.inputs.copies import Keeper, Kept
from trainvet.user_code.dataset_wrappers import subsets_around

_USUAL_DEPTH = 3  # of a queue. If more came before the first call, the script has passed them over.
_MAX_DEPTH = 256
_MAX_THREAD_DEPTH = 16  # for heavy batches, until it is known that they are trained on
_MAX_UNTRAINED_BYTES = 32 << 20  # beyond the usual depth, for a pass that may only count classes


class _Given(NamedTuple):
    batch: KeptBatch
    kept: Kept

    def shares_memory_with(self, addresses: set[int]) -> bool:
        return not addresses.isdisjoint(_addresses(tensor for tensor, _ in self.kept.originals))


@dataclass(eq=False)
class _Source:
    """What is learnt about one loader."""

    key: LoaderKey
    subsets: tuple[Any, ...]  # these two are as in `KeptBatch`
    is_stacked: bool
    keeper: Keeper = field(default_factory=Keeper)
    is_trained_on: bool = False


@dataclass(eq=False)
class _Pass:
    source: _Source
    thread: int = field(default_factory=threading.get_ident)
    waiting: deque[_Given] = field(default_factory=deque)
    current: _Given | None = None
    given: int = 0
    is_open: bool = True
    is_exhausted: bool = False
    depth: int | None = None  # how many batches have come by the time that the oldest is used
    lag: int | None = None  # how many are still waiting at an update

    @property
    def is_in_main_thread(self) -> bool:
        return self.thread == threading.main_thread().ident

    def add(self, given: _Given) -> None:
        self.waiting.append(given)
        self.given += 1
        size = len(self.waiting) * given.kept.size
        is_heavy = not self.source.is_trained_on and size > _MAX_UNTRAINED_BYTES
        if self.is_in_main_thread:
            limit = max(self.depth or (0 if is_heavy else _MAX_DEPTH), _USUAL_DEPTH)
        else:
            limit = _MAX_THREAD_DEPTH if is_heavy else _MAX_DEPTH
        while len(self.waiting) > limit:
            self.waiting.popleft()

    def advance(self, inputs: Any) -> None:
        """Make the batch that these inputs come from the current one."""
        source, waiting = self.source, self.waiting
        if self.depth is None:
            reads_far_ahead = "transformers.trainer" in sys.modules  # by a whole accumulation
            self.depth = self.given if self.given <= _USUAL_DEPTH or reads_far_ahead else 1
        if not waiting:
            return
        position = 0 if len(waiting) == 1 and not self.lag else self._position_of(inputs)
        if position is not None:
            if self.current:
                source.keeper.learn_from(self.current.kept)
            for _ in range(position + 1):
                self.current = waiting.popleft()

    def _position_of(self, inputs: Any) -> int | None:
        """Return which waiting batch the inputs come from, or None for the current one."""
        addresses, waiting = _addresses(tensors_in(inputs)), self.waiting
        found = [n for n, given in enumerate(waiting) if given.shares_memory_with(addresses)]
        is_current = self.current is not None and self.current.shares_memory_with(addresses)
        if len(found) + is_current == 1:  # Slices of one tensor would all match.
            return found[0] if found else None
        if self.thread != threading.get_ident():  # which reads ahead at its own pace
            return 0
        if self.current and self.is_open and len(waiting) <= (self.lag or 0):
            return None
        return max(len(waiting) - (self.depth or 1), 0)


def _addresses(tensors: Any) -> set[int]:
    return {t.untyped_storage().data_ptr() for t in tensors if has_plain_values(t)} - {0}


class Batches:
    """The listener of the loading hooks."""

    def __init__(self) -> None:
        self.given = 0
        self._sources = weakref.WeakKeyDictionary[Any, _Source]()  # by loader
        self._keys = LoaderKeys()
        self._feeding: dict[_Pass, None] = {}  # those that gave the latest batches
        self._trained: list[_Pass] = []  # those of the last backward pass
        self._was_called = False  # a model, since the latest batch

    @property
    def is_prefetched(self) -> bool:
        """Whether another thread takes the batches, at times of its own."""
        return any(pass_.thread != threading.get_ident() for pass_ in list(self._feeding))

    def loader_built(self, loader: Any) -> None: ...

    def loading_raised(self, pass_: _Pass, error: BaseException, index: Any) -> None: ...

    def start_pass(self, loader: Any) -> _Pass:
        if loader not in self._sources:
            subsets = subsets_around(getattr(loader, "dataset", None))
            indices = tuple(subset.indices for subset in subsets)
            is_stacked = getattr(loader, "collate_fn", None) is default_collate
            self._sources[loader] = _Source(self._keys.of(loader), indices, is_stacked)
        pass_ = _Pass(self._sources[loader])
        for old in list(self._feeding):
            if old.source.key == pass_.source.key and not old.is_open and old.waiting:
                # A prefetcher reads from one epoch into the next. Otherwise it was only a look.
                if old.is_exhausted:
                    pass_ = replace(pass_, waiting=old.waiting, depth=old.depth, lag=old.lag)
                    self._feeding[pass_] = None
                self._feeding.pop(old, None)
        return pass_

    def give_batch(self, pass_: _Pass, value: Any, index: Any, seconds: float) -> None:
        source = pass_.source
        kept = source.keeper.keep(value, source.is_trained_on or pass_.given < _USUAL_DEPTH)
        batch = KeptBatch(
            source.key,
            kept.value,
            samples_of(index),
            pass_.given,
            source.subsets,
            source.is_stacked,
        )
        pass_.add(_Given(batch, kept))
        self.given += 1
        if self._was_called:
            self._feeding, self._was_called = {}, False
        self._feeding[pass_] = None

    def end_pass(self, pass_: _Pass, is_exhausted: bool) -> None:
        pass_.is_open = False
        pass_.is_exhausted |= is_exhausted
        # `next(iter(loader))` ends its pass before the batch is used, and so may a prefetcher.
        is_unused = not pass_.source.is_trained_on and pass_.given > 1 and pass_.is_in_main_thread
        if is_exhausted and is_unused:
            pass_.waiting.clear()
            pass_.current = None

    def for_call(self, inputs: Any) -> tuple[KeptBatch, ...]:
        """Return the batches of the micro-step that starts with a call on these inputs."""
        self._was_called, passes = True, list(self._feeding)
        for pass_ in passes:
            pass_.advance(inputs)
        return tuple(pass_.current.batch for pass_ in passes if pass_.current)

    def on_evaluation(self) -> None:
        """Forget the batches of loaders that are not trained on: a model is called in eval mode."""
        self._was_called = True
        for pass_ in list(self._feeding):
            if not pass_.source.is_trained_on:
                pass_.waiting.clear()
                self._feeding.pop(pass_, None)
        # The rest of an epoch may have been read ahead already.
        self._feeding = self._feeding or {pass_: None for pass_ in self._trained if pass_.waiting}

    def on_backward(self) -> None:
        self._trained = list(self._feeding)
        for pass_ in self._trained:
            pass_.source.is_trained_on |= pass_.current is not None

    def on_update(self) -> None:
        for pass_ in list(self._feeding):
            if pass_.current and pass_.lag is None:
                pass_.lag = len(pass_.waiting)

    def forget_batches(self) -> None:
        self._feeding = {}
