"""The ground truth for points: which center each belongs to."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

from trainvet.events import geometry, inputs, ragged
from trainvet.events.collection import Movable, Move


@dataclasses.dataclass(frozen=True, eq=False)
class Labels(Movable):
    """Three int64 values per point, each -1 for noise, and the centers that they refer to.

    `nearest` indexes the centers of the point's event, `center` those of the whole batch, and
    `labels` those of the event that have a point. `center_four_momenta` is None where the centers'
    pt and mass are not known.
    """

    labels: Tensor
    nearest: Tensor
    center: Tensor
    center_eta_phi: Tensor
    center_event: Tensor
    center_four_momenta: Tensor | None = None

    def to_dict(self) -> dict[str, Tensor]:
        """Return the fields that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def _moved(self, move: Move) -> Self:
        moved: dict[str, Any] = {name: move(value) for name, value in self.to_dict().items()}
        return type(self)(**moved)


def assign_labels(
    points: Tensor,
    point_offsets: Tensor,
    centers: Tensor,
    center_offsets: Tensor,
    *,
    radius: float = 0.8,
) -> Labels:
    """Assign each point to the closest center of its event, or to noise beyond `radius`.

    Differences in phi are wrapped, and a tie goes to the lower index.

    >>> points = torch.tensor([[0.0, 3.1], [0.0, -3.1], [2.0, 0.0]])
    >>> truth = assign_labels(points, [0, 3], torch.tensor([[-2.0, 0.0], [0.0, 3.0]]), [0, 2])
    >>> truth.nearest, truth.labels
    (tensor([ 1,  1, -1]), tensor([ 0,  0, -1]))

    Args:
        points, centers: Rows of (eta, phi).
        point_offsets, center_offsets: The first row of each event, and then the number of rows.
        radius: The largest distance at which a point still belongs to a center.

    Returns:
        Labels.
    """
    geometry.check_radius(radius)
    points, sizes = _positions("point", points, point_offsets)
    centers, counts = _positions("center", centers, center_offsets, points.device)
    if len(sizes) != len(counts):
        raise inputs.bad(
            f"point_offsets cover {len(sizes):,} events and center_offsets {len(counts):,}",
            "Take both from the same batch.",
        )
    # Counted from 1, so that noise can look up an entry 0 put in front of each table.
    found = _closest(points.detach(), sizes, centers.detach(), counts, radius)
    center_event, within_event = ragged.runs(torch.zeros_like(counts), counts)
    is_used = torch.bincount(found, minlength=len(centers) + 1)[1:] > 0
    used_before = ragged.starts(is_used.long())
    label = used_before - used_before[ragged.starts(counts)[center_event]]
    noise = found.new_full((1,), -1)
    return Labels(
        labels=ragged.take(torch.cat([noise, label]), found),
        nearest=ragged.take(torch.cat([noise, within_event]), found),
        center=found.sub_(1),
        center_eta_phi=centers,
        center_event=center_event,
    )


def renumber(labels: Tensor, event: Tensor | None = None) -> Tensor:
    """Number the labels that occur in each event 0, 1, 2... in rising order. Noise stays -1.

    >>> renumber(torch.tensor([0, 2, 2, -1]))
    tensor([ 0,  1,  1, -1])

    Args:
        labels: An integer per row. Every negative one is noise.
        event: Each row's event index. By default all rows belong to one event.

    Returns:
        The new labels, as int64.
    """
    labels = inputs.integers("labels", labels)
    if event is None:
        event = torch.zeros_like(labels)
    event = inputs.event_indices("event", event, len(labels), labels.device, "label")
    groups = ragged.groups(labels, event)
    before = ragged.starts((~groups.is_noise).long())
    firsts = ragged.starts(torch.bincount(groups.event))
    rank = before - before[firsts[groups.event]]
    return ragged.take(rank.masked_fill_(groups.is_noise, -1), groups.of_row)


def _positions(
    noun: str, values: Tensor, offsets: Tensor, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """Return the validated positions, and how many each event has."""
    positions = inputs.table(f"{noun}s", values, geometry.POSITION, device)
    bounds = inputs.offsets(f"{noun}_offsets", offsets, len(positions), positions.device)
    geometry.check_finite(f"{noun}s", positions, lambda row: inputs.first(bounds > row) - 1)
    return positions, bounds.diff()


def _closest(
    points: Tensor, sizes: Tensor, centers: Tensor, counts: Tensor, radius: float
) -> Tensor:
    """Return, for each point, 1 + the row of its center, or 0 for noise."""
    tiles = ragged.tiles(sizes, counts)
    firsts, counts = ragged.starts(counts)[tiles.event], counts[tiles.event]
    points = points.to(torch.promote_types(points.dtype, centers.dtype))
    found = sizes.new_zeros(len(points))
    for part in ragged.blocks(len(firsts), tiles.width, points.device):
        rows = tiles.rows(part)
        eta, phi = ragged.take(points[:, 0], rows), ragged.take(points[:, 1], rows)
        shortest, best = _nearest(eta, phi, centers, firsts[part], counts[part])
        is_inside = shortest.sqrt_().le_(radius).int()
        center = best.int().add_(firsts[part, None].int() + 1).mul_(is_inside)
        found.scatter_(0, rows.flatten(), center.flatten().long())
    return found


def _nearest(
    eta: Tensor, phi: Tensor, centers: Tensor, firsts: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each point's shortest squared distance, and that center's index in its event."""
    center = centers[firsts]
    shortest = geometry.squared_distance(eta, phi, center[:, :1], center[:, 1:])
    best = torch.zeros_like(shortest)
    # A pass for every event's second center, then its third... Tiles are sorted by their number of
    # centers, so those that have another are a prefix.
    remaining = len(counts) - torch.bincount(counts).cumsum(0)[1:-1]
    for index, n in enumerate(remaining.tolist(), start=1):
        center = centers[firsts[:n] + index]
        distance = geometry.squared_distance(eta[:n], phi[:n], center[:, :1], center[:, 1:])
        # The mask is kept as floats: on a CPU, operations on bool are several times slower.
        best[:n].clamp_min_(distance.clone().lt_(shortest[:n]).mul_(index))
        shortest[:n].clamp_max_(distance)
    return shortest, best
