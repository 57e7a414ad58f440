"""Hooks into each call of a module or a torch function. Compiled code runs eagerly under them."""

import sys
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainvet.loop.events import Op
from trainvet.loop.frames import is_users_file
from trainvet.loop.hooks.patcher import Patcher

_TENSOR_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")  # others, as `shape`, are no op


class CallListener(Protocol):
    def enter_module(self, module: nn.Module, args: Any, kwargs: Any) -> None: ...
    def leave_module(self, module: nn.Module, output: Any, error: BaseException | None) -> None: ...
    def before_op(self, op: Op) -> None: ...
    def after_op(self, op: Op, result: Any) -> None: ...
    def compiling(self) -> None: ...


class CallHooks(TorchFunctionMode):
    """A mode, since TorchScript cannot compile a patched function. It holds for one thread."""

    def __init__(self, hooks: Patcher, listener: CallListener) -> None:
        self._hooks, self._listener = hooks, listener
        self._is_eager = False

    def install(self) -> None:
        self._hooks.patch(nn.Module, "_call_impl", self._call_module)
        self._hooks.patch(torch, "compile", self._compile)
        self._hooks.undo.enter_context(self)
        self._hooks.thread.sees_ops = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        hooks, kwargs = self._hooks, kwargs or {}
        is_ignored = hooks.is_paused or hooks.is_updating or torch.compiler.is_compiling()
        if is_ignored or not (name := _op_name(func)):
            return func(*args, **kwargs)
        op = Op(name, func, args, kwargs)
        hooks.tell(self._listener.before_op, op)
        result = func(*args, **kwargs)
        hooks.tell(self._listener.after_op, op, result)
        return result

    def _call_module(self, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # DataParallel's copies run in threads of their own, and an export is no part of the loop.
        if "_is_replica" in vars(module) or torch._C._is_tracing():
            return self._hooks.unobserved(call, module, *args, **kwargs)
        self._hooks.tell(self._listener.enter_module, module, args, kwargs)
        try:
            output = call(module, *args, **kwargs)
        except BaseException as error:
            self._hooks.tell(self._listener.leave_module, module, None, error)
            raise
        self._hooks.tell(self._listener.leave_module, module, output, None)
        return output

    def _compile(self, compile_: Any, /, model: Any = None, **options: Any) -> Any:
        """Call `torch.compile` in eager mode. Its wrapper is kept, as it renames state keys."""
        if not self._is_eager:
            self._is_eager = True
            if hasattr(torch.compiler, "set_stance"):
                self._hooks.undo.enter_context(torch.compiler.set_stance("force_eager"))
            else:  # before torch 2.6
                self._hooks.undo.enter_context(torch._dynamo.config.patch(disable=True))
        if isinstance(model, nn.Module) or is_users_file(sys._getframe(2).f_code.co_filename):
            self._hooks.tell(self._listener.compiling)
        return compile_(model, **options)


def _op_name(function: Any) -> str | None:
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
        return name if name in _TENSOR_ATTRIBUTES else None
    return None if name == "backward" else name
