"""The command's processes, as trainvet sees them from outside."""

import multiprocessing
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from trainvet.core.errors import ExternalError
from trainvet.launch import supervisor
from trainvet.launch.command_line import cannot_start

_STDIN, _STDERR = 0, 2
_SHOW_CURSOR = b"\x1b[0m\x1b[?25h"
_BUSY_SHARE = 0.05  # of a core. A process that waits in a collective, or polls, takes less.
_SAMPLE_SECONDS = 1.0
_LISTING_SECONDS = 0.25  # A listing reads all of the machine's processes.


class Processes:
    """Starts the command. At the end of the `with` block, none of its processes is left."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        session: str,
        is_quiet: bool = False,
    ) -> None:
        self.status: int | None = None  # of the command itself, once it has exited
        self._program = command[0]
        self._session = session
        self._cpu_seconds: dict[int, float] = {}
        self._alive: set[psutil.Process] = set()
        self._sampled = self._listed = time.monotonic()
        self._restore = ExitStack()
        self._restore.enter_context(_terminal_restored())
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", supervisor.__file__, str(theirs.fileno()), session],
                stdout=subprocess.DEVNULL if is_quiet else _STDERR,
                stderr=subprocess.DEVNULL if is_quiet else None,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection.send((list(command), dict(environment)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._restore, self._connection:
            with suppress(OSError):
                self._connection.send("end")
            while self._supervisor.returncode is None:
                with suppress(KeyboardInterrupt):  # Files are put back only after this.
                    self._supervisor.wait()

    def wait(self, seconds: float) -> None:
        """Wait this long, or until the command exits."""
        if not self._connection.poll(seconds):
            return
        try:
            outcome = self._connection.recv()
        except EOFError:
            raise ExternalError("the process that supervised the command was killed") from None
        if isinstance(outcome, OSError):
            raise cannot_start(outcome, self._program)
        self.status = outcome

    def alive(self) -> set[psutil.Process]:
        """Return the live processes. While the command runs, the answer may be a little old."""
        if self.status is not None or time.monotonic() - self._listed > _LISTING_SECONDS:
            self._alive = supervisor.processes_under(self._supervisor.pid, self._session)
            self._listed = time.monotonic()
        return self._alive

    def have_worked(self, processes: Collection[psutil.Process]) -> bool:
        """Return whether one of these was busy in the last sample, if that has just ended."""
        elapsed = time.monotonic() - self._sampled
        if elapsed < _SAMPLE_SECONDS:
            return False
        before, self._cpu_seconds, self._sampled = self._cpu_seconds, {}, time.monotonic()
        for process in processes:
            with suppress(psutil.Error):
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        used = (now - before.get(pid, 0) for pid, now in self._cpu_seconds.items())
        return max(used, default=0) > _BUSY_SHARE * elapsed


@contextmanager
def _terminal_restored() -> Iterator[None]:
    """Restore the cursor and the echo, which a script that is killed may leave off."""
    import termios

    modes = termios.tcgetattr(_STDIN) if os.isatty(_STDIN) else None
    try:
        yield
    finally:
        with suppress(OSError, termios.error):  # The terminal may be gone.
            if modes and os.tcgetpgrp(_STDIN) == os.getpgrp():  # and not in a background job
                termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
            if os.isatty(_STDERR):
                os.write(_STDERR, _SHOW_CURSOR)


def command_if_torch_is_loaded(process: psutil.Process) -> str | None:
    """Return its command line if it has begun to import torch, and is not a fork. Needs /proc."""
    with suppress(psutil.Error, OSError):
        words, parent = process.cmdline(), process.parent()
        # In this order, since a child has its parent's libraries until it starts its own program.
        is_new_program = words and parent and words != parent.cmdline()
        if is_new_program and b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes():
            return shlex.join(words)
    return None
