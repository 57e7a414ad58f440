"""A dispatch mode that sees each of the script's operators, with the call that it belongs to."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tracing.calls import CallSite, Locator
from trainvet.loop.tracing.operation import Operation


class OperatorMode(TorchDispatchMode):
    """The base of such modes. Build one before the step, since it follows the recorder's events."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder
        self.locator = recorder.add(Locator(recorder))
        self.is_idle = False  # so it lets operators pass, and keeps what it knows
        self._undo = ExitStack()

    def start(self) -> None:
        if not self.locator.is_on:
            self.locator.reset()
            self.reset()
            self.locator.is_on = True
            # Each thread numbers its autograd nodes by itself.
            self._undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._undo.enter_context(self)

    def stop(self) -> None:
        self.locator.is_on = False
        self._undo.close()

    def reset(self) -> None:
        """Forget the last step."""

    def run(self, operation: Operation, call: CallSite) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor comes back here with its local tensors
        with torch._C.DisableTorchFunction():
            if self.is_idle or (self.recorder.hooks.thread.is_paused and not self.locator.update):
                return func(*args, **kwargs)
            operation = Operation(func, args, kwargs)
            return self.run(operation, self.locator.locate(operation.kernel))
