"""Trying a C library on a file in a child process first, where a crash or a hang is harmless.

The child gets the file's bytes from its parent. It could not fetch a URL itself: a fork has none
of the threads that the drivers run on, and on macOS it may not even look up a host.
"""

import json
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from trainvet.core import limits
from trainvet.core.errors import DamagedFileError, ExternalError, TrainvetError, error_for
from trainvet.core.storage import ByteSource

Heartbeat = Callable[[], object]  # to be called after each step of the work
Work = Callable[[ByteSource, Heartbeat], object]

_MAX_BYTES_PER_READ = 8 << 20


def try_in_child(
    library: str, work: Work, file: ByteSource, library_lock: AbstractContextManager[Any]
) -> None:
    """Run `work` on the file in a forked child, and raise if it raises or dies.

    `library_lock` keeps other threads out of the library during the fork. Windows has no fork,
    so nothing is done there.
    """
    if sys.platform == "win32":
        return
    seconds, memory = limits.STALL.value, 2 * limits.HELD.value
    try:
        with library_lock:
            to_child, to_parent = Pipe()
            with to_parent, warnings.catch_warnings(action="ignore"):  # the child uses no threads
                if (child := os.fork()) == 0:
                    to_child.close()
                    _run(work, _ParentsFile(to_parent, file.size), seconds, memory)
    except OSError as error:
        message = f"no process could be started to read it: {error.strerror}"
        raise ExternalError(message, "Try again with fewer programs running.") from None
    try:
        with to_child:
            outcome = _serve(to_child, file)
    except BaseException:  # such as Ctrl-C, which a loop in C would not notice
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
    if outcome is None:
        raise DamagedFileError(
            f"it crashes the {library} library, or stalls it for over {seconds} s "
            f"({limits.STALL.variable})"
        )
    if outcome:
        raise error_for(*outcome)


def _serve(child: Connection, file: ByteSource) -> list[str] | None:
    """Answer the child's reads. Return its error's fields, [] on success, or None if it dies."""
    with suppress(EOFError, ConnectionError):
        while "read" in (message := json.loads(child.recv_bytes())):
            child.send_bytes(file.read(*message["read"]))
        return list(message["error"])
    return None


class _ParentsFile(ByteSource):
    def __init__(self, parent: Connection, size: int) -> None:
        self._parent, self.size = parent, size

    def send(self, **message: object) -> None:
        self._parent.send_bytes(json.dumps(message).encode())

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        for start in range(0, len(buffer), _MAX_BYTES_PER_READ):
            part = buffer[start : start + _MAX_BYTES_PER_READ]
            self.send(read=[offset + start, len(part)])
            self._parent.recv_bytes_into(part)


def _run(work: Work, file: _ParentsFile, seconds: int, memory: int) -> NoReturn:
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
            work(file, heartbeat)
            file.send(error=[])
        except TrainvetError as error:
            file.send(error=[error.code, error.message, error.hint])
    finally:
        os._exit(0)
