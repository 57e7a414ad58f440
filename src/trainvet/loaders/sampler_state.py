"""Putting a loader's samplers back as they were, since they decide the user's next epoch."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import setitem
from typing import Any

from trainvet.loaders.samplers import batch_sampler_of, index_sampler
from trainvet.loaders.wrappers import is_running

_MAX_ORDER_COPIED = 1 << 24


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
