"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import os
from contextlib import suppress

from trainvet.core.errors import TrainvetError


def write_atomically(path: str, data: bytes) -> None:
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise TrainvetError("usage", "it is not a regular file", "Name a file to write to.", path)
    temporary = os.path.join(os.path.dirname(target), f".trainvet-{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        hint = "Check that its folder exists, is writable and has room."
        raise TrainvetError(
            "io", f"it could not be written: {error.strerror}", hint, path
        ) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)
