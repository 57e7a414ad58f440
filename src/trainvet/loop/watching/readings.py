"""The values that are read after a backward pass, all with one wait for the device."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from trainvet.loop.tensors import is_finite, local_values, norms, read_scalars, start_norms
from trainvet.loop.watching.watched_model import Slot

# Without float16 a scale grows on and on, until the squares in a norm overflow.
_HUGE_SCALE = 2.0**40
_FLOAT = frozenset([float])
_join = torch._C._nn.flatten_dense_tensors


@dataclass(slots=True)
class Reading:
    """Losses and gradients are without a scaler's factor."""

    loss: float | None = None  # None if it is no scalar
    scale: float = 1.0
    gradient_norm: float | None = None  # None if there are no gradients
    # Norms, by the parameter's id. If the gradients were joined, each has the norm of them all.
    gradients: dict[int, float] = field(default_factory=dict)
    is_joined: bool = False
    weights: dict[int, float] = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)  # those that are tensors, by their id
    spoilt_weights: list[Tensor] = field(default_factory=list)
    spoilt_buffers: list[Slot] = field(default_factory=list)

    def gradient_norm_of(self, parameters: Iterable[Tensor] | None) -> float | None:
        if not self.is_joined:
            return _total(self.gradients, parameters)
        is_other = parameters is not None and self.gradients.keys().isdisjoint(map(id, parameters))
        return None if is_other else self.gradient_norm

    def weight_norm_of(self, parameters: Iterable[Tensor] | None) -> float | None:
        return _total(self.weights, parameters) if self.weights else None

    def rates_of(self, optimizer: Any) -> tuple[float | None, ...]:
        rates = _rates_of(optimizer)
        if _FLOAT.issuperset(map(type, rates)):
            return tuple(rates)
        return tuple(
            self.rates.get(id(lr)) if isinstance(lr, Tensor | None) else float(lr) for lr in rates
        )

    def has_other_weights_than(self, earlier: "Reading") -> bool:
        return any(earlier.weights.get(key, size) != size for key, size in self.weights.items())


def _rates_of(optimizer: Any) -> list[Any]:
    return [group.get("lr") for group in optimizer.param_groups]


def _total(norms: dict[int, float], parameters: Iterable[Tensor] | None = None) -> float | None:
    keys = norms if parameters is None else filter(norms.__contains__, map(id, parameters))
    sizes = list(map(norms.__getitem__, keys))
    return math.hypot(*sizes) if sizes else None


def is_bad(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


def is_loss(root: Tensor) -> bool:
    """Whether it is a real scalar. Another root, such as a pipeline stage's, may hold -Inf."""
    return root.numel() == 1 and not root.is_complex()


def read(
    *,
    losses: Sequence[Tensor] = (),
    scale: Tensor | None = None,
    gradients_of: Sequence[Tensor] = (),
    weights: Sequence[Tensor] = (),
    buffers: Sequence[Slot] = (),
    optimizers: Sequence[Any] = (),
) -> Reading:
    """Read all of these with one wait for the device. `losses` must be detached."""
    rates = [lr for each in optimizers for lr in _rates_of(each) if isinstance(lr, Tensor)]
    by_id = {id(p): gradient for p in gradients_of if (gradient := p.grad) is not None}
    gradients = list(by_id.values())
    groups: tuple[Sequence[Tensor], ...] = (
        list(map(_as_scalar, losses)) if all(map(is_loss, losses)) else (),
        () if scale is None else [scale.reshape(())],
        start_norms(gradients),
        start_norms(weights),
        start_norms([slot.tensor for slot in buffers], 1),
        [rate.reshape(()) for rate in rates],
    )
    values = iter(read_scalars(list(chain(*groups))))
    of_losses, of_scale, of_gradients, of_weights, of_buffers, of_rates = [
        list(islice(values, len(group))) for group in groups
    ]
    reading = Reading()
    if of_scale and of_scale[0]:
        reading.scale = of_scale[0]
        of_gradients = [size / reading.scale for size in of_gradients]
        for n in _suspects(of_gradients) if reading.scale > _HUGE_SCALE else ():
            (of_gradients[n],) = norms([gradients[n] / reading.scale])
    if of_losses:
        reading.loss = sum(of_losses) / reading.scale
    if of_gradients:
        reading.gradient_norm = math.hypot(*of_gradients)
        reading.gradients = dict(zip(by_id, of_gradients, strict=True))
    if rates:
        reading.rates = dict(zip(map(id, rates), of_rates, strict=True))
    # The norm of finite values may overflow.
    if weights:
        reading.weights = dict(zip(map(id, weights), of_weights, strict=True))
        suspects = (weights[n] for n in _suspects(of_weights))
        reading.spoilt_weights = [weight for weight in suspects if not is_finite(weight)]
    if buffers:
        slots = [buffers[n] for n in _suspects(of_buffers)]
        reading.spoilt_buffers = [slot for slot in slots if not is_finite(slot.tensor)]
    return reading


def _as_scalar(loss: Tensor) -> Tensor:
    return loss if type(loss) is Tensor and not loss.ndim else local_values(loss).reshape(())


def read_tiny(
    loss: Tensor, parameters: list[Tensor], buffers: list[Slot], optimizer: Any
) -> Reading | None:
    """Like `read`, for a tiny model on the CPU, where joining the tensors saves calls.

    Return None if anything is unusual or not finite, which `read` then has to look at.
    """
    by_id = {id(p): gradient for p in parameters if (gradient := p.grad) is not None}
    if not (by_id and _FLOAT.issuperset(map(type, _rates_of(optimizer)))):
        return None
    try:
        scalars = [loss, torch.linalg.vector_norm(_join(list(by_id.values())))]
        if buffers:
            scalars.append(_join([slot.tensor for slot in buffers]).sum())
        values = torch.stack(scalars).tolist()
    except RuntimeError:  # such as for a sparse gradient, or a loss that has axes
        return None
    if not math.isfinite(sum(values)):
        return None
    return Reading(values[0], 1.0, values[1], dict.fromkeys(by_id, values[1]), is_joined=True)


def _suspects(sizes: list[float]) -> list[int]:
    return [n for n, size in enumerate(sizes) if is_bad(size)] if is_bad(sum(sizes)) else []
