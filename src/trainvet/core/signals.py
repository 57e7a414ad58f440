"""Cleaning up after SIGTERM and SIGHUP, which by default end Python without running `finally`.

A signal that the program handles or ignores is left alone, and the user's code and forked children
get the default back. Python lets only the main thread change handlers, so others change nothing.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

_TERMINATING = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]
_temporary_files: set[str] = set()


def interrupt_on_termination() -> None:
    """From now on, treat these signals as Ctrl-C."""
    _set_handlers(_replacing([signal.SIG_DFL], _interrupt))


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Let such a signal end the process only after the block has cleaned up."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    _set_handlers(_replacing([signal.SIG_DFL], interrupt))
    try:
        yield
    finally:
        _set_handlers(_replacing([interrupt], signal.SIG_DFL))
        if received:
            _remove_files_and_end(received[0], None)


@contextmanager
def removed_on_termination(path: str) -> Iterator[None]:
    """Remove this file if a signal ends the process during the block."""
    handlers = _replacing([signal.SIG_DFL], _remove_files_and_end)
    _temporary_files.add(path)
    try:
        _set_handlers(handlers)
        yield
    finally:
        _temporary_files.discard(path)
        if handlers:
            _set_handlers(_replacing([_remove_files_and_end], signal.SIG_DFL))


@contextmanager
def separate_signal_handlers() -> Iterator[None]:
    """Hide our handlers from the block, and afterwards drop those that it set.

    A training script's handler would answer Ctrl-C by going on, or by saving a checkpoint.
    """
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, *_TERMINATING)}
    try:
        _restore_defaults()
        yield
    finally:
        _set_handlers({n: old for n, old in before.items() if signal.getsignal(n) != old})


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt


def _remove_files_and_end(number: int, frame: object) -> None:
    for path in list(_temporary_files):
        with suppress(OSError):
            os.unlink(path)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process ignores a signal that has no handler.


def _replacing(old: list[Any], new: Callable[..., None] | int) -> dict[signal.Signals, Any]:
    return {number: new for number in _TERMINATING if signal.getsignal(number) in old}


def _set_handlers(handlers: Mapping[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            if handler is not None:  # which stands for one that C code set
                signal.signal(number, handler)


def _restore_defaults() -> None:
    _set_handlers(_replacing([_interrupt, _remove_files_and_end], signal.SIG_DFL))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_temporary_files.clear)
    os.register_at_fork(after_in_child=_restore_defaults)


@contextmanager
def holding_termination() -> Iterator[None]:
    """Deliver a SIGTERM only after the block. torchrun and mp.spawn allow 30 seconds for that."""
    before = signal.getsignal(signal.SIGTERM)  # None if the handler is not Python's
    if before is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if received:
            signal.raise_signal(signal.SIGTERM)
