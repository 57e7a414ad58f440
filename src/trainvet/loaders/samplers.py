"""A DataLoader's samplers: which makes the batches, which draws the indices, and their state."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import setitem
from typing import Any

from trainvet.loaders.wrappers import is_running

_MAX_ORDER_COPIED = 1 << 24
_SOURCES = {
    "SequentialSampler": "data_source",
    "RandomSampler": "data_source",
    "DistributedSampler": "dataset",
    "WeightedRandomSampler": "weights",
}


def indexes_by_batch(loader: Any) -> bool:
    """Whether a BatchSampler is its `sampler`, so that `dataset[indices]` gives a whole batch."""
    from torch.utils.data import BatchSampler

    sampler = loader.sampler
    is_listed = isinstance(sampler, list) and bool(sampler) and isinstance(sampler[0], list)
    # With the default batch_size, the loader only adds an axis of length 1.
    adds_no_batching = loader.batch_sampler is None or loader.batch_size == 1
    return adds_no_batching and (is_listed or isinstance(sampler, BatchSampler))


def batch_sampler_of(loader: Any) -> Any:
    """Return the sampler that yields lists of indices, or None if the loader makes no batches."""
    return loader.sampler if indexes_by_batch(loader) else loader.batch_sampler


def outer_sampler(loader: Any) -> Any:
    """Return the sampler that the loader iterates over, for batches or for single indices."""
    batcher = batch_sampler_of(loader)
    return loader.sampler if batcher is None else batcher


def has_own_batching(loader: Any) -> bool:
    """Whether a batch sampler other than torch's groups the indices."""
    batcher = batch_sampler_of(loader)
    return not (batcher is None or is_stock(batcher, "BatchSampler"))


def index_sampler(loader: Any) -> Any:
    return getattr(batch_sampler_of(loader), "sampler", loader.sampler)


def is_shuffled(sampler: Any) -> bool:
    from torch.utils.data import SequentialSampler

    is_in_order = isinstance(sampler, SequentialSampler | list | range)
    return not is_in_order and bool(getattr(sampler, "shuffle", True))


def is_stock(sampler: Any, name: str) -> bool:
    """Whether it is torch's sampler of this name, or a framework's resumable twin of it."""
    kind = type(sampler)
    package = kind.__module__.partition(".")[0]
    is_named = kind.__name__.removeprefix("Seedable") == name
    return is_named and package in ("torch", "torchdata", "accelerate")


def sampled_source(sampler: Any) -> Any:
    """Return what one of torch's samplers draws positions in, or None for any other sampler."""
    for name, attribute in _SOURCES.items():
        if is_stock(sampler, name):
            return getattr(sampler, attribute)
    return None


@contextmanager
def samplers_restored(loader: Any) -> Iterator[None]:
    """Undo what the block does to samplers: their epoch counts, generators and shuffled lists."""
    with ExitStack() as stack:
        if loader is not None:
            values = [getattr(loader, "generator", None)]
            for sampler in (batch_sampler_of(loader), index_sampler(loader)):
                if is_running(sampler):  # its counts must match its iterator, which cannot go back
                    continue
                attributes = getattr(sampler, "__dict__", {})
                stack.callback(attributes.update, dict(attributes))
                values += attributes.values()
            for restore in filter(None, map(_restorer, values)):
                stack.callback(restore)
        yield


def _restorer(value: Any) -> Callable[[], object] | None:
    """Return a function that undoes changes in place, or None for other kinds of value."""
    import numpy as np
    import torch

    if isinstance(value, torch.Generator | np.random.RandomState):
        state: Any = value.get_state()
        return partial(value.set_state, state)
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    is_vector = type(value) is np.ndarray and value.ndim == 1 and value.flags.writeable
    if (is_vector or type(value) is list) and len(value) <= _MAX_ORDER_COPIED:
        return partial(setitem, value, slice(None), value.copy())
    return None
