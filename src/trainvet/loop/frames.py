"""Where in the user's own code something happens."""

import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainvet.findings import Origin, Phase
from trainvet.user_code.tracebacks import PACKAGE_FOLDER, is_library_file

_NOT_THE_USERS = (PACKAGE_FOLDER, "<frozen ", "<eval_with_key")


class Site(NamedTuple):
    """The innermost line of the user's code, and the innermost module that was running."""

    file: str = ""  # empty if all of the program is installed packages
    line: int = 0
    module: nn.Module | None = None

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def origin(
        self, folder: str, phase: Phase, op: str | None = None, module: str | None = None
    ) -> Origin:
        """Return it as a finding's origin, with a path that is relative to `folder`."""
        file = self.file and (_cell_of(self.file) or os.path.abspath(self.file))
        return Origin(phase, op, module, file.removeprefix(folder + os.sep), self.line)


def _cell_of(file: str) -> str | None:
    """Return a name such as "In[2]" if this is a notebook's cell."""
    with suppress(KeyError, AttributeError, TypeError):  # no IPython, no shell, or no cell
        return str(sys.modules["IPython"].get_ipython().compile.format_code_name(file)[1])
    return None


@functools.cache
def is_users_file(file: str) -> bool:
    if file == "<string>":  # `python -c`, which is also how multiprocessing starts a process
        return not any(argument.startswith("from multiprocessing") for argument in sys.orig_argv)
    return not (file.startswith(_NOT_THE_USERS) or is_library_file(file))


def is_users_class(kind: type) -> bool:
    """Whether the user wrote it, and it is not from an installed package."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users_file(file) if file else kind.__module__ == "__main__"


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield this frame or the running one, and then its callers."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def objects_running(method: str) -> Iterator[Any]:
    """Yield `self` of each running method of this name, the innermost first."""
    return (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == method)


def users_frames(frames: Iterable[FrameType] | None = None) -> Iterator[FrameType]:
    frames = stack() if frames is None else frames
    return (frame for frame in frames if is_users_file(frame.f_code.co_filename))


def innermost_users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def site_of(frame: FrameType, module: nn.Module | None = None) -> Site:
    return Site(frame.f_code.co_filename, frame.f_lineno, module)


def site_here(module: nn.Module | None = None) -> Site:
    frame = innermost_users_frame()
    return site_of(frame, module) if frame else Site(module=module)


def sites_of(error: BaseException) -> list[Site]:
    """Return the user's lines that an exception passed, the innermost first."""
    passed = reversed(list(traceback.walk_tb(error.__traceback__)))
    sites = (Site(frame.f_code.co_filename, line) for frame, line in passed)
    return [site for site in sites if is_users_file(site.file)]


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a frame's variables, without making the frame keep its tensors alive."""
    scope = frame.f_locals
    variables = dict(scope)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & 1:  # then `scope` is a lasting copy
        for name, value in variables.items():
            if issubclass(type(value), Tensor | tuple | list | dict):
                del scope[name]
    return variables


def is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_users_file(value.__code__.co_filename)
