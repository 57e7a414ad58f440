"""Learning rates and shapes in parameter groups. Checks import this, so it imports no torch."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from trainvet.core.text import listing, rounded

Shape = tuple[int, ...]


def group_lrs(groups: Iterable[Mapping[str, Any]]) -> list[float]:
    """Return each group's learning rate, or 0 where Adafactor has None and computes its own."""
    return [float(group.get("lr") or 0.0) for group in groups]


def base_lr(group: Mapping[str, Any]) -> float:
    """Return the learning rate that the group was given, before any scheduler changed it."""
    return float(group.get("max_lr", group.get("initial_lr", group.get("lr"))) or 0.0)


def is_same_lr(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)  # one may have been rounded to float32


def format_lrs(lrs: Iterable[float]) -> str:
    return listing(list(dict.fromkeys(rounded(lr, 6) for lr in lrs)), 4)


def shape_of(value: Any) -> Shape | None:
    """Return a tensor's shape, or None for a lazy parameter or any other value."""
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor):
        return None
    is_lazy = issubclass(type(value), torch.nn.parameter.UninitializedTensorMixin)
    return None if is_lazy else tuple(value.shape)


def count_values(parameters: Iterable[Any]) -> int:
    return sum(math.prod(shape) for p in parameters if (shape := shape_of(p)) is not None)


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
