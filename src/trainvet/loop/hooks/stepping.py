"""Hooks into the backward pass, the GradScaler, clipping and the optimizer's step."""

import math
import sys
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainvet.loop.frames import stack
from trainvet.loop.hooks.patcher import Patcher

_CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


class SteppingListener(Protocol):
    def before_backward(self, roots: list[Tensor]) -> None: ...
    def after_backward(self) -> None: ...
    def scaled(self, scaler: Any) -> None: ...
    def unscaled(self, optimizer: Any) -> None: ...
    def clipping(self, function: str, parameters: list[Tensor], limit: Any) -> None: ...
    def before_update(self, optimizer: Any, scaler: Any) -> None: ...
    def after_update(self) -> None: ...


def scale_of(scaler: Any) -> Tensor:
    """Return the scaler's factor as a tensor, since `get_scale` would wait for the device."""
    scale: Tensor = scaler._scale
    return scale


def has_skipped(scaler: Any, optimizer: Any) -> bool:
    """Whether the scaler has just skipped this optimizer's step. It waits for the device."""
    return any(map(bool, scaler._found_inf_per_device(optimizer).values()))


class SteppingHooks:
    def __init__(self, hooks: Patcher, listener: SteppingListener) -> None:
        self._hooks, self._listener = hooks, listener
        self._step_frame: FrameType | None = None  # of the outermost running optimizer step

    def install(self) -> None:
        patch, scaler = self._hooks.patch, torch.amp.GradScaler
        patch(torch.autograd, "backward", self._backward)
        patch(scaler, "scale", self._scale)
        patch(scaler, "unscale_", self._unscale)
        patch(scaler, "step", self._scaler_step)
        for owner in (nn.utils, nn.utils.clip_grad):
            for name in filter(vars(owner).__contains__, _CLIPS):
                patch(owner, name, self._clip)
        self._hooks.undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._hooks.undo.enter_context(register_optimizer_step_post_hook(self._after_step))

    def _backward(self, backward: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        given = [tensors] if isinstance(tensors, Tensor) else tensors
        roots = [root for root in given if isinstance(root, Tensor)]
        self._hooks.tell(self._listener.before_backward, roots)
        self._hooks.is_in_backward = True
        try:
            backward(tensors, *args, **kwargs)
        finally:
            self._hooks.is_in_backward = False
        self._hooks.tell(self._listener.after_backward)

    def _scale(self, scale: Any, scaler: Any, /, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaler.is_enabled():
            self._hooks.tell(self._listener.scaled, scaler)
        return scaled

    def _unscale(self, unscale: Any, scaler: Any, /, optimizer: Any) -> None:
        self._hooks.unobserved(unscale, scaler, optimizer)
        self._hooks.tell(self._listener.unscaled, optimizer)

    def _clip(self, clip: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value", math.inf))
        self._hooks.tell(self._listener.clipping, clip.__name__, tensors, limit)
        # torch warns of an empty generator, but not of an empty list.
        return self._hooks.unobserved(clip, tensors or parameters, *args, **kwargs)

    def _scaler_step(self, step: Any, scaler: Any, /, optimizer: Any, *a: Any, **k: Any) -> Any:
        """Report the update here, since the optimizer's hooks do not fire for a skipped step."""
        if not scaler.is_enabled():
            return step(scaler, optimizer, *a, **k)
        self._hooks.tell(self._listener.before_update, optimizer, scaler)
        result = self._hooks.unobserved(step, scaler, optimizer, *a, **k)
        self._hooks.tell(self._listener.after_update)
        return result

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Report the update. With a closure, wait until that has computed the gradients."""
        if torch.compiler.is_compiling():
            return None
        # A subclass or a wrapper fires the hook again. A step that raised has left the stack.
        if self._hooks.is_paused or (self._step_frame and self._step_frame in stack()):
            return None
        self._step_frame, self._hooks.is_updating = sys._getframe(1), False
        closure = args[1] if args[1:] else kwargs.get("closure")
        if not callable(closure):
            self._start_update(optimizer)
            return None

        def observed(*arguments: Any, **keywords: Any) -> Any:
            if self._hooks.is_updating:  # LBFGS calls it again and again
                return self._hooks.unobserved(closure, *arguments, **keywords)
            loss = closure(*arguments, **keywords)
            self._start_update(optimizer)
            return loss

        if args[1:]:
            return (args[0], observed, *args[2:]), kwargs
        return args, {**kwargs, "closure": observed}

    def _start_update(self, optimizer: Any) -> None:
        self._hooks.is_updating = True
        self._hooks.tell(self._listener.before_update, optimizer, None)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._step_frame is sys._getframe(1):
            if not self._hooks.is_updating:  # it has not called its closure
                self._start_update(optimizer)
            self._step_frame, self._hooks.is_updating = None, False
            self._hooks.tell(self._listener.after_update)
