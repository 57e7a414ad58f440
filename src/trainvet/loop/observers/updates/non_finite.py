"""NaN and Inf in the weights and buffers, and where a scaler's overflows arise."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainvet.loop.events import Backward, Forward, Op, Update
from trainvet.loop.frames import Site
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import is_finite, local_values, norms, tensors_in


class Spoilt(NamedTuple):
    update: Update  # after which it was found
    buffers: list[tuple[nn.Module, str]]
    has_nan: bool


class NonFinite(Observer):
    codes = ("non-finite-step", "skipped-steps")

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.buffers: Spoilt | None = None
        self.weights: tuple[Update, list[Tensor]] | None = None
        self.gradients: dict[Backward, list[Tensor]] = {}  # the parameters, for the first and last
        self.output: Site | None = None  # of the first module to give one, after a bad loss
        self.may_use_float16 = False
        self._finite_buffers: dict[tuple[nn.Module, str], None] = {}  # a mask may start with -Inf
        self._seen: set[nn.Module] = set()
        self._looks_at_outputs = False

    def after_op(self, op: Op, result: Any) -> None:
        if isinstance(result, Tensor) and result.dtype == torch.float16:
            self.may_use_float16 = True

    def before_forward(self, forward: Forward) -> None:
        hides_its_ops = isinstance(forward.module, nn.DataParallel | torch.jit.ScriptModule)
        self.may_use_float16 |= hides_its_ops or self.recorder.has_missed_ops
        if forward.module in self._seen:
            return
        for module in set(forward.module.modules()) - self._seen:
            self._seen.add(module)
            for name, buffer in module.named_buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer) and not buffer.is_meta and is_finite(buffer):
                    self._finite_buffers[module, name] = None

    def after_module(self, module: nn.Module, output: Any) -> None:
        if self._looks_at_outputs and not all(map(is_finite, tensors_in(output, 2))):
            self.output, self._looks_at_outputs = self.recorder.site(), False

    def after_backward(self, backward: Backward) -> None:
        self._looks_at_outputs = self.output is None and backward.has_bad_loss
        held = self.recorder.gradients.held.values()
        suspects = [g.parameter for g in held if not math.isfinite(g.norm)]
        if bad := [p for p in suspects if p.grad is not None and not is_finite(p.grad)]:
            self.gradients = {**dict(list(self.gradients.items())[:1]), backward: bad}

    def after_update(self, update: Update) -> None:
        if self.weights is None and (bad := _non_finite(update.parameters)):
            self.weights = update, [update.parameters[index] for index in bad]
        if self.buffers is None:
            found = [(key, getattr(*key, None)) for key in self._finite_buffers]
            buffers = [(key, buffer) for key, buffer in found if buffer is not None]
            if spoilt := [buffers[index] for index in _non_finite([b for _, b in buffers])]:
                has_nan = any(local_values(buffer).isnan().any() for _, buffer in spoilt)
                self.buffers = Spoilt(update, [key for key, _ in spoilt], has_nan)


def _non_finite(tensors: list[Tensor]) -> list[int]:
    """Return their positions. A norm finds the suspects with one wait for the device."""
    floats = [index for index, tensor in enumerate(tensors) if tensor.is_floating_point()]
    measured = zip(floats, norms([tensors[index] for index in floats]), strict=True)
    return [n for n, norm in measured if not math.isfinite(norm) and not is_finite(tensors[n])]
