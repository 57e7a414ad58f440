"""Reading single elements for a report: the first NaN or Inf, and the values of a tiny tensor."""

from collections.abc import Sequence
from operator import getitem
from typing import Literal, NamedTuple

from trainvet.core import boxes
from trainvet.core.boxes import ELEMENTS_PER_ARRAY
from trainvet.core.dtypes import decode
from trainvet.core.tensor import Tensor
from trainvet.core.tensor_data.chunked import Chunked
from trainvet.core.tensor_data.sparse import Sparse
from trainvet.core.tree import Scalar, Symbol
from trainvet.stats.dense_layout import MAX_TINY_SIZE
from trainvet.stats.kernel import magnitudes
from trainvet.stats.reading.read_tasks import ReadPlan, ReadTask
from trainvet.stats.summary import Summary

_MAX_BYTES_PER_SHOWN_ELEMENT = 1024
_ELEMENTS_PER_PROBE = 1 << 14


class Suspect(NamedTuple):
    """A box that holds a NaN or Inf, and the index of its first one if that is known."""

    box: boxes.Box
    first: tuple[int, ...] | None = None

    @classmethod
    def of(cls, task: ReadTask, position: int | None) -> "Suspect":
        """`position` is that of the first one among the task's stored values."""
        plan, shape = task.part or task.plan, boxes.shape_of(task.box)
        if position is None or plan is None:
            return cls(task.box)
        steps = [step for step, n in zip(plan.data.order or (), shape, strict=True) if n > 1]
        if position and steps != sorted(steps, reverse=True):  # another may have a lower index
            return cls(task.box)
        return cls(task.box, tuple(map(getitem, task.box, boxes.unravel(position, shape))))


def first_index(
    plan: ReadPlan, suspects: Sequence[Suspect], kind: Literal["nan", "inf"], count: int
) -> tuple[int, ...] | None:
    """Return the index of the first NaN or Inf in row-major order, whatever the strides."""
    best = min((index for _, index in suspects if index is not None), default=None)
    candidates = [box for box, index in suspects if index is None]
    if not candidates:
        return best
    import numpy as np

    test = np.isnan if kind == "nan" else np.isinf
    if isinstance(plan.data, Sparse):
        hits = (positions[test(magnitudes(values))] for positions, values in plan.data.entries())
        position = min((int(hit.min()) for hit in hits if hit.size), default=None)
        return None if position is None else boxes.unravel(position, plan.tensor.shape)
    # Where they are common, as in a masked grid, the first one is near the start.
    limit = _ELEMENTS_PER_PROBE if count > plan.tensor.size / 8 else ELEMENTS_PER_ARRAY
    for candidate in sorted(candidates, key=boxes.corner):
        for box in boxes.split(candidate, limit, plan.data.order):
            # Nothing in a box comes before its corner, and the corners only increase.
            if best is not None and boxes.corner(box) >= best:
                break
            hit = test(magnitudes(decode(plan.tensor.element, plan.data.read(box))))
            if hit.any():
                inside = boxes.unravel(int(hit.argmax()), hit.shape)
                index = tuple(axis[step] for axis, step in zip(box, inside, strict=True))
                best = index if best is None else min(best, index)
    return best


def tiny_values(tensor: Tensor, summary: Summary | None) -> tuple[Scalar, ...] | None:
    """Return all its values in row-major order, or None if they are too large or not printable."""
    dtype = tensor.element
    is_large = tensor.size > MAX_TINY_SIZE or dtype.size > _MAX_BYTES_PER_SHOWN_ELEMENT
    if is_large or dtype.raw_dtype[0] == "V":
        return None
    if summary is not None and _sample_is_the_tensor(tensor, summary):
        kind = bool if dtype.kind == "bool" else int if dtype.kind == "int" else float
        return tuple(map(kind, memoryview(summary.sample).cast("d")))
    values = decode(dtype, tensor.read()).reshape(-1)
    if values.dtype.kind == "U":
        codes = values.view("u4")  # Python has no text for a code point out of range
        return tuple(values.tolist()) if codes.max(initial=0) <= 0x10FFFF else None
    if values.dtype.kind in "biufcS":
        return tuple(values.tolist())
    return tuple(Symbol(str(value)) for value in values)


def _sample_is_the_tensor(tensor: Tensor, summary: Summary) -> bool:
    """True for most tiny tensors, which then need neither NumPy nor a second read."""
    order = getattr(tensor.data, "order", None) or ()
    return (
        len(summary.sample) == 8 * tensor.size
        and not isinstance(tensor.data, Sparse)
        and (not isinstance(tensor.data, Chunked) or tensor.data.is_row_major)
        and tensor.element.kind != "complex"
        and tensor.element.values_per_element == 1
        and list(order) == sorted(order, reverse=True)
        and (tensor.element.kind != "int" or max(-summary.min, summary.max) < 2**53)
    )
