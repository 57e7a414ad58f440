"""The tensors of a batch, by the names that a report gives them."""

from typing import Any

from torch import Tensor

from trainvet.loop.tensors import tensors_by_path
from trainvet.loop.tracing.operation import bad_input_value


def fields_of(value: Any) -> dict[str, Tensor]:
    """Return the tensors by names such as "0" or "targets.3.boxes", or "" for a bare tensor."""
    return {
        ".".join(key for key in map(str, path) if not key.startswith("_")): tensor
        for path, tensor in tensors_by_path(value, depth=6)
    }


def bad_fields(value: Any) -> list[str]:
    """Return the names of the fields that hold a NaN, an Inf or a huge value."""
    return [name for name, field in fields_of(value).items() if bad_input_value(field) is not None]


def are_equal(one: Any, other: Any) -> bool:
    """Compare two stored batches, or parts of them. A NaN equals a NaN."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool(equal_elements(one, other).all())
    if isinstance(one, dict) and isinstance(other, dict):
        return are_equal(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return type(one) is type(other) and bool(one == other)


def equal_elements(one: Tensor, other: Tensor) -> Tensor:
    return (one == other) | (one.isnan() & other.isnan())
