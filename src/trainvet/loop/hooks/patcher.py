"""Patches that can be paused and removed."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

_set_frame_compiler = torch._C._dynamo.eval_frame.set_eval_frame


class _Thread(threading.local):
    is_paused = False
    is_in_module = False
    sees_ops = False


class Patcher:
    """While a listener, a worker or a backward pass runs, the patches are paused.

    So only the script's own calls are told.
    """

    def __init__(
        self, on_failure: Callable[[Exception], None], inner: "Patcher | None" = None
    ) -> None:
        """`inner` has patched torch before, and must not take our listener for the script."""
        self._on_failure, self._inner = on_failure, inner
        self.undo = ExitStack()
        self.thread = _Thread()
        self.is_in_backward = False  # for all threads, since autograd has one for each device
        self.is_updating = False
        self.is_off = False  # the listener has failed, and is told no more
        self.own_seconds = 0.0  # that the listener has taken
        self.missing: list[str] = []  # what this version of torch does not have

    def remove(self) -> None:
        self.undo.close()

    def patch(
        self,
        owner: Any,
        name: str,
        hook: Callable[..., Any],
        even_if_paused: bool = False,
        even_in_backward: bool = False,
    ) -> None:
        """Replace an attribute by `hook`, which gets the original function and its arguments."""
        if owner is None or (original := getattr(owner, name, None)) is None:
            self.missing.append(name)
            return

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # so that no hook becomes a graph break
                return original(*args, **kwargs)
            is_paused = self.thread.is_paused if even_in_backward else self.is_paused
            if is_paused and not even_if_paused:
                return original(*args, **kwargs)
            return hook(original, *args, **kwargs)

        if isinstance(owner, ModuleType):  # Pickle looks it up there, as for a process pool.
            patched.__module__ = owner.__name__
        setattr(owner, name, patched)
        self.undo.callback(setattr, owner, name, original)

    @property
    def is_paused(self) -> bool:
        return self.thread.is_paused or self.is_in_backward

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.thread.is_paused = self.thread.is_paused, True
        try:
            yield
        finally:
            self.thread.is_paused = before

    def unobserved(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, self.thread.is_paused = self.thread.is_paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self.thread.is_paused = before

    def tell(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a listener's method with the patches paused. `paused` is inlined for speed."""
        if self.is_off:
            return None
        before, self.thread.is_paused = self.thread.is_paused, True
        start, compiler = time.perf_counter(), _set_frame_compiler(None)
        try:
            return self._inner.unobserved(method, *arguments) if self._inner else method(*arguments)
        except Exception as error:
            return self._on_failure(error)
        finally:
            _set_frame_compiler(compiler)
            self.thread.is_paused = before
            self.own_seconds += time.perf_counter() - start
