"""What the script does with the gradients between a backward pass and an update."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from trainvet.loop.events import Backward, Forward, Op, Update
from trainvet.loop.frames import Site
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import norms, tensor_marks, tensors_in

Clipped = Literal[
    "fresh", "partial", "scaled", "no parameters", "not yet computed", "already applied"
]

_ALIASES = ("data", "detach", "detach_")
_KEEP_NO_COPY = (
    *("zero_", "_foreach_zero_", "fill_", "requires_grad_", "norm", "linalg_vector_norm"),
    *("isnan", "isinf", "isfinite", "abs", "mean", "max", "sum"),
)


@dataclass
class Clip:
    function: str
    step: int
    parameters: list[Tensor]
    limit: float
    scale: float


class GradientUse(Observer):
    codes = ("clip-order", "stale-gradients", "discarded-gradients")

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.clips: dict[tuple[Site, Clipped], Clip] = {}  # the first of each kind on each line
        # The script has read their gradients, as SAM and PCGrad do, so clearing loses nothing.
        self.copied: set[Backward] = set()
        self._gradients = tensor_marks()
        self._follows_update = False
        self._unsettled: dict[Site, Clip] = {}  # fresh, unless a backward pass adds to them

    def before_forward(self, forward: Forward) -> None:
        self._follows_update = False

    def after_update(self, update: Update) -> None:
        self._follows_update = True
        self._settle()

    def _settle(self) -> None:
        held = self.recorder.gradients.held
        for site, clip in self._unsettled.items():
            gradients = (held.get(id(parameter)) for parameter in clip.parameters)
            is_partial = any(g and len(g.sources) > 1 for g in gradients)
            self.clips.setdefault((site, "partial" if is_partial else "fresh"), clip)
        self._unsettled = {}

    def after_backward(self, backward: Backward) -> None:
        self._settle()
        self._gradients = tensor_marks()
        for gradient in self.recorder.gradients.held.values():
            if (tensor := gradient.tensor()) is not None:
                self._gradients[tensor] = backward

    def after_op(self, op: Op, result: Any) -> None:
        if self.recorder.forward or op.name in _KEEP_NO_COPY:
            return
        for backward in filter(None, map(self._gradients.get, tensors_in(op.args, 2))):
            if op.name in _ALIASES:
                self._gradients[result] = backward
            elif isinstance(result, Tensor) or op.name in ("numpy", "__setitem__"):
                self.copied.add(backward)

    def on_clip(self, function: str, parameters: list[Tensor], limit: float) -> None:
        if math.isinf(limit):  # which only measures the norm
            return
        recorder = self.recorder
        tensors = {id(p): p.grad for p in parameters if p.grad is not None}
        held = list(filter(None, map(recorder.gradients.held.get, tensors)))
        assigned = [t for key, t in tensors.items() if key not in recorder.gradients.held]
        scale = max((g.scale for g in held if g.sources), default=1.0)
        clip, site = Clip(function, recorder.step, parameters, limit, scale), recorder.site()
        clipped: Clipped
        if not parameters:
            clipped = "no parameters"
        elif scale > 1 and limit < max(scale / 100, 100):  # a larger one has been scaled too
            clipped = "scaled"
        elif any(g.sources or not g.used_by for g in held) or any(norms(assigned)):
            self._unsettled[site] = clip
            return
        else:
            clipped = "already applied" if self._follows_update and held else "not yet computed"
        self.clips.setdefault((site, clipped), clip)
