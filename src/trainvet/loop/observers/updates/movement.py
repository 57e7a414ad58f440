"""Whether the weights that get gradients move, judged by a sample of each tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from trainvet.loop.events import Backward, Update
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import sample_of

_MAX_LOOKS = 8  # at each parameter's gradient, and at its values


class Moved(NamedTuple):
    parameter: Tensor
    share: float  # of the sampled values that have had a gradient
    is_new_bias: bool  # it started at 0, where even the smallest update shows

    @property
    def is_half_precision(self) -> bool:
        return self.parameter.dtype in (torch.float16, torch.bfloat16)


class Movement(Observer):
    codes = ("no-update",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.moved: dict[int, Moved] = {}  # by the parameter's id, at the end
        self._first: dict[int, Tensor] = {}
        self._has_gradient: dict[int, list[Tensor]] = {}
        self._has_moved: dict[int, Tensor] = {}

    def after_backward(self, backward: Backward) -> None:
        for key, gradient in self.recorder.gradients.held.items():
            tensor, masks = gradient.tensor(), self._has_gradient.setdefault(key, [])
            if tensor is not None and not tensor.is_sparse and len(masks) < _MAX_LOOKS:
                masks.append(sample_of(tensor) != 0)
                if key not in self._first:
                    self._first[key] = sample_of(gradient.parameter)

    def after_update(self, update: Update) -> None:
        """Look during the run too, since early stopping may bring the first weights back."""
        if update.step < _MAX_LOOKS:
            self._look()

    def on_end(self) -> None:
        self._look()
        for key, has_moved in self._has_moved.items():
            parameter = self.recorder.gradients.ever[key]
            mask = torch.stack(self._has_gradient[key]).any(0)
            if mask.shape == has_moved.shape and mask.any():
                is_new_bias = parameter.ndim == 1 and not self._first[key].any()
                share = float(has_moved[mask].float().mean())
                self.moved[key] = Moved(parameter, share, is_new_bias)

    def _look(self) -> None:
        for key, first in self._first.items():
            now = sample_of(self.recorder.gradients.ever[key])
            if now.shape == first.shape and not now.is_meta:
                differs = now.to(first.device) != first
                self._has_moved[key] = differs | self._has_moved.get(key, differs)
