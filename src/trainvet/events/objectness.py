"""The ground truth for predicted clusters: which of them are real objects."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from trainvet.events import geometry, inputs, ragged


def objectness_targets(
    clusters: Tensor,
    cluster_event: Tensor,
    centers: Tensor,
    center_event: Tensor,
    *,
    radius: float = 0.8,
    mode: Literal["all_in_radius", "closest_only"] = "all_in_radius",
) -> Tensor:
    """Mark the predicted clusters that match a center of their event.

    >>> clusters, centers = torch.tensor([[0.5, 0], [0.1, 0], [2, 2]]), torch.zeros(1, 2)
    >>> objectness_targets(clusters, [0, 0, 0], centers, [0], mode="closest_only")
    tensor([0., 1., 0.])

    Args:
        clusters, centers: Rows of (eta, phi).
        cluster_event, center_event: Each row's event index.
        radius: The largest distance at which a cluster matches a center.
        mode: Whether a center marks every cluster within `radius` (`all_in_radius`), or only the
            nearest of them, the first in a tie (`closest_only`).

    Returns:
        A float32 0 or 1 per cluster, in the order given.
    """
    inputs.choice("mode", mode, ("all_in_radius", "closest_only"))
    geometry.check_radius(radius)
    clusters, cluster_event = _positions("cluster", clusters, cluster_event)
    centers, center_event = _positions("center", centers, center_event, clusters.device)

    ordered, order = cluster_event.sort(stable=True)
    firsts = torch.searchsorted(ordered, center_event)
    ends = torch.searchsorted(ordered, center_event, right=True)
    center, sorted_row = ragged.runs(firsts, ends - firsts)
    cluster = order[sorted_row]
    distance = geometry.squared_distance(*clusters[cluster].T, *centers[center].T).sqrt_()
    if mode == "closest_only":
        nearest = ragged.first_highest(-distance, center, len(centers))[ends > firsts]
        cluster, distance = cluster[nearest], distance[nearest]
    targets = torch.zeros(len(clusters), dtype=torch.float32, device=clusters.device)
    return targets.index_fill_(0, cluster[distance <= radius], 1)


def _positions(
    noun: str, values: Tensor, indices: Tensor, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    positions = inputs.table(f"{noun}s", values, geometry.POSITION, device).detach()
    event = inputs.event_indices(f"{noun}_event", indices, len(positions), positions.device, noun)
    geometry.check_finite(f"{noun}s", positions, lambda row: int(event[row]))
    return positions, event.contiguous()
