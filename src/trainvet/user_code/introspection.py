"""Looking into a function of the user's: its variables once it has returned, and its names."""

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any


def call_with_variables(call: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """Return its result, and the values of its variables. A profiler at work is left alone."""
    if sys.getprofile() is not None:
        return call(), []
    frames: list[FrameType] = []

    def keep_first_frame(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            sys.setprofile(None)
            frames.append(frame)

    sys.setprofile(keep_first_frame)
    try:
        return call(), list(frames.pop().f_locals.values()) if frames else []
    finally:
        if sys.getprofile() is keep_first_frame:
            sys.setprofile(None)


def names_used_by(code: CodeType) -> Iterator[str]:
    """Yield its global and attribute names, also those of comprehensions and inner functions."""
    yield from code.co_names
    for inner in code.co_consts:
        yield from names_used_by(inner) if isinstance(inner, CodeType) else ()
