"""Once trainvet has stopped the ranks, their launcher's traceback is left out.

It says nothing new and buries the report. torchrun's also blames whichever rank exited first.
"""

import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from trainvet.launch.environment import SESSION

_LAUNCHERS = ("torch.distributed.launcher.", "torch.multiprocessing.", "accelerate.commands.")
_EXITS = ("ChildFailedError", "ProcessExitedException", "CalledProcessError")


def note_stop() -> None:
    with suppress(OSError), open(_stops_file(), "a") as file:
        file.write(".")


def hide_traceback_after_stop() -> None:
    """Call this early in each process, since it is not known which of them launch ranks."""
    earlier_stops, show = _stops(), sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(trace)]
        is_exit = kind.__name__ in _EXITS and modules and str(modules[-1]).startswith(_LAUNCHERS)
        if not (is_exit and _stops() > earlier_stops):
            show(kind, error, trace)

    sys.excepthook = hook


def _stops_file() -> Path:
    return Path(os.environ.get(SESSION, os.devnull), "stops")


def _stops() -> int:
    """Return how many ranks were stopped so far. A shell script may train several times."""
    try:
        return _stops_file().stat().st_size
    except OSError:
        return 0
