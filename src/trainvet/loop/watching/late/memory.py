"""Memory that grows without a graph.

The count alone cannot tell a leak from a cache or a replay buffer that is still filling. So it only
says when to look for a list that the script fills, and never empties.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from trainvet.loop.frames import Site, site_here, site_of, users_frames
from trainvet.loop.observers.graphs.graph_holders import users_variables
from trainvet.loop.source.containers import line_that_fills, may_be_bounded
from trainvet.loop.source.syntax import loops_around
from trainvet.loop.tensors import has_plain_values
from trainvet.loop.watching.late.facts import GrownMemory, PiledGraphs
from trainvet.loop.watching.late.run import Run

_MIN_PAUSE, _MAX_PAUSE = 5, 100  # updates between two readings
_MIN_RISE = 16 << 20  # bytes
_WARM_UP_RISES = 2
_MIN_SHARE = 0.25  # of a rise, that one variable must explain
_MIN_UNEXPLAINED_RISES, _MIN_UNEXPLAINED = 8, 1 << 30
_MEANT_TO_FILL = re.compile(r"(?i)buffer|replay|memory|cache|queue|bank|pool|experience|dataset")


class _Collection(NamedTuple):
    length: int
    item_size: int  # bytes, of the newest


_process = functools.cache(psutil.Process)


def resident_bytes() -> int:
    """Return the process's memory, without mapped files, which Linux counts as shared."""
    info = _process(os.getpid()).memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def gpu_bytes() -> int:
    """Ask torch's allocator, which does not wait for the device."""
    is_in_use = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.cuda.memory_allocated() if is_in_use else 0


def follow_memory(run: Run, memory: str, measure: Callable[[], int]) -> Iterator[None]:
    """A generator that is advanced after each update, and tells of memory that keeps growing."""
    yield from repeat(None, _MIN_PAUSE)
    start = mark = measure()  # `mark` and `step` are those of the last rise.
    rises, step = 0, run.step
    earlier: dict[str, _Collection] = {}
    is_bounded = False  # A buffer or a cache explains the growth.
    note: GrownMemory | None = None
    while True:
        yield from repeat(None, min(max(run.step // 50, _MIN_PAUSE), _MAX_PAUSE))
        rise = measure() - mark
        if rise < max(_MIN_RISE, (mark - start) // 2):  # so the searches become ever rarer
            continue
        rises, mark, steps, step = rises + 1, mark + rise, run.step - step, run.step
        if rises <= _WARM_UP_RISES:
            continue
        collections, files = _collections()
        for name, now in collections.items():
            added = (now.length - earlier.get(name, now).length) * now.item_size
            if added < _MIN_SHARE * rise:
                continue
            if _MEANT_TO_FILL.search(name) or may_be_bounded(name, files):
                is_bounded = True
            elif site := line_that_fills(name, site_here(), files):
                run.summary.facts[:] = [fact for fact in run.summary.facts if fact is not note]
                run.tell(GrownMemory(step - steps, run.origin(site), memory, name, added // steps))
                return
        earlier = collections
        is_large = rises >= _MIN_UNEXPLAINED_RISES and mark - start >= _MIN_UNEXPLAINED
        if is_large and not (is_bounded or note or run.has(PiledGraphs)):
            note = GrownMemory(step - steps, run.origin(Site()), memory, None, rise // steps)
            run.tell(note)


def _collections() -> tuple[dict[str, _Collection], list[str]]:
    """Return the script's lists and dicts that outlive a step, and the files that may fill them."""
    frames = list(users_frames())
    in_loops = [n for n, frame in enumerate(frames) if loops_around(site_of(frame))]
    variables, files = users_variables(frames[max(in_loops, default=0) :], [])
    found = {}
    for name, value in variables:
        if issubclass(type(value), list | dict) and (items := _newest(value)):
            found[name] = _Collection(len(value), sum(map(_size_of, items)) // len(items))
    return found, [*files, *(frame.f_code.co_filename for frame in frames)]


def _newest(collection: Any) -> list[Any]:
    is_dict = issubclass(type(collection), dict)
    return list(islice(reversed(dict.values(collection) if is_dict else collection), 8))


def _size_of(value: Any, depth: int = 2) -> int:
    """Return its bytes, but none for a tensor with a graph, since `Graphs` tells of that."""
    kind = type(value)
    if issubclass(kind, Tensor):
        is_counted = has_plain_values(value) and not value.requires_grad
        return value.untyped_storage().nbytes() if is_counted else 0
    if issubclass(kind, np.ndarray):
        return int(value.nbytes)
    is_collection = depth and issubclass(kind, list | tuple | dict)
    return sum(_size_of(item, depth - 1) for item in _newest(value)) if is_collection else 0
