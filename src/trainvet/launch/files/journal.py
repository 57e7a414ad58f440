"""How the processes of a command share one `Ledger`: each replays a file of its updates.

The file's valid length is kept in shared memory. So looking for news takes no system call, and an
update that a killed process left half written is never read.
"""

import fcntl
import gc
import json
import mmap
import os
import posix
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec

from trainvet.launch.files.ledger import Ledger

_P = ParamSpec("_P")
_HEADER_BYTES = 8  # the valid length


class Journal:
    _descriptor: int | None  # while this process holds the lock
    _is_replaying: bool

    def __init__(self, folder: str) -> None:
        self.ledger = Ledger()
        self.position = _HEADER_BYTES  # how far the ledger has got
        self._path = os.path.join(folder, "journal")
        with self._opened() as descriptor:
            self._length = memoryview(mmap.mmap(descriptor, _HEADER_BYTES)).cast("Q")
        self._forget_locks()
        os.register_at_fork(after_in_child=self._forget_locks)

    @staticmethod
    def create(folder: str) -> None:
        with open(os.path.join(folder, "journal"), "xb") as file:
            file.write(_HEADER_BYTES.to_bytes(_HEADER_BYTES, sys.byteorder))

    def read(self) -> Ledger:
        """Return the ledger, with the updates of all processes."""
        if self._length[0] != self.position:
            with self._alone():
                if not self._is_replaying:  # a debugger or a signal handler may look at a file
                    self._replay()
        return self.ledger

    def record(
        self, update: Callable[Concatenate[Ledger, _P], None], *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Call a method of the ledger in every process."""
        line = json.dumps([update.__name__, args, kwargs]).encode() + b"\n"
        with self.locked() as descriptor:
            if posix.pwrite(descriptor, line, self.position) < len(line):
                raise OSError(f"trainvet could not write {self._path}: the disk is full")
            update(self.ledger, *args, **kwargs)
            self._length[0] = self.position = self.position + len(line)

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Keep other threads and processes from making updates. It may be nested."""
        with self._alone():
            if self._descriptor is not None:
                yield self._descriptor
                return
            with self._opened() as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                try:
                    self._descriptor = descriptor
                    self.read()
                    yield descriptor
                finally:
                    self._descriptor = None
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may have kept it open

    def _replay(self) -> None:
        try:
            self._is_replaying = True
            with self._opened() as descriptor:
                news = posix.pread(descriptor, self._length[0] - self.position, self.position)
            for line in news.splitlines(keepends=True):
                method, args, kwargs = json.loads(line)
                getattr(self.ledger, method)(*args, **kwargs)
                self.position += len(line)
        finally:
            self._is_replaying = False

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Exclude other threads, and the garbage collector, whose finalizers may remove files."""
        with self._thread_lock:
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if was_enabled:
                    gc.enable()

    @contextmanager
    def _opened(self) -> Iterator[int]:
        """Open the file anew each time, since a script may close descriptors of others."""
        descriptor = posix.open(self._path, os.O_RDWR)
        try:
            yield descriptor
        finally:
            posix.close(descriptor)

    def _forget_locks(self) -> None:
        self._thread_lock = threading.RLock()
        self._is_replaying = False
        self._descriptor = None
