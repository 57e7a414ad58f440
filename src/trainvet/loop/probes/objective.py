"""Recognise next-step prediction, from a loss's targets and the model's inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from trainvet.loop.events import Op
from trainvet.loop.frames import Site, site_here
from trainvet.loop.probes.calls import Call
from trainvet.loop.tensors import tensors_in

_LOSSES = ("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_BY_HAND = ("one_hot", "gather", "take_along_dim", "getitem", "sub")
_MIN_EVIDENCE = 3  # targets that equal the input at one offset, and differ from it at the others


@dataclass(frozen=True, eq=False)
class Loss:
    """A call of a loss function.

    Attributes:
        width: The number of values in the prediction of one target, such as the classes.
        is_reduced: False if the script weights the targets itself, so that any may be ignored.
    """

    name: str
    site: Site
    targets: Tensor
    width: int
    ignore_index: int | None
    is_reduced: bool

    @classmethod
    def of(cls, op: Op) -> Self | None:
        """Return the call if it is a known loss, whose options torch passes by name."""
        if op.name not in _LOSSES:
            return None
        predictions, targets = op.args[:2]
        return cls(
            op.name,
            site_here(),
            targets.detach().clone(),
            predictions.numel() // max(targets.numel(), 1),
            op.kwargs.get("ignore_index"),
            op.kwargs.get("reduction") != "none",
        )

    @classmethod
    def by_hand(cls, op: Op, result: Tensor) -> Self | None:
        """Recognise the operation by which a loss that is written out meets its targets."""
        if (name := op.name.strip("_")) not in _BY_HAND:
            return None
        operands = list(tensors_in((op.args, op.kwargs)))
        if name == "one_hot":
            targets, width = operands[0], result.shape[-1]
        elif len(operands) < 2:
            return None
        else:
            predictions, *_, targets = sorted(operands, key=_is_data)
            width = predictions.numel() // max(targets.numel(), 1)
            if _is_data(predictions) or not _is_data(targets) or targets.numel() != result.numel():
                return None
        return cls(name, site_here(), targets.detach().clone(), width, None, is_reduced=False)


def _is_data(tensor: Tensor) -> bool:
    return not tensor.requires_grad


@dataclass(frozen=True, eq=False)
class Objective:
    """A loss whose targets are an input's own steps.

    Attributes:
        sequences: That input. Its batch axis is the other one of the first two.
        is_shifted: Whether the target of a position is the next step, and not the same one.
        is_scored: By row and position, whether the prediction made there has a target.
    """

    loss: Loss
    sequences: Tensor
    time_axis: int
    is_shifted: bool
    is_scored: Tensor


def find_objectives(call: Call, loss: Loss, batch_size: int | None) -> list[Objective]:
    """Return each way in which the targets are the steps of an input, or only the shifted ways.

    There are two where overlapping windows, in order, make both axes count up.
    """
    found = [
        objective
        for sequences in call.data_inputs()
        if (alike := _encoded_like(sequences, loss))
        for time_axis in _time_axes(sequences, batch_size)
        for objective in _matches(alike, sequences, time_axis)
    ]
    shifted = [objective for objective in found if objective.is_shifted]
    # A series that is its own target is an autoencoder's, and `one_hot` also encodes inputs.
    is_telling = not (loss.targets.is_floating_point() or loss.name == "one_hot")
    return shifted or (found if is_telling else [])


def as_rows(sequences: Tensor, time_axis: int) -> Tensor:
    """Return a view with axes of rows, steps and features."""
    rows = sequences[None] if sequences.ndim == 1 else sequences.movedim(time_axis, 1)
    return rows if rows.ndim == 3 else rows[..., None]


def _encoded_like(sequences: Tensor, loss: Loss) -> Loss | None:
    """Return the loss with targets that can be compared with the input, which may be one-hot."""
    if sequences.is_floating_point() == loss.targets.is_floating_point():
        return loss
    if sequences.shape[2:] != (loss.width,) or loss.targets.is_floating_point():
        return None
    classes = torch.arange(loss.width, device=loss.targets.device)
    one_hot = (loss.targets[..., None] == classes).to(sequences.dtype)
    return replace(loss, targets=one_hot, width=1, ignore_index=None)


def _time_axes(sequences: Tensor, batch_size: int | None) -> list[int]:
    """Return the axes that may be time. Axis 0 needs a sign that the input is sequence-first."""
    shape, is_series = sequences.shape, sequences.is_floating_point()
    if len(shape) not in ((2, 3) if is_series else (1, 2)):
        return []
    is_sequence_first = shape[1:2] == (batch_size,) or not (is_series or shape[0] == batch_size)
    axes = [1] if len(shape) > 1 else []
    return [*axes, 0] if is_sequence_first else axes


def _matches(loss: Loss, sequences: Tensor, time_axis: int) -> Iterator[Objective]:
    steps = as_rows(sequences, time_axis)
    length = steps.shape[1]
    is_new = (steps[:, 1:] != steps[:, :-1]).any(2)  # whether the next step differs from this one
    for targets in _layouts(loss.targets.to(steps.device), steps.shape):
        is_scored = torch.ones_like(targets[..., 0], dtype=torch.bool)
        if loss.ignore_index is not None:
            is_scored = targets[..., 0] != loss.ignore_index
        inner = is_scored[:, : length - 1]
        is_next = (targets[:, : length - 1] == steps[:, 1:]).all(2)
        is_same = (targets == steps[:, : targets.shape[1]]).all(2)
        # With a period of 1 or 2, the next step is also the previous one.
        is_telling = (inner & is_new)[:, 1:] & (steps[:, 2:] != steps[:, :-2]).any(2)
        if is_telling.sum() >= _MIN_EVIDENCE and (is_next[inner].all() or is_same[is_scored].all()):
            yield Objective(loss, sequences, time_axis, bool(is_next[inner].all()), inner)
            return


def _layouts(targets: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    """Yield the targets as rows of steps, which may be one step short and flattened either way."""
    rows, steps, features = shape
    for length in (steps, steps - 1):
        if steps > 2 and targets.numel() == rows * length * features:
            yield targets.reshape(rows, length, features)
            yield targets.reshape(length, rows, features).transpose(0, 1)
