"""The one exception that bad input raises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trainvet.core.urls import without_secrets


class TrainvetError(Exception):
    """A job that could not be done.

    `code` is for programs, `message` says what is wrong, `hint` what to do next, and `file`
    where, if a file is involved.
    """

    def __init__(self, code: str, message: str, hint: str = "", file: str | None = None) -> None:
        message, hint = without_secrets(message), without_secrets(hint)
        file = file and without_secrets(file)
        super().__init__(code, message, hint, file)
        self.code = code
        self.message = message
        self.hint = hint
        self.file = file

    @property
    def is_fatal(self) -> bool:
        """Whether it puts a whole file's result in doubt, and not only one part of it."""
        return self.code in ("changed", "limit", "network", "usage")

    def __str__(self) -> str:
        where = f"{self.file}: " if self.file else ""
        return f"{where}{self.message}. {self.hint}".rstrip()


@contextmanager
def errors_in(file: str | None) -> Iterator[None]:
    """Names the file in any error that does not name one yet."""
    try:
        yield
    except TrainvetError as error:
        error.file = error.file or (file and without_secrets(file))
        raise


def damaged(message: str) -> TrainvetError:
    return TrainvetError("damaged", message, "Copy or download the file again, or save it anew.")


def cut_off(message: str) -> TrainvetError:
    return TrainvetError(
        "truncated",
        message,
        "The save or the copy was interrupted, or is still going on. Use an earlier file, or "
        "copy this one again.",
    )
