"""The direction and objectness losses, and what they share with the condensation loss."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from trainvet.core.text import count
from trainvet.events import inputs, ragged

BetaType: TypeAlias = Literal["default", "pt", "pt+bc"]
_MIN_LOG = -100
_MAX_LOGIT = 10


@dataclass(frozen=True, eq=False)
class Loss:
    """`total` is what to train on. `parts` holds the terms that went into it, unweighted."""

    total: Tensor
    parts: dict[str, Tensor]


def direction_loss(
    output: Tensor, center: Tensor, four_momenta: Tensor, *, beta_type: BetaType = "default"
) -> Loss:
    """Compute the mean of 1 - cos(x, its center's momentum) over the points that are not noise.

    >>> output = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]])
    >>> direction_loss(output, [0, 0, -1], [[5.0, 5, 0, 0]], beta_type="pt").total
    tensor(0.5000)

    Args:
        output: The model's output, a row per point. x is its last three position columns.
        center: Each point's row in `four_momenta`, or -1 for noise.
        four_momenta: The centers' rows of (E, px, py, pz).
        beta_type: As for `condensation_loss`.

    Returns:
        A Loss with the part `direction`, and for `pt+bc` also `noise_classification`.
    """
    x, last = split_output(output, beta_type, 3, "direction_loss")
    center = inputs.integers("center", center, len(x), x.device, "point")
    momenta = inputs.table("four_momenta", four_momenta, ("E", "px", "py", "pz"), x.device)
    if (beyond := center >= len(momenta)).any():
        row = inputs.first(beyond)
        raise inputs.bad(
            f"center[{row}] is {int(center[row])}, but four_momenta has "
            f"{count(len(momenta), 'row')}",
            "Pass the `center` and `center_four_momenta` of the same labels.",
        )
    rows = (center >= 0).nonzero()[:, 0]
    truth = ragged.take(unit(momenta[:, 1:]).to(x.dtype), center[rows])
    cosine = (unit(ragged.take(x[:, -3:], rows)) * truth).sum(dim=1)
    parts = {"direction": mean(1 - cosine)}
    if beta_type == "pt+bc":
        parts["noise_classification"] = noise_classification(last, center >= 0)
    return Loss(torch.stack(list(parts.values())).sum(), parts)


def objectness_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the mean cross-entropy of the targets that are 1, plus that of those that are 0.

    >>> objectness_loss(torch.zeros(4), torch.tensor([1.0, 0, 0, 0]))  # 2 ln 2
    tensor(1.3863)

    Args:
        logits: One per cluster. They are clamped to -10..10.
        targets: A 0 or 1 per cluster. A class that is absent adds 0.

    Returns:
        A scalar tensor.
    """
    logits = inputs.vector("logits", inputs.floats("logits", logits), None)
    is_object = inputs.zeros_and_ones("targets", targets, len(logits), logits.device, "logit")
    logits = logits.clamp(-_MAX_LOGIT, _MAX_LOGIT)
    return _balanced_mean(
        -torch.nn.functional.logsigmoid(logits.where(is_object, -logits)), is_object
    )


def split_output(
    output: Tensor, beta_type: str, min_columns: int, needed_by: str
) -> tuple[Tensor, Tensor]:
    """Return the position, which must have `min_columns` columns or more, and the last column."""
    inputs.choice("beta_type", beta_type, ("default", "pt", "pt+bc"))
    output = inputs.floats("output", output)
    extra = {"default": " and the logit of beta", "pt+bc": " and a probability"}.get(beta_type, "")
    if extra:
        min_columns += 1
    if output.dim() != 2 or output.shape[1] < min_columns:
        raise inputs.bad(
            f"output has shape {tuple(output.shape)}, and {needed_by} needs a row per point with "
            f"at least {count(min_columns, 'column')}",
            f"With beta_type={beta_type!r}, a row holds the position{extra}.",
        )
    if not extra:
        return output, output[:, -1]
    # Through the transpose, so that the two gradients are joined by whole columns.
    x, last = torch.split(output.T, [output.shape[1] - 1, 1])
    return x.T, last.squeeze(0).contiguous()


def noise_classification(p: Tensor, is_signal: Tensor) -> Tensor:
    if (wrong := ~((p >= 0) & (p <= 1))).any():
        row = inputs.first(wrong)
        raise inputs.bad(
            f"beta_type='pt+bc' needs a probability in 0..1 as the last column of output, and row "
            f"{row} has {p[row].item():.7g}",
            "Apply a sigmoid to that column." if p[row].isfinite() else "The model has diverged.",
        )
    p_correct = p.where(is_signal, 1 - p)
    # Below this the log is clamped and detached, since its gradient would overflow.
    has_gradient = p_correct > max(math.exp(_MIN_LOG), torch.finfo(p.dtype).tiny)
    clamped = p_correct.detach().log().clamp_min(_MIN_LOG)
    return _balanced_mean(
        -p_correct.where(has_gradient, 1).log().where(has_gradient, clamped), is_signal
    )


def unit(vectors: Tensor) -> Tensor:
    """Normalise rows. Zero rows stay zero: an epsilon would give them a gradient of 1/epsilon."""
    length = lengths(vectors)[:, None]
    return vectors / length.masked_fill(length == 0, 1)


def lengths(vectors: Tensor) -> Tensor:
    """Return row norms. Zero rows bypass torch's norm, whose second derivative is NaN there."""
    is_zero = torch.linalg.vector_norm(vectors.detach(), dim=1) == 0
    length: Tensor = torch.linalg.vector_norm(vectors.masked_fill(is_zero[:, None], 1), dim=1)
    return length.masked_fill(is_zero, 0)


def mean(values: Tensor) -> Tensor:
    """Return the mean, or for no values a 0 that is in the graph, so that `backward` works."""
    return values.sum() / max(len(values), 1)


def _balanced_mean(losses: Tensor, is_positive: Tensor) -> Tensor:
    positives = is_positive.sum()
    return (losses / positives.where(is_positive, len(losses) - positives)).sum()
