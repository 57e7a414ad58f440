"""Keeping Python's garbage collector away from a tree while it is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Make no passes in this block, which must run none of the user's code.

    A tree is many small objects that all stay alive, so each pass visits them all for nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def slowed() -> Iterator[None]:
    """Make few passes in this block. It may run the user's code, whose cycles are still freed."""
    thresholds = gc.get_threshold()
    if thresholds[0]:  # 0 switches the collector off
        gc.set_threshold(max(thresholds[0], 200_000), 50, 50)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
