"""What an operator had got where it made a bad value."""

import math
from typing import Any

import torch
from torch import Tensor

from trainvet.findings import Origin
from trainvet.loop.tensors import dtype_text
from trainvet.loop.tracing.cause import Cause, Kind
from trainvet.loop.tracing.operation import Operation, floats_of, largest

_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")  # they soon overflow in float64 too
_MAX_OPERANDS = 3


def own_cause(
    operation: Operation, output: int, where: Tensor, origin: Origin, saved: list[Tensor]
) -> Cause:
    """Describe the first of the elements `where` of an output.

    `saved` holds what the running autograd node has read from the forward pass.
    """
    result = floats_of(operation.outputs[output])
    assert result is not None
    first = torch.unravel_index(where.flatten().byte().argmax(), where.shape) if where.ndim else ()
    index = tuple(map(int, first))
    tensors = [values for values in map(floats_of, operation.operands) if values is not None]
    wide = operation.rerun_in_float64()
    exact = math.nan if wide is None else _at(wide[output], index, result.shape)
    kind: Kind = "undefined"
    if tensors and not tensors[0].numel():
        kind = "empty"
    elif math.isfinite(exact) or operation.kernel in _EXPONENTIALS:
        kind = "overflow"
    if origin.phase == "update" or not (operation.is_pointwise or kind == "overflow"):
        operands = []  # they would tell the user nothing
    elif saved and kind != "overflow":
        operands = [_at(tensor, index, result.shape) for tensor in saved]
    elif operation.is_pointwise:
        numbers = (o for o in operation.operands if torch.is_tensor(o) or type(o) in (int, float))
        operands = [_at(number, index, result.shape) for number in numbers]
    else:
        operands = list(map(largest, tensors))
    made_by = operation.kernel == "div" and getattr(operation.arguments[0], "grad_fn", None)
    return Cause(
        origin=origin,
        kind=kind,
        value=float(result[index]),
        kernel=operation.kernel,
        operands=tuple(operands[:_MAX_OPERANDS]),
        is_elementwise=operation.is_pointwise,
        dtype=dtype_text(result),
        limit=torch.finfo(result.dtype).max,
        exact=exact if math.isfinite(exact) else None,
        divides_loss=type(made_by).__name__.startswith("NllLoss"),
    )


def _at(operand: Any, index: tuple[int, ...], shape: torch.Size) -> float:
    """Return the operand's element that meets this one of the result, or else its largest."""
    if not isinstance(operand, Tensor):
        return float(operand)
    values = floats_of(operand)
    values = operand.float() if values is None else values
    sizes = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.ndim <= len(shape) and all(own in (1, other) for own, other in sizes):
        return float(values.expand(shape)[index])
    return largest(values)
