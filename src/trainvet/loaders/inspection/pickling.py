"""What a worker could not be given if it were spawned, and not forked."""

import io
import os
import pickle
from contextlib import suppress
from types import FunctionType
from typing import Any

_MAX_OBJECTS, _MAX_ITEMS = 20_000, 200  # a longer list or dict holds data
# multiprocessing sends these in ways of its own, and only while it starts a process.
_SENT_OTHERWISE = ("multiprocessing", "ctypes", "_ctypes", "socket")
_PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")


class _Found(Exception):
    pass


class _Search(pickle.Pickler):
    """Leaves out data, and runs no method by which a class pickles itself: it may change it."""

    seen = 0
    last: object = None

    def persistent_id(self, value: Any) -> int | None:
        self.seen, kind = self.seen + 1, type(value)
        if issubclass(kind, FunctionType | type):
            if "<" in value.__qualname__:
                raise _Found(_local_text(value))
            return 0
        if issubclass(kind, list | tuple | dict | set):
            return 0 if len(value) > _MAX_ITEMS or self.seen > _MAX_OBJECTS else None
        if issubclass(kind, io.FileIO | io.BufferedReader | io.TextIOWrapper):
            raise _Found("an open file")
        is_own = any(isinstance(getattr(kind, m, 0), FunctionType) for m in _PICKLING_METHODS)
        package = kind.__module__.partition(".")[0]
        if is_own or package in (*_SENT_OTHERWISE, "numpy", "pyarrow") or kind in (str, bytes):
            return 0
        self.last = value
        return None if self.seen <= _MAX_OBJECTS else 0


def _local_text(value: Any) -> str:
    if value.__name__ != "<lambda>":
        return f"`{value.__name__}`, which is defined inside a function"
    code = value.__code__
    return f"the lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"


def unpicklable_in(value: object) -> str | None:
    """Return text such as "an open file". None means only that nothing was found."""
    search = _Search(io.BytesIO())
    with suppress(Exception):  # of the user's objects
        try:
            search.dump(value)
        except _Found as found:
            return str(found)
        except TypeError as error:
            if "pickle" in str(error):
                kind = type(search.last)
                return f"a {kind.__module__}.{kind.__name__}"
    return None
