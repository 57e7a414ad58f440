"""Optimizer state that would break the first steps after a resume."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.core import boxes
from trainvet.core.dtypes import widen
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, percent
from trainvet.findings import Finding, FindingType, check

if TYPE_CHECKING:
    from trainvet.contents.measured import Contents

# Below this, a gradient's square underflows even in float32, and the step is negligible anyway.
_MIN_LIVE_MOMENT = 1e-15
DEAD_MOMENTS = FindingType(
    "dead-moments",
    "warning",
    cause="Adam's `exp_avg_sq` is 0 where `exp_avg` is not, usually after saving as float16.",
    cure="Adam will divide by almost nothing there, and the loss can explode on resume. Save "
    "optimizer state as float32, and resume this one with a new optimizer.",
)


@check
def dead_moments(contents: Contents) -> Iterator[Finding]:
    """Adam divides by the root of `exp_avg_sq`, which underflows in float16 before `exp_avg`."""
    optimizers = contents.structure.optimizers
    for optimizer in optimizers if optimizers and contents.measured.with_zeros() else ():
        for key, state in optimizer.states():
            mean, square = state.get("exp_avg"), state.get("exp_avg_sq")
            if not (isinstance(mean, Tensor) and isinstance(square, Tensor)):
                continue
            of_square = contents.summary_of(square)
            if not (of_square and of_square.zeros and _are_comparable(mean, square)):
                continue
            of_mean = contents.summary_of(mean)
            # Parameters that never had a gradient leave the same zeros in both.
            if of_mean and of_mean.zeros == of_square.zeros and square.dtype != "float16":
                continue
            if dead := _count_dead(mean, square):
                share = percent(dead, square.size)
                message = f"is 0 in {count(dead, 'element')} ({share}) where exp_avg is not"
                if parameter := optimizer.parameter_names.get(repr(key)):
                    message += f", in the state of {parameter}"
                yield DEAD_MOMENTS(message, (*optimizer.path, "state", key, "exp_avg_sq"))


def _are_comparable(mean: Tensor, square: Tensor) -> bool:
    """Optimizers with 8-bit state store codes, whose zeros mean something else."""
    is_float = all(t.element.kind == "float" and t.element.size > 1 for t in (mean, square))
    is_dense = mean.layout == square.layout == "strided"
    return is_float and is_dense and mean.shape == square.shape and mean.has_data


def _count_dead(mean: Tensor, square: Tensor) -> int:
    dead = 0
    for box in boxes.split(boxes.full(mean.shape), boxes.ELEMENTS_PER_ARRAY):
        is_zero = widen(square.element, square.read(box)) == 0
        if is_zero.any():
            is_live = abs(widen(mean.element, mean.read(box))) > _MIN_LIVE_MOMENT
            dead += int((is_zero & is_live).sum())
    return dead
