"""Waiting for a command, which gets each signal once, whether it was sent to us or to us both."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from trainvet.launch.command_line import cannot_start

# Those that people and job schedulers send. Ctrl-Z and `fg` act on the whole process group.
_NAMES = "SIGHUP SIGINT SIGQUIT SIGTERM SIGUSR1 SIGUSR2 SIGALRM SIGURG SIGXCPU"
_RELAYED = [member for member in signal.Signals if member.name in _NAMES.split()]
_GRACE_SECONDS = 0.2  # for a sender that signals one process after the other
_IDLE_SECONDS = 3600


def handling_signals(handler: Callable[[int], object]) -> AbstractContextManager[None]:
    """Have this called for the signals that would be relayed, unless they are ignored."""
    return _handling(_not_ignored(), handler)


def run_with_relay(
    arguments: Sequence[str], environment: Mapping[str, str], on_idle: Callable[[], None]
) -> tuple[int, set[int]]:
    """Return the command's status, and the signals that came and that it did not start to ignore.

    `on_idle` is called once an hour.
    """
    heeded, received = _not_ignored(), set[int]()
    with ExitStack() as stack:
        wakeups = stack.enter_context(_signal_numbers())
        stack.enter_context(_handling(heeded, received.add))
        try:
            command = subprocess.Popen(arguments, env=environment, close_fds=False)
        except OSError as error:
            raise cannot_start(error, arguments[0]) from None
        # Only now, since the command inherits what is ignored, as under nohup.
        stack.enter_context(_handling({*_RELAYED, signal.SIGCHLD} - {*heeded}, lambda _: None))
        has_had = stack.enter_context(_witness(arguments))
        while command.poll() is None:
            if not select.select([wakeups], [], [], _IDLE_SECONDS)[0]:
                on_idle()
            elif numbers := [number for number in wakeups.recv(256) if number in _RELAYED]:
                time.sleep(_GRACE_SECONDS)
                for number in numbers:
                    with suppress(OSError):
                        if not has_had(number) or os.getpgid(command.pid) != os.getpgrp():
                            command.send_signal(number)
    return command.returncode, received


def _not_ignored() -> list[int]:
    return [number for number in _RELAYED if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    with ExitStack() as restore:
        for number in numbers:
            before = signal.signal(number, lambda number, _: handler(number))
            restore.callback(signal.signal, number, before or signal.SIG_DFL)
        yield


@contextmanager
def _signal_numbers() -> Iterator[socket.socket]:
    """Return a socket that gets a byte for each signal that has a handler."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(before)


@contextmanager
def _witness(arguments: Sequence[str]) -> Iterator[Callable[[int], bool]]:
    """Return a function that asks the witness. Without one, every signal is passed on."""
    ours, theirs = socket.socketpair()

    def has_had(number: int) -> bool:
        with suppress(OSError):
            ours.send(bytes([number]))
            return ours.recv(1) == b"\1"
        return False

    with ours, ExitStack() as stack:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
        with theirs, suppress(OSError):
            # By a relative path, or `pkill -f trainvet` would look like a signal to all.
            line = [sys.executable, "-IS", "witness.py", *arguments]
            folder, end = os.path.dirname(__file__), theirs.fileno()
            witness = subprocess.Popen(line, cwd=folder, stdin=end, stdout=end)
            stack.callback(stack.enter_context(witness).kill)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield has_had
