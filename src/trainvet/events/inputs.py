"""Converting arguments to tensors, with errors that name the argument."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainvet.core.errors import UsageError
from trainvet.core.text import count, listing

CPU = torch.device("cpu")


class BadInput(UsageError, ValueError):
    pass


class MissingKeyError(UsageError, KeyError, code="missing"):
    """Also a KeyError, which is what `Mapping.get` and `in` rely on."""


def bad(message: str, hint: str = "") -> BadInput:
    return BadInput(message, hint)


def missing(kind: str, name: object, present: Iterable[str]) -> MissingKeyError:
    hint = f"There are: {listing(list(present), 20) or 'none'}."
    return MissingKeyError(f"there is no {kind} {name!r}", hint)


def choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise bad(f"{name} {value!r} is unknown", f"Choose from {', '.join(map(repr, choices))}.")


def path(name: str, value: object, hint: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise bad(f"{name} is of type {type(value).__name__}, not a path", hint)
    return os.path.expanduser(value)


def tensor(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device)  # as_tensor would take it to torch's default device
    if isinstance(value, np.ndarray):
        # torch takes no negative strides or foreign byte order, and warns of read-only memory.
        value = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
    try:
        return torch.as_tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise bad(f"{name} is not an array of numbers ({error})", "Pass a tensor.") from None


def floats(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """Convert to float32 or wider. In 16 bits, 1 - 1e-4 is 1 and a sum over an event overflows."""
    values = tensor(name, value, device)
    return values.to(torch.promote_types(values.dtype, torch.float32))


def fits_float32(values: Tensor) -> bool:
    """Return whether float32 is exact: by dtype for floats, by value for integers such as pids."""
    if values.is_floating_point():
        return values.dtype != torch.float64
    return torch.equal(values.float().to(values.dtype), values)


def table(
    name: str, value: Any, columns: Sequence[str], device: torch.device | None = None
) -> Tensor:
    values = floats(name, value, device)
    if values.shape == (0,):
        return values.reshape(0, len(columns))
    if values.dim() != 2 or values.shape[1] != len(columns):
        raise bad(
            f"{name} has shape {tuple(values.shape)}, and needs {len(columns)} columns",
            f"Pass shape (N, {len(columns)}): {', '.join(columns)}.",
        )
    return values


def vector(name: str, values: Tensor, length: int | None, noun: str = "row") -> Tensor:
    """Return a 1-D tensor of that length. An (N, 1) column, as from a linear layer, is accepted."""
    if values.dim() == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.dim() != 1:
        raise bad(f"{name} has shape {tuple(values.shape)}", "Pass one dimension.")
    if length is not None and len(values) != length:
        raise bad(
            f"{name} has {count(len(values), 'value')} for {count(length, noun)}",
            f"Pass one value per {noun}.",
        )
    return values


def integers(
    name: str,
    value: Any,
    length: int | None = None,
    device: torch.device | None = None,
    noun: str = "row",
) -> Tensor:
    values = vector(name, tensor(name, value, device), length, noun)
    if values.is_floating_point() and (wrong := values.frac() != 0).any():
        index = first(wrong)
        raise bad(f"{name}[{index}] is {float(values[index])}", "Pass whole numbers.")
    return values.long()


def event_indices(
    name: str, value: Any, length: int, device: torch.device, noun: str = "row"
) -> Tensor:
    event = integers(name, value, length, device, noun)
    if length and event.min() < 0:
        index = first(event < 0)
        raise bad(f"{name}[{index}] is {int(event[index])}", "Events count from 0.")
    return event


def zeros_and_ones(name: str, value: Any, length: int, device: torch.device, noun: str) -> Tensor:
    """Check that every value is 0 or 1, and return them as a bool mask."""
    values = vector(name, tensor(name, value, device), length, noun)
    if (wrong := (values != 0) & (values != 1)).any():
        index = first(wrong)
        raise bad(f"{name}[{index}] is {values[index].item():g}", "Pass 0 or 1.")
    return values == 1


def offsets(name: str, value: Any, rows: int, device: torch.device | None = None) -> Tensor:
    bounds = integers(name, value, device=device)
    hint = "Event i owns rows offsets[i] to offsets[i+1], so offsets rise from 0 to the row count."
    if not len(bounds):
        raise bad(f"{name} are empty, and must start at 0", hint)
    if bounds[0] != 0:
        raise bad(f"{name} start at {int(bounds[0]):,}, not at 0", hint)
    if (decreases := bounds[1:] < bounds[:-1]).any():
        event = first(decreases)
        start, end = bounds[event : event + 2].tolist()
        raise bad(f"{name} fall from {start:,} to {end:,} at event {event}", hint)
    if (end := int(bounds[-1])) != rows:
        problem = "overrun" if end > rows else "stop short of"
        raise bad(f"{name} {problem} the {count(rows, 'row')}: they end at {end:,}", hint)
    return bounds


def first(mask: Tensor) -> int:
    return int(mask.nonzero()[0, 0])
