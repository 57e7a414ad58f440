"""Positions in the eta-phi plane, where phi is an angle, and momenta."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import SupportsFloat

import torch
from torch import Tensor

from trainvet.events import inputs

POSITION = ("eta", "phi")


def eta_phi(pxyz: Tensor) -> Tensor:
    """Convert momenta to positions: eta = asinh(pz / pt), phi = atan2(py, px).

    >>> eta_phi(torch.tensor([[0.0, 2.0, 2.0]]))
    tensor([[0.8814, 1.5708]])

    Args:
        pxyz: (N, 3) rows of px, py, pz.

    Returns:
        (N, 2) rows of eta, phi.
    """
    px, py, pz = inputs.table("pxyz", pxyz, ("px", "py", "pz")).unbind(1)
    return torch.stack([torch.asinh(pz / torch.hypot(px, py)), torch.atan2(py, px)], dim=1)


def four_momenta(pt: Tensor, eta: Tensor, phi: Tensor, mass: Tensor) -> Tensor:
    energy = torch.hypot(mass, pt * eta.cosh())
    return torch.stack([energy, pt * phi.cos(), pt * phi.sin(), pt * eta.sinh()], dim=1)


def wrap(angle: Tensor) -> Tensor:
    """Wrap into [-pi, pi] in place. Unlike (angle + pi) % 2pi - pi, angles inside stay exact."""
    return angle.sub_((angle / math.tau).round_(), alpha=math.tau)


def squared_distance(eta: Tensor, phi: Tensor, other_eta: Tensor, other_phi: Tensor) -> Tensor:
    return (eta - other_eta).square_().add_(wrap(phi - other_phi).square_())


def check_radius(radius: float) -> None:
    if not isinstance(radius, SupportsFloat) or not radius >= 0:
        raise inputs.bad(f"radius is {radius!r}", "Pass a distance of 0 or more.")


def check_finite(name: str, positions: Tensor, event_of: Callable[[int], object]) -> None:
    if positions.sum().isfinite() or positions.isfinite().all():  # the sum is the cheap test
        return
    row = inputs.first(~positions.isfinite().all(dim=1))
    problem = "a NaN" if positions[row].isnan().any() else "an infinite"
    raise inputs.bad(
        f"event {event_of(row)} has {problem} position, in row {row} of {name}",
        "Drop the row or fix its source; a momentum with pt = 0 has no eta.",
    )
