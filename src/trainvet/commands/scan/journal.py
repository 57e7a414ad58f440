"""The records of a scan, on disk: in the user's journal, or else in a temporary file.

A journal is stored user data. It is only ever appended to, and the last line on a file counts.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from trainvet.commands.scan.records import Wanted, key_of
from trainvet.core.errors import ExternalError, UsageError, error_for
from trainvet.core.storage import FileInfo
from trainvet.core.urls import is_url
from trainvet.parallel.executor import release

VERSION = 1
_HEADER = json.dumps({"trainvet_journal": VERSION}).encode() + b"\n"


class Journal:
    def __init__(self, stream: IO[bytes], files: Sequence[FileInfo]) -> None:
        self._stream = stream
        self._offsets = array("q", [-1]) * len(files)
        self.failed_before: set[int] = set()

    def recall(self, files: Sequence[FileInfo], wanted: Wanted) -> None:
        """Takes up the records that still hold, and cuts off a line that a kill left unfinished."""
        places = {key_of(file.path): place for place, file in enumerate(files)}
        options, offset = wanted.to_dict(), len(_HEADER)
        self._stream.seek(offset)
        for line in self._stream:
            if not line.endswith(b"\n"):
                break
            try:
                record = json.loads(line)
                place = places.get(record["file"])
                if place is not None and record["options"] == options:
                    self._offsets[place] = offset if _holds(record, files[place]) else -1
                    if "error" in record:
                        self.failed_before.add(place)
            except (ValueError, LookupError, TypeError):  # its file is read again
                pass
            offset += len(line)
        self._stream.truncate(offset)

    def has(self, place: int) -> bool:
        return self._offsets[place] >= 0

    def add(self, place: int, line: bytes) -> None:
        self._offsets[place] = self._stream.seek(0, os.SEEK_END)
        self._stream.write(line)
        self._stream.flush()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """In the order of the files, so that no result depends on which was read first."""
        for offset in self._offsets:
            self._stream.seek(offset)
            yield json.loads(self._stream.readline())


def _holds(record: dict[str, Any], file: FileInfo) -> bool:
    if not file.version or record["version"] != file.version:
        return False
    if "error" in record:  # another release may know the format
        is_external = isinstance(error_for(*record["error"]), ExternalError)
        return not is_external and record["release"] == release()
    # A part that could not be read may be the fault of the disk, and not of the file.
    return all(finding[0] != "unreadable" for finding in record["findings"])


@contextmanager
def opened(path: str | None, files: Sequence[FileInfo], wanted: Wanted) -> Iterator[Journal]:
    if path and is_url(path):
        raise UsageError("a journal cannot be a URL", "Name a local file.", path)
    try:
        with open(path, "a+b") if path else tempfile.TemporaryFile() as stream:
            journal = Journal(stream, files)
            if path:
                _claim(stream, path)
                journal.recall(files, wanted)
            yield journal
    except OSError as error:
        hint = "Check that its folder exists, is writable and has room."
        message = f"the scan's records could not be written: {error.strerror}"
        raise ExternalError(message, hint, path or tempfile.gettempdir()) from None


def _claim(stream: IO[bytes], path: str) -> None:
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
    if header != _HEADER and _HEADER.startswith(header):
        stream.truncate(0)
        stream.write(_HEADER)
        stream.flush()
    elif header != _HEADER:
        is_later = header.startswith(b'{"trainvet_journal"')
        message = (
            "it is a journal of a later trainvet" if is_later else "it exists, and is no journal"
        )
        raise UsageError(message, "Name a new file.", path)
