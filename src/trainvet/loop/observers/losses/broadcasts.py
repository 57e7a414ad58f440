"""Losses in which each prediction meets every target.

Two tensors that differ only in axes of size 1, such as (N, 1) and (N,), broadcast to all pairs. The
result is followed through element-wise operations and sums. It counts if it ends as one number.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainvet.loop.events import Op
from trainvet.loop.frames import Site, is_users_class
from trainvet.loop.graph import ADD_AN_AXIS
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tensors import has_plain_values, tensor_marks

_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"}
_DIFFERENCES = {"sub", "rsub", "subtract"}
_ARITHMETIC = {*_DIFFERENCES, "add", "mul", "multiply", "div", "truediv", "rdiv", "where"}
_KEEP_PAIRS = {
    *(_ARITHMETIC | _LOSSES),
    *("pow", "square", "sqrt", "abs", "neg", "exp", "log", "log1p", "cosh", "relu", "softplus"),
    *("clamp", "clip", "minimum", "maximum", "sum", "mean", "nanmean", "norm", "squeeze"),
    *("detach", "data", "clone", "to", "float", "double", "cpu"),
}
_LAST_STEP = 50

Shape = tuple[int, ...]


@dataclass(eq=False)
class Broadcast:
    op: str
    site: Site
    step: int
    shapes: tuple[Shape, Shape]
    result: Shape
    may_be_meant: bool
    may_rank: bool  # it compares two outputs, which is a residual only if it is then squared
    loss: str | None = None  # the loss function that has met it, if it is not written by hand
    is_trained_on: bool = False


class LossBroadcasts(Observer):
    codes = ("loss-broadcast",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._outer_products: set[tuple[str, int]] = set()  # lines that pair unequal lengths too
        self._found: dict[tuple[str, int], Broadcast] = {}  # by file and line
        self._marks = tensor_marks()
        self._new_axes = tensor_marks()  # where a tensor got one, as by `x[:, None]`

    @property
    def found(self) -> list[Broadcast]:
        return [found for line, found in self._found.items() if line not in self._outer_products]

    def blames(self, site: Site, op: str) -> bool:
        return any((found.op, found.site[:2]) == (op, site[:2]) for found in self.found)

    def after_op(self, op: Op, result: Any) -> None:
        name = op.name.strip("_")
        is_pairwise = name in ("min", "max") and isinstance(op.argument(1, "other"), Tensor)
        if self.recorder.step > _LAST_STEP:
            return
        if name in ADD_AN_AXIS or name in _KEEP_PAIRS:
            self._follow_new_axis(name, op.argument(0, "input"), result)
        if not (name in _KEEP_PAIRS or is_pairwise):
            return
        operands = [t for t in (*op.args, *op.kwargs.values()) if isinstance(t, Tensor)]
        if not all(map(has_plain_values, (result, *operands))):
            return
        broadcast = self._inherited(name, operands) or self._started(name, operands)
        if broadcast is None:
            return
        is_uneven = name in _LOSSES and operands[0].shape != operands[1].shape
        if is_uneven and all(operand.numel() > 1 for operand in operands[:2]):
            broadcast.loss = name
        broadcast.may_rank &= name not in ("pow", "square")
        is_a_loss = result.requires_grad or broadcast.op in _DIFFERENCES
        may_be_meant = broadcast.may_be_meant or broadcast.may_rank
        if broadcast.loss or (result.numel() == 1 and is_a_loss and not may_be_meant):
            known = self._found.setdefault(broadcast.site[:2], broadcast)
            known.is_trained_on |= result.requires_grad
        elif result.numel() > 1:
            self._marks[result] = broadcast

    def _inherited(self, name: str, operands: list[Tensor]) -> Broadcast | None:
        marked = [t for t in operands if t in self._marks] if self._marks else []
        if not marked:
            return None
        broadcast: Broadcast = self._marks[marked[0]]
        pairs, is_summed = math.prod(broadcast.result), marked[0].shape != broadcast.result
        for other in operands[1:] if name == "where" else operands:
            # With a true matrix, or with other values for each row's sum, the pairs were meant.
            is_alike = other.numel() >= pairs or (is_summed and other.numel() > 1)
            if is_alike and other not in self._marks:
                return None
        return broadcast

    def _started(self, name: str, operands: list[Tensor]) -> Broadcast | None:
        if len(operands) < 2 or not (name in _ARITHMETIC or name in _LOSSES):
            return None
        first, second = operands[-2:] if name == "where" else operands[:2]
        # Where both have been given axes, as in quantile regression, the pairs are meant.
        is_aligned = first.ndim == second.ndim and not (name in _LOSSES and first.ndim == 2)
        if is_aligned:
            return None
        if _long_axes(first) != _long_axes(second):
            if len(_long_axes(first)) == len(_long_axes(second)) == 1:
                self._outer_products.add(self.recorder.site()[:2])
            return None
        result = tuple(np.broadcast_shapes(first.shape, second.shape))
        if math.prod(result) == first.numel():
            return None
        site, shapes = self.recorder.site(), (tuple(first.shape), tuple(second.shape))
        may_be_meant = self._may_be_meant(name, first, second, site)
        may_rank = first.requires_grad and second.requires_grad and name != "mul"
        return Broadcast(name, site, self.recorder.step, shapes, result, may_be_meant, may_rank)

    def _follow_new_axis(self, name: str, given: Any, result: Any) -> None:
        if not (isinstance(given, Tensor) and isinstance(result, Tensor)):
            return
        if name in ADD_AN_AXIS and result.ndim > given.ndim:
            self._new_axes[result] = self.recorder.site()
        elif result.ndim == given.ndim and (site := self._new_axes.get(given)):
            self._new_axes[result] = site

    def _may_be_meant(self, name: str, first: Tensor, second: Tensor, site: Site) -> bool:
        """Whether it looks like a table of distances, a pinball loss or a layer's arithmetic."""
        return (
            first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
            or any(isinstance(operand, nn.Parameter) for operand in (first, second))
            or (name == "mul" and any(map(_are_quantile_levels, (first, second))))
            or site in (self._new_axes.get(first), self._new_axes.get(second))
            or (site.module is not None and not is_users_class(type(site.module)))
        )


def _are_quantile_levels(tensor: Tensor) -> bool:
    """Such as 0.1, 0.5, 0.9, or 1 less than those, which a pinball loss pairs with each error."""
    if tensor.requires_grad or tensor.ndim != 1 or not tensor.is_floating_point():
        return False
    sizes = tensor.abs()
    is_ordered = (tensor.diff() > 0).all() or (tensor.diff() < 0).all()
    return len(tensor) > 2 and bool(is_ordered and sizes.min() > 0 and sizes.max() < 1)


def _long_axes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]
