"""Local files as byte sources.

They are read with pread and never mapped: torch.save overwrites in place, and a mapping of a
file that shrinks kills the process.
"""

from __future__ import annotations

import io
import os
import stat
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from trainvet.core import errors
from trainvet.core.storage import ByteSource, Window

if TYPE_CHECKING:
    from typing_extensions import Buffer

_BLOCK = 1 << 20
_MAX_BYTES_PER_READ = 1 << 30  # macOS refuses a read of 2 GiB or more


def read_error(error: OSError, path: str) -> errors.TrainvetError:
    if lack := errors.shortage(error, path):
        return lack
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        if os.path.islink(path):
            message = f"it is a link to {os.readlink(path)}, which does not exist"
            return errors.NotFoundError(message, "Restore that file.", path)
        hint = "For your own code, use `trace`, `audit` or `view`." if ".py:" in path else None
        return errors.NotFoundError("there is no such file", hint, path)
    if isinstance(error, PermissionError):
        hint = "Ask its owner for read access, or check the folders above it."
        return errors.AccessError("you have no permission to read it", hint, path)
    message = f"the system could not read it: {error.strerror or error}"
    return errors.ExternalError(message, "Check the disk or the mount, then try again.", path)


def changed_error(path: str) -> errors.TrainvetError:
    hint = "Wait until it has been written, then try again."
    return errors.FileChangedError("it changed while it was being read", hint, path)


class _Descriptor(ByteSource):
    """An open file, which is closed by `close` or when nothing refers to it any more."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.path = path
        self.descriptor = self._descriptor = descriptor
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, os.close, descriptor)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        while len(buffer):
            try:
                count = self._read_some(buffer[:_MAX_BYTES_PER_READ], offset)
            except OSError as error:
                raise read_error(error, self.path) from None
            if count == 0:
                raise changed_error(self.path)
            buffer, offset = buffer[count:], offset + count

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [buffer], offset)
        with self._lock, io.FileIO(self._descriptor, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer) or 0

    def status(self) -> os.stat_result:
        try:
            return os.fstat(self._descriptor)
        except OSError as error:  # such as a stale handle on NFS
            raise read_error(error, self.path) from None


class LocalFile(_Descriptor):
    """A file that stays open while a tensor refers to it, so it can safely be renamed over.

    Once half of the process's descriptors are in use, it is opened again for each read instead.
    """

    def __init__(self, path: str) -> None:
        try:
            super().__init__(_open(path), path)
        except OSError as error:
            raise read_error(error, path) from None
        except ValueError as error:
            raise errors.NotFoundError(str(error), file=path) from None
        self._status = self.status()
        if not stat.S_ISREG(self._status.st_mode):
            hint = "Write the data to a file first."
            raise errors.NotAFileError("it is not a regular file", hint, path)
        self.size = self._status.st_size
        self._stays_open = _has_room_for(self._descriptor)
        if not self._stays_open:
            self.close()
            self.descriptor = None
            self._real_path = os.path.realpath(path)  # a link or the current folder may change

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if self._stays_open:
            return super()._read_some(buffer, offset)
        try:
            file = _Descriptor(_open(self._real_path), self.path)
        except FileNotFoundError:
            message = "it was moved or deleted while it was being read"
            raise errors.FileChangedError(message, "Try again.", self.path) from None
        with closing(file):
            count = file._read_some(buffer, offset)
            self._require_same(file.status())
        return count

    def check_unchanged(self) -> None:
        if self._stays_open:  # otherwise each read has checked
            self._require_same(self.status())

    def _require_same(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            raise changed_error(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (os.path.abspath(self.path), self.size, self._status.st_mtime)

    def is_stored_at(self, path: str) -> bool:
        try:
            return os.path.samestat(self._status, os.stat(path))
        except (OSError, ValueError):
            return False


def _reopened(path: str, size: int, modified: float) -> ByteSource:
    """Reopen a file on a cluster worker. An error waits for the first read, to be reported."""
    try:
        file = LocalFile(path)
    except errors.TrainvetError as error:
        hint = "Workers must see the files at the same paths, or be given URLs."
        return _Unreachable(size, errors.NetworkError(f"on a worker, {error.message}", hint, path))
    # Network file systems keep times to different precisions.
    is_same = file.size == size and abs(file._status.st_mtime - modified) < 2
    return file if is_same else _Unreachable(size, changed_error(path))


class _Unreachable(ByteSource):
    def __init__(self, size: int, error: errors.TrainvetError) -> None:
        self.size, self._error = size, error

    def read_into(self, buffer: memoryview, offset: int) -> None:
        raise self._error


def _open(path: str) -> int:
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
    return os.open(path, flags)


def _has_room_for(descriptor: int) -> bool:
    """Return whether it may stay open. All lower ones are in use, as the lowest free is given."""
    if sys.platform == "win32":
        return True
    import resource

    # A checkpoint can have more shards than the usual soft limit of 256 or 1,024 files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft <= 2 * descriptor:
        wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return not 0 < soft <= 2 * descriptor


class Spool(_Descriptor):
    """Unpacked data, in a temporary file that has no name and so cannot be left behind."""

    def __init__(self) -> None:
        import tempfile

        self.size = 0
        with _spooling(), tempfile.TemporaryFile(prefix="trainvet-") as file:
            super().__init__(os.dup(file.fileno()), tempfile.gettempdir())

    def add(self, blocks: Iterable[bytes | bytearray]) -> ByteSource:
        start = self.size
        with _spooling(), open(self._descriptor, "r+b", closefd=False) as file:
            for block in blocks:  # which may itself be reading this file
                if block != bytes(len(block)):  # zeros are left as a hole
                    file.seek(self.size)
                    file.write(block)
                    file.flush()
                self.size += len(block)
            file.truncate(self.size)
        return Window(self, start, self.size - start)

    def copy(self, source: ByteSource) -> ByteSource:
        starts = range(0, source.size, _BLOCK)
        return self.add(source.read(start, min(_BLOCK, source.size - start)) for start in starts)


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"it could not be unpacked into a temporary file: {error.strerror or error}"
        no_room = errors.LimitError(message, "Set TMPDIR to a folder with room.")
        raise errors.shortage(error) or no_room from None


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
    """Return a file object that reads the source."""
    return io.BufferedReader(_RawStream(source), min(max(source.size, 1), 1 << 15))
