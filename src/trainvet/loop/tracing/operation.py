"""One run of an ATen operator, which can be repeated on other values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from trainvet.loop.tensors import local_values

HUGE = 1e15  # no feature is meant to be this large
STAND_IN = 0.5  # for a bad value: log, sqrt, acos, atanh and division all accept it
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WIDER = dict.fromkeys(_DTYPES, torch.float64) | {torch.complex64: torch.complex128}
_UNDECLARED_WRITES = ("running_mean", "running_var")  # batch norm's schemas do not mark them


def floats_of(value: Any) -> Tensor | None:
    """Return a view of a tensor's stored numbers as real ones, or None if it has no such thing."""
    if not isinstance(value, Tensor) or value.is_meta or value.is_nested:
        return None
    if value.layout not in (torch.strided, torch.sparse_coo):
        return None
    values = local_values(value)
    # Autograd's symbolic zeros, and the parameters that FSDP has freed, have no memory to read.
    if values._is_zerotensor() or (values.numel() and not values.untyped_storage().nbytes()):
        return None
    if values.is_complex():
        values = torch.view_as_real(values.conj() if values.is_conj() else values)
    return values if values.dtype in _DTYPES else None


def bad_elements(value: Any) -> Tensor | None:
    """Return where `floats_of(value)` is NaN or Inf, or None if that is nowhere."""
    if (values := floats_of(value)) is None:
        return None
    bad = ~values.isfinite()
    return bad if bad.any() else None


def largest(values: Tensor) -> float:
    """Return the finite value that is furthest from 0."""
    low, high = map(float, values.nan_to_num(0, 0, 0).aminmax()) if values.numel() else (0.0, 0.0)
    return low if -low > high else high


class Operation:
    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._function, self._call = function, (args, kwargs)
        self._schema = getattr(function, "_schema", None)  # a higher-order operator has none
        self.kernel: str = function.__name__.partition(".")[0].strip("_")
        tags = getattr(function, "tags", ())
        self.is_view: bool = getattr(function, "is_view", False) or torch.Tag.inplace_view in tags
        self.is_pointwise = torch.Tag.pointwise in tags or self.kernel in ("to_copy", "copy")
        self.arguments, self._structure = tree_flatten(self._call)
        self.operands = self.arguments  # as they were before it ran
        self.outputs: list[Any] = []

    @property
    def is_allocation(self) -> bool:
        """Whether its output is uninitialised memory."""
        return "empty" in self.kernel or self.kernel.startswith("resize")

    def keep_operands(self) -> None:
        written = set(map(id, self._written(*self._call)))
        self.operands = [a.clone() if id(a) in written else a for a in self.arguments]

    def run(self) -> Any:
        args, kwargs = self._call
        result = self._function(*args, **kwargs)
        self.outputs = self._outputs(result, args, kwargs)
        return result

    def rerun(self, change: Callable[[int, Any], Any]) -> list[Any] | None:
        """Return its outputs for other operands, or None if it cannot be repeated on them.

        `change` gets each operand's position and a copy of it.
        """
        if getattr(self._function, "namespace", None) != "aten":  # a collective would hang
            return None
        devices = {a.device for a in self.operands if isinstance(a, Tensor) and a.is_cuda}
        try:
            operands = [change(n, _copy(operand)) for n, operand in enumerate(self.operands)]
            args, kwargs = tree_unflatten(operands, self._structure)
            with torch.random.fork_rng(list(devices)):
                outputs = self._outputs(self._function(*args, **kwargs), args, kwargs)
        except (RuntimeError, TypeError):
            return None
        return outputs if _shapes(outputs) == _shapes(self.outputs) else None

    def rerun_in_float64(self) -> list[Any] | None:
        """Return its outputs in float64, with bad operands made finite so that overflows show."""

        def widen(position: int, operand: Any) -> Any:
            if (values := floats_of(operand)) is not None:
                values.nan_to_num_(STAND_IN, STAND_IN, STAND_IN)
            if isinstance(operand, Tensor):
                return operand.to(_WIDER.get(operand.dtype, operand.dtype))
            return _WIDER.get(operand, operand) if isinstance(operand, torch.dtype) else operand

        return self.rerun(widen)

    def _written(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        declared = self._schema.arguments if self._schema else ()
        given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
        names = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
        if given.get("training"):
            names += _UNDECLARED_WRITES
        return list(filter(torch.is_tensor, tree_leaves([given.get(name) for name in names])))

    def _outputs(self, result: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        found = [*tree_leaves(result), *self._written(args, kwargs)]
        return list({id(t): t for t in found if isinstance(t, Tensor)}.values())


def _copy(operand: Any) -> Any:
    if isinstance(operand, torch.Generator):
        return None  # the script's own must not advance
    return operand.clone() if isinstance(operand, Tensor) else operand


def _shapes(outputs: list[Any]) -> list[torch.Size | None]:
    return [None if values is None else values.shape for values in map(floats_of, outputs)]


def bad_input_value(field: Tensor) -> float | None:
    """Return the NaN, Inf or huge value that a field of a batch holds, unless it is a mask."""
    if (values := floats_of(field)) is None or not values.numel():
        return None
    lowest = float(values.min())
    if lowest < 0 and ((values == 0) | (values == lowest)).all() and values.max() == 0:
        return None
    bad = values[~values.isfinite()]
    value = float(bad[0]) if len(bad) else largest(values)
    return value if math.isnan(value) or abs(value) >= HUGE else None
