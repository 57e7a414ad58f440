"""A step that has gone wrong, from when it is noticed until its incident is written."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainvet.loop.frames import Site
from trainvet.loop.graph import nodes_behind
from trainvet.loop.incidents.incident import Kind
from trainvet.loop.incidents.micro_step import MicroStep
from trainvet.loop.tensors import local_values
from trainvet.loop.watching.readings import Reading, is_bad
from trainvet.loop.watching.watched_model import Slot
from trainvet.stats.curves.spikes import Spike


@dataclass(eq=False)
class Fault:
    kind: Kind
    step: int
    site: Site
    bad: MicroStep
    good: MicroStep | None
    position: int = 0  # of the bad micro-step among those of its update
    scale: float = 1.0
    parameters: list[Tensor] = field(default_factory=list)  # whose gradients or values are bad
    buffers: list[Slot] = field(default_factory=list)  # that it has spoilt
    earliest_step: int | None = None  # whose update may be to blame instead, if that is unsure
    spike: Spike | None = None
    may_use_float16: bool = False
    has_inf: bool = False  # in a gradient, before clipping has turned that into NaN
    is_repaired: bool = False  # the script has made its gradients finite
    is_routine: bool = False  # an overflow that is no fault, unless another rank has seen more
    is_handled: bool = False


def kind_of(reading: Reading) -> Kind | None:
    if is_bad(reading.loss):
        return "loss"
    if reading.spoilt_buffers:
        return "buffer"
    return "gradient" if is_bad(reading.gradient_norm) else None


def may_use_float16(roots: list[Any]) -> bool:
    """Whether the graph has float16 gradients, or compiled or checkpointed nodes that hide them."""
    return any(
        type(node).__name__ in ("CompiledFunctionBackward", "CheckpointFunctionBackward")
        or not hasattr(node, "_input_metadata")  # as in torch 2.3
        or any(gradient.dtype == torch.float16 for gradient in node._input_metadata)
        for node in nodes_behind(roots)
    )


def has_inf(parameters: list[Tensor]) -> bool:
    gradients = (parameter.grad for parameter in parameters if parameter.grad is not None)
    return any(local_values(gradient).isinf().any() for gradient in gradients)


class Overflows:
    """Tells a scaler's routine overflows from a NaN that it would hide for ever.

    A scaler raises its scale until the gradients overflow, so those of a new or just raised scale
    are routine. Later ones come from an outlier, and leave an Inf in the first layer that they
    reach. NaN with no Inf anywhere is the mark of 0 * Inf or 0 / 0, which no scale cures. But
    Inf - Inf looks the same, so it is routine near a scale at which an outlier has overflowed. A
    true NaN that is frequent enough to matter soon drives the scale below that.
    """

    _MIN_GOOD_STEPS = 3
    _NEAR_RATIO = 16
    _HARMLESS_SCALE = 1.0
    _HARMLESS_IN_FLOAT32 = 2.0**64

    def __init__(self) -> None:
        self._good_scale, self._good_steps = 0.0, 0
        self._outlier_scale = math.inf

    def note_good(self, scale: float) -> None:
        self._good_steps = self._good_steps + 1 if scale <= self._good_scale else 1
        self._good_scale = scale

    def is_routine(self, fault: Fault) -> bool:
        harmless = self._HARMLESS_SCALE if fault.may_use_float16 else self._HARMLESS_IN_FLOAT32
        if fault.scale < harmless:
            return False
        if fault.scale > self._good_scale or self._good_steps < self._MIN_GOOD_STEPS:
            return True
        if fault.has_inf:
            self._outlier_scale = fault.scale
        return fault.scale * self._NEAR_RATIO >= self._outlier_scale
