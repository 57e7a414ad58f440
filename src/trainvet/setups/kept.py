"""Leave a set-up to the operating system at exit. Freeing 100,000 modules takes seconds."""

import atexit
import gc

_kept: list[object] = []


def keep_from_now_on() -> None:
    """For a command whose process ends with its report."""
    if not _kept:
        _kept.append(_kept)  # a cycle, which outlives this module's variables
        atexit.register(gc.freeze)


def keep(value: object) -> None:
    if _kept:
        _kept.append(value)
        gc.freeze()  # and spare the collector's later passes all that exists by now
