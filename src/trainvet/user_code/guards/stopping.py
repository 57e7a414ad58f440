"""Ending a block of the user's code with an error that shows where it was."""

import inspect
import traceback
from types import FrameType
from typing import NoReturn, Self

from trainvet.core.errors import UserCodeError
from trainvet.user_code.tracebacks import Failure


class _Stop(BaseException):
    """Not an Exception, which a training loop may catch and go on."""


class Stopper:
    """A context manager that raises the error of `stop`, even if the block has swallowed it."""

    error: UserCodeError | None = None

    def __enter__(self) -> Self:
        self._outer_frames = set(stack())
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        self._outer_frames.clear()  # or they would keep their variables alive
        if self.error and isinstance(raised, _Stop | Exception | None):
            raise self.error from None

    def _inner_frames(self) -> list[FrameType]:
        return [frame for frame in reversed(stack()) if frame not in self._outer_frames]

    def is_importing(self) -> bool:
        return any(frame.f_code.co_name == "<module>" for frame in self._inner_frames())

    def stop(self, message: str, advice: str) -> NoReturn:
        inner = self._inner_frames()
        frames = [(f.f_code.co_filename, str(f.f_lineno), f.f_code.co_name) for f in inner]
        self.error = self.error or UserCodeError(message, Failure.at("", frames).hint(advice))
        raise _Stop(message)


def stack() -> list[FrameType]:
    """Return this thread's frames, the innermost first."""
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
