"""Local files as byte sources.

They are read with pread and never mapped: torch.save overwrites in place, and a mapping of a
file that shrinks kills the process.
"""

from __future__ import annotations

import io
import os
import stat
import threading
import weakref
from typing import TYPE_CHECKING

from trainvet.core.errors import TrainvetError
from trainvet.core.storage import ByteSource

if TYPE_CHECKING:
    from typing_extensions import Buffer


def explain(error: OSError, path: str) -> TrainvetError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        if os.path.islink(path):
            message = f"it is a link to {os.readlink(path)}, which does not exist"
            return TrainvetError("not-found", message, "Restore that file.", path)
        return TrainvetError("not-found", "there is no such file", "Check the path.", path)
    if isinstance(error, PermissionError):
        hint = "Ask its owner for read access, or check the folders above it."
        return TrainvetError("permission", "you have no permission to read it", hint, path)
    message = f"the system could not read it: {error.strerror or error}"
    return TrainvetError("io", message, "Check the disk or the mount, then try again.", path)


class LocalFile(ByteSource):
    """Stays open as long as a tensor refers to it, so replacing it by rename does no harm."""

    def __init__(self, path: str) -> None:
        self.path = path
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
        try:
            self._descriptor = os.open(path, flags)
        except OSError as error:
            raise explain(error, path) from None
        except ValueError as error:
            raise TrainvetError("not-found", str(error), "Check the path.", path) from None
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            hint = "Write the data to a file first."
            raise TrainvetError("not-a-file", "it is not a regular file", hint, path)
        self.size = status.st_size
        self._modified = status.st_mtime_ns
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        while len(buffer):
            try:
                count = self._read_some(buffer, offset)
            except OSError as error:
                raise explain(error, self.path) from None
            if count == 0:
                raise self._changed()
            buffer, offset = buffer[count:], offset + count

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [buffer], offset)
        with self._lock, io.FileIO(self._descriptor, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer) or 0

    def check_unchanged(self) -> None:
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise self._changed()

    def _changed(self) -> TrainvetError:
        hint = "Wait until it has been written, then try again."
        return TrainvetError("changed", "it changed while it was being read", hint, self.path)


class _RawStream(io.RawIOBase):
    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Buffer) -> int:
        part = memoryview(buffer)[: max(0, self._source.size - self._position)]
        if len(part):
            self._source.read_into(part, self._position)
        self._position += len(part)
        return len(part)


def stream(source: ByteSource) -> io.BufferedReader[io.RawIOBase]:
    """A source as a file object."""
    return io.BufferedReader(_RawStream(source), min(max(source.size, 1), 1 << 15))
