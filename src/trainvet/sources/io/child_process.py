"""Trying a C library on a file in a child process first, where a crash or a hang is harmless."""

import json
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from trainvet.core import limits
from trainvet.core.errors import DamagedFileError, ExternalError, TrainvetError, error_for

Heartbeat = Callable[[], object]  # to be called after each step of the work


def try_in_child(library: str, work: Callable[[Heartbeat], object]) -> None:
    """Run `work` in a forked child, and raise if it raises or dies. Do nothing on Windows."""
    if sys.platform == "win32":
        return
    seconds, memory = limits.STALL.value, 2 * limits.HELD.value
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as report:
        try:
            with warnings.catch_warnings(action="ignore"):  # about threads; the child uses none
                child = os.fork()
            if child == 0:
                _run(work, write_end, seconds, memory)
        except OSError as error:
            message = f"no process could be started to read it: {error.strerror}"
            raise ExternalError(message, "Try again with fewer programs running.") from None
        finally:
            os.close(write_end)
        try:
            outcome = report.read()
        except BaseException:  # such as Ctrl-C, which a loop in C would not notice
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            with suppress(ChildProcessError):
                os.waitpid(child, 0)
    if not outcome:
        raise DamagedFileError(
            f"it crashes the {library} library, or stalls it for over {seconds} s "
            f"({limits.STALL.variable})"
        )
    if failure := json.loads(outcome):
        raise error_for(*failure)


def _run(work: Callable[[Heartbeat], object], report: int, seconds: int, memory: int) -> NoReturn:
    try:
        import faulthandler
        import resource

        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError, ValueError, OverflowError), open("/proc/self/statm") as sizes:
            memory += int(sizes.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends even a loop in C

        def heartbeat() -> None:
            signal.setitimer(signal.ITIMER_PROF, min(seconds, 1 << 30))

        heartbeat()
        try:
            work(heartbeat)
            os.write(report, b"[]")
        except TrainvetError as error:
            os.write(report, json.dumps([error.code, error.message, error.hint]).encode())
    finally:
        os._exit(0)
