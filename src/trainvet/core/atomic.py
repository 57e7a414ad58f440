"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from trainvet.core.errors import ExternalError, UsageError


@contextmanager
def open_atomically(path: str) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only if the block ends without an error."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise UsageError("it is not a regular file", "Name a file to write to.", path)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".trainvet-{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):
                os.chmod(temporary, os.stat(target).st_mode & 0o777)  # A private file stays so.
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
        _sync_folder(folder)
    except OSError as error:
        hint = "Check that its folder exists, is writable and has room."
        reason = error.strerror or error
        raise ExternalError(f"it could not be written: {reason}", hint, path) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def write_atomically(path: str, data: bytes) -> None:
    with open_atomically(path) as file:
        file.write(data)


def _sync_folder(folder: str) -> None:
    """Make a rename outlast a power cut, where the file system lets a folder be synced."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
