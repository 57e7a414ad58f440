"""Atomic writes: a file is either replaced completely or left unchanged."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from trainvet.core.errors import ExternalError, UsageError
from trainvet.core.signals import removed_on_termination


def check_folder_exists(path: str) -> None:
    """Raise before a long job, if its output could not be written at the end."""
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise ExternalError("its folder does not exist", "Create the folder first.", path)


@contextmanager
def open_atomically(path: str) -> Iterator[BinaryIO]:
    """Open a temporary file, which replaces `path` only if the block ends without an error."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise UsageError("it is not a regular file", "Name a file to write to.", path)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".trainvet-{os.urandom(6).hex()}.tmp")
    try:
        with removed_on_termination(temporary):
            with open(temporary, "xb") as file:
                with suppress(OSError):
                    os.chmod(temporary, os.stat(target).st_mode & 0o777)  # Keep its permissions.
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
    """Make a rename survive a power cut, if the file system can sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
