"""Worker processes that end on Ctrl-C, and when their parent does."""

from __future__ import annotations

import os
import signal
import sys
from typing import TYPE_CHECKING

from trainvet.core.errors import ExternalError

if TYPE_CHECKING:
    from concurrent.futures import Executor

_PR_SET_PDEATHSIG = 1


def process_pool(processes: int) -> Executor | None:
    """Return a working pool, or None if there are no shared semaphores, as in some sandboxes."""
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    try:
        pool = ProcessPoolExecutor(processes, initializer=_start_worker)
    except (OSError, NotImplementedError):
        return None
    try:
        list(pool.map(abs, range(processes)))  # or the first real jobs would get the blame
    except (BrokenExecutor, OSError):
        pool.shutdown(wait=False, cancel_futures=True)
        hint = "Put the call under `if __name__ == '__main__':`, or pass processes=1."
        raise ExternalError("worker processes could not be started", hint) from None
    return pool


def end_with_parent() -> None:
    """Have Linux kill this process when its parent ends. A killed parent cannot do so itself."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _start_worker() -> None:
    # Ctrl-C reaches the workers too. They exit at once and silently, and the parent reports it.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ["TRAINVET_THREADS"] = "1"
    end_with_parent()
