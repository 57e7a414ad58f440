"""A variant of object condensation (Kieseler 2020), with other potentials than the paper's."""

from __future__ import annotations

import torch
from torch import Tensor

from trainvet.core.text import count
from trainvet.events import inputs as checked
from trainvet.events import ragged
from trainvet.events.losses import (
    BetaType,
    Loss,
    lengths,
    mean,
    noise_classification,
    split_output,
    unit,
)
from trainvet.events.potentials import potentials

_MAX_BETA = 1 - 1e-4
_MIN_CHARGE = 3


def condensation_loss(
    output: Tensor,
    labels: Tensor,
    event: Tensor,
    *,
    pt: Tensor | None = None,
    inputs: Tensor | None = None,
    beta_type: BetaType = "default",
    attr_weight: float = 1,
    repul_weight: float = 1,
    coord_weight: float = 0,
    noise_weight: float = 1,
    lorentz_norm: bool = False,
    spatial_part_only: bool = False,
    scalars_oc: bool = False,
) -> Loss:
    """Pull each object's points to its anchor, and push the event's other points away from it.

    An object is the points of one event with one label; -1 is noise. Its anchor a is the member of
    highest charge q, and d is the squared distance to that. Averaged over the batch's objects:

        attractive = q_a * sum over its N members of q ln(1 + e d / 2) / (N + 0.001)
        repulsive  = q_a * mean over the event's other points of q exp(-d / 2)

    docs/events.md has the other terms.

    >>> output = torch.tensor([[0.0, 0], [0, 0], [9, 9]])
    >>> loss = condensation_loss(output, [0, 0, -1], [0, 0, 0], pt=[2, 1, 1], beta_type="pt")
    >>> {name: round(float(value), 6) for name, value in loss.parts.items()}
    {'attractive': 0.0, 'repulsive': 0.0}

    Args:
        output: The model's output, a row per point.
        labels, event: Each point's label, and the index of its event.
        pt: Each point's charge, for the beta types `pt` and `pt+bc`.
        inputs: A vector per point, with whose direction the `coord` term compares the position.
        beta_type: What the last column of `output` is: the logit of beta, which gives the charge
            (`default`), a coordinate (`pt`), or the probability of not being noise (`pt+bc`).
        attr_weight, repul_weight, coord_weight, noise_weight: The weights of the terms
            `attractive`, `repulsive`, `coord` and `beta_noise`.
        lorentz_norm: Measure d with the Minkowski metric.
        spatial_part_only: Measure d over columns 1..3 only, unless `lorentz_norm` is set.
        scalars_oc: Leave out the first column of `inputs`.

    Returns:
        A Loss.
    """
    is_spatial = spatial_part_only and not lorentz_norm
    min_columns, needed_by = 1, "condensation_loss"
    if lorentz_norm:
        min_columns, needed_by = 2, "lorentz_norm"
    elif is_spatial:
        min_columns, needed_by = 4, "spatial_part_only"
    x, last = split_output(output, beta_type, min_columns, needed_by)
    labels = checked.integers("labels", labels, len(x), x.device, "point")
    event = checked.event_indices("event", event, len(x), x.device, "point")
    groups = ragged.groups(labels, event)
    objects = (~groups.is_noise).nonzero()[:, 0]

    if beta_type == "default":
        beta = last.sigmoid()
        clamped = beta.clamp(max=_MAX_BETA)
        # This is atanh, which torch computes several times slower.
        charge = (((1 + clamped) / (1 - clamped)).log() / (2 * 1.01)).square() + _MIN_CHARGE
    else:
        charge = _pt(pt, x, beta_type)
    anchors = ragged.first_highest(charge.detach(), groups.of_row, len(groups.size))[objects]

    position = x[:, 1:4] if is_spatial else x
    pull, push = potentials(position, charge, event, groups, anchors, lorentz_norm)
    strength = ragged.take(charge, anchors)
    parts = {
        "attractive": mean(strength * pull / (groups.size[objects].to(x.dtype) + 0.001)),
        "repulsive": mean(strength * push),
    }
    if beta_type == "default":
        parts |= _beta_terms(beta, groups, objects, anchors)
    if beta_type == "pt+bc":
        parts["noise_classification"] = noise_classification(last, labels >= 0)
    if coord_weight > 0:
        parts["coord"] = _coord(x, inputs, scalars_oc)
    weights = {
        "attractive": attr_weight,
        "repulsive": repul_weight,
        "beta_noise": noise_weight,
        "coord": coord_weight,
    }
    terms = [weights.get(name, 1) * value for name, value in parts.items()]
    return Loss(torch.stack(terms).sum(), parts)


def _beta_terms(
    beta: Tensor, groups: ragged.Groups, objects: Tensor, anchors: Tensor
) -> dict[str, Tensor]:
    sums = ragged.sum_by(beta, groups.of_row, len(groups.size))
    signal = 2 - ragged.take(beta, anchors) - ragged.take(sums, objects).clamp(max=1)
    noise = (sums / groups.size)[groups.is_noise]
    return {"beta_signal": mean(signal), "beta_noise": noise.sum() / max(groups.n_events, 1)}


def _pt(pt: Tensor | None, x: Tensor, beta_type: str) -> Tensor:
    if pt is None:
        raise checked.bad(f"beta_type={beta_type!r} needs pt", "Pass pt=, one value per point.")
    pt = checked.vector("pt", checked.floats("pt", pt, x.device), len(x), "point")
    if (is_negative := pt < 0).any():
        row = checked.first(is_negative)
        raise checked.bad(
            f"pt[{row}] is {pt[row].item():.7g}, and a negative charge would push its object apart",
            "Pass pt itself, not its logarithm or a standardised copy.",
        )
    return pt.to(x.dtype)


def _coord(x: Tensor, inputs: Tensor | None, scalars_oc: bool) -> Tensor:
    if inputs is None:
        raise checked.bad("coord_weight above 0 needs inputs", "Pass inputs=, a row per point.")
    vectors = checked.floats("inputs", inputs, x.device).to(x.dtype)
    needed = (len(x), x.shape[1] + 1 if scalars_oc else x.shape[1])
    if vectors.shape != needed:
        raise checked.bad(
            f"inputs has shape {tuple(vectors.shape)}, and needs {needed}",
            f"It is compared with the {count(x.shape[1], 'position column')} of output, "
            "and scalars_oc=True leaves out its first column.",
        )
    difference = unit(vectors[:, 1:] if scalars_oc else vectors) - unit(x)
    return mean(lengths(difference))
