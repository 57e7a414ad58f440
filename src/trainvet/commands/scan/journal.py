"""The records of a scan, on disk: in the user's journal, or else in a temporary file.

A journal is stored user data. It is only ever appended to, and the last line about a file counts.
"""

import json
import os
import sys
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import trainvet
from trainvet.checks.files.damage import UNREADABLE
from trainvet.commands.scan.records import Options, Record, file_key
from trainvet.core.errors import ExternalError, UsageError, error_for
from trainvet.core.storage import FileInfo
from trainvet.core.urls import is_url

VERSION = 2  # its records have sketches. A journal of format 1 is continued, and keeps its header.
_HEADERS = [json.dumps({"trainvet_journal": n}).encode() + b"\n" for n in range(1, VERSION + 1)]


class Journal:
    """Knows each record by the index of its file in `files`."""

    def __init__(self, stream: IO[bytes], files: Sequence[FileInfo], options: Options) -> None:
        self._stream, self.files, self.options = stream, files, options
        self._offsets = array("q", [-1]) * len(files)
        self.failed_before: set[int] = set()

    def load(self) -> None:
        """Find the records that are still valid, and cut off a line that a kill left unfinished."""
        indices = {file_key(file.path): index for index, file in enumerate(self.files)}
        self._stream.seek(0)
        options, offset = self.options.to_dict(), len(self._stream.readline())
        for line in self._stream:
            if not line.endswith(b"\n"):
                break
            with suppress(ValueError, LookupError, TypeError):  # a bad line's file is read again
                record = json.loads(line)
                index = indices.get(record["file"])
                if index is not None and record["options"] == options:
                    self._offsets[index] = offset if _is_valid(record, self.files[index]) else -1
                    if "error" in record:
                        self.failed_before.add(index)
            offset += len(line)
        self._stream.truncate(offset)

    def missing(self) -> list[int]:
        return [index for index, offset in enumerate(self._offsets) if offset < 0]

    def has(self, index: int) -> bool:
        return index < len(self._offsets) and self._offsets[index] >= 0

    def add(self, index: int, line: bytes) -> None:
        self._offsets[index] = self._stream.seek(0, os.SEEK_END)
        self._stream.write(line)
        self._stream.flush()

    def __iter__(self) -> Iterator[Record]:
        """Go in the order of the files, so that no result depends on which was read first."""
        for offset in self._offsets:
            self._stream.seek(offset)
            yield json.loads(self._stream.readline())


def _is_valid(record: Record, file: FileInfo) -> bool:
    if not file.version or record["version"] != file.version:
        return False
    if "error" in record:  # another release may know the format
        is_external = isinstance(error_for(*record["error"]), ExternalError)
        return not is_external and record["release"] == trainvet.__version__
    # A part that could not be read may be the fault of the disk, and not of the file.
    return all(finding[0] != UNREADABLE.code for finding in record["findings"])


@contextmanager
def open_journal(path: str | None, files: list[FileInfo], options: Options) -> Iterator[Journal]:
    if path and is_url(path):
        raise UsageError("a journal cannot be a URL", "Name a local file.", path)
    try:
        with open(path, "a+b") if path else tempfile.TemporaryFile() as stream:
            journal = Journal(stream, files, options)
            if path:
                _lock_and_check_header(stream, path)
                journal.load()
            yield journal
    except OSError as error:
        hint = "Check that its folder exists, is writable and has room."
        message = f"the scan's records could not be written: {error.strerror}"
        raise ExternalError(message, hint, path or tempfile.gettempdir()) from None


def _lock_and_check_header(stream: IO[bytes], path: str) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UsageError("another scan is using it", "Wait, or name another.", path) from None
        except OSError:  # some network file systems have no locks
            pass
    stream.seek(0)
    header = stream.readline(200)
    if header in _HEADERS:
        return
    if any(known.startswith(header) for known in _HEADERS):
        stream.truncate(0)
        stream.write(_HEADERS[-1])
        stream.flush()
    else:
        is_newer = header.startswith(b'{"trainvet_journal"')
        message = "a newer trainvet wrote it" if is_newer else "it exists, and is not a journal"
        raise UsageError(message, "Name a new file.", path)
