"""Plotting objectness targets and scores."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainvet.core.text import rounded as number
from trainvet.events import geometry, inputs
from trainvet.events.collection import Collection
from trainvet.events.labels import renumber

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Green, grey and red are reserved for targets and centers.
_CLUSTER_COLOURS = ("#1f77b4", "#ff9f1c", "#9467bd", "#17becf", "#e377c2", "#8c564b", "#d4c400")
_NOISE_COLOUR = "#c8c8c8"
_PANEL_INCHES = (3.9, 4.6)
# An estimate of a panel's size in points, which is known only when the figure is drawn.
_AXES_POINTS = np.array([235, 285])
_HALF_LABEL = np.array([23, 10])
_SIDES = np.array([[1, 0], [-1, 0], [0, -1], [0, 1]])


class _Rows(NamedTuple):
    eta: NDArray[Any]
    phi: NDArray[Any]
    pt: NDArray[Any]
    area: NDArray[Any]
    offsets: list[int]

    def of(self, event: int) -> slice:
        return slice(*self.offsets[event : event + 2])


def plot_objectness(
    points: Collection,
    clusters: Collection,
    centers: Collection,
    *,
    assignment: Tensor,
    targets: Tensor,
    scores: Tensor,
) -> Figure:
    """Plot points, clusters and centers in the eta-phi plane, with a panel per event.

    Args:
        points, clusters, centers: Collections with eta and phi. The first two also need pt.
        assignment: Each point's cluster, counted in its event or over the batch, or -1.
        targets, scores: Each cluster's target (0 or 1) and predicted score.

    Returns:
        A matplotlib figure outside pyplot, which needs no screen or closing: call its `savefig`.
    """
    dots, rings = _rows("points", points, 150), _rows("clusters", clusters, 900)
    crosses = _rows("centers", centers, None)
    if not 0 < points.n_events == clusters.n_events == centers.n_events:
        raise inputs.bad(
            f"points, clusters and centers cover {points.n_events:,}, {clusters.n_events:,} and "
            f"{centers.n_events:,} events",
            "Give all three the offsets of the same events, one or more.",
        )
    assignment = inputs.integers("assignment", assignment, len(points), inputs.CPU, "point")
    cluster = renumber(assignment, points.event).numpy()
    colours = np.where(cluster < 0, _NOISE_COLOUR, np.take(_CLUSTER_COLOURS, cluster, mode="wrap"))
    is_object = inputs.zeros_and_ones("targets", targets, len(clusters), inputs.CPU, "cluster")
    scores = inputs.vector("scores", inputs.floats("scores", scores), len(clusters), "cluster")

    figure, panels = _figure(points.n_events)
    reach = max(2.5, *(np.abs(rows.eta).max(initial=0) for rows in (dots, rings, crosses))) + 0.3
    for event, panel in enumerate(panels):
        rows = dots.of(event)
        panel.scatter(dots.eta[rows], dots.phi[rows], dots.area[rows], colours[rows].tolist(), lw=0)
        rows = crosses.of(event)
        panel.scatter(crosses.eta[rows], crosses.phi[rows], 70, "red", marker="x", lw=1.8, zorder=4)
        panel.set(title=f"event {event}", xlabel="eta", ylabel="phi")
        panel.set(xlim=(-reach, reach), ylim=(-math.pi - 0.4, math.pi + 0.4))
        _draw_clusters(panel, rings, rings.of(event), is_object.numpy(), scores)
    _draw_legend(figure, len(panels))
    return figure


def _rows(name: str, collection: Collection, max_area: float | None) -> _Rows:
    if not isinstance(collection, Collection):
        hint = "Pass Collection(pt=..., eta=..., phi=..., offsets=...)."
        raise inputs.bad(f"{name} is a {type(collection).__name__}, not a Collection", hint)
    for column in ("eta", "phi", "pt")[: 3 if max_area else 2]:
        if column not in collection:
            raise inputs.missing(f"column of {name} called", column, collection.columns)
    positions = collection.eta_phi.detach().cpu().double()
    geometry.check_finite(name, positions, lambda row: int(collection.event[row]))
    pt = collection.pt.detach().cpu().double().numpy() if max_area else np.zeros(0)
    # The square root keeps points visible beside ones with a thousand times their pt.
    root = np.sqrt(np.nan_to_num(pt, posinf=0).clip(min=0))
    area = (max_area or 0) * np.maximum(root / (root.max(initial=0) or 1), 0.02)
    eta, phi = positions[:, 0].numpy(), geometry.wrap(positions[:, 1]).numpy()
    return _Rows(eta, phi, pt, area, collection.offsets.tolist())


def _figure(n_events: int) -> tuple[Figure, list[Axes]]:
    from matplotlib.figure import Figure

    columns = n_events if n_events <= 4 else max(3, math.ceil(math.sqrt(n_events)))
    lines = math.ceil(n_events / columns)
    width, height = columns * _PANEL_INCHES[0], lines * _PANEL_INCHES[1] + 0.6
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, [figure.add_subplot(lines, columns, index + 1) for index in range(n_events)]


def _draw_clusters(
    panel: Axes, rings: _Rows, rows: slice, is_object: NDArray[Any], scores: Tensor
) -> None:
    from matplotlib.colors import to_rgba

    eta, phi, area = rings.eta[rows], rings.phi[rows], rings.area[rows]
    edges = ["green" if is_real else "grey" for is_real in is_object[rows]]
    faces = [to_rgba(edge, 0.2) for edge in edges]
    panel.scatter(eta, phi, area, facecolors=faces, edgecolors=edges, lw=1.8, zorder=3)
    (left, right), (bottom, top) = panel.get_xlim(), panel.get_ylim()
    spots = np.stack([(eta - left) / (right - left), (phi - bottom) / (top - bottom)], axis=1)
    shifts = _label_shifts(spots * _AXES_POINTS, np.sqrt(area) / 2)
    for x, y, shift, pt, score in zip(
        eta, phi, shifts, rings.pt[rows].tolist(), scores[rows].tolist(), strict=True
    ):
        panel.annotate(
            f"pt {number(pt)}\nscore {score:.2f}",
            (x, y),
            xytext=shift,
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=8,
            zorder=5,
            in_layout=False,
            bbox={"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.7, "lw": 0},
        )


def _label_shifts(spots: NDArray[Any], radii: NDArray[Any]) -> list[tuple[float, float]]:
    """Return offsets, in points, that put each label on the emptiest side of its ring."""
    taken = np.concatenate([spots - radii[:, None], spots + radii[:, None]], axis=1)
    shifts = []
    for spot, radius in zip(spots, radii, strict=True):
        options = _SIDES * (_HALF_LABEL + radius + 4)
        low, high = spot + options - _HALF_LABEL, spot + options + _HALF_LABEL
        shared = np.minimum(high[:, None], taken[:, 2:]) - np.maximum(low[:, None], taken[:, :2])
        outside = (low < 0).any(axis=1) | (high > _AXES_POINTS).any(axis=1)
        side = (shared.clip(min=0).prod(axis=2).sum(axis=1) + 1e6 * outside).argmin()
        taken = np.vstack([taken, [*low[side], *high[side]]])
        shifts.append((options[side, 0], options[side, 1]))
    return shifts


def _draw_legend(figure: Figure, n_panels: int) -> None:
    from matplotlib.colors import to_rgba
    from matplotlib.lines import Line2D

    def mark(label: str, marker: str, size: float, colour: str, opacity: float = 1) -> Line2D:
        face = to_rgba(colour, opacity)
        return Line2D(
            [], [], label=label, ls="", marker=marker, ms=size, mew=1.8, mec=colour, mfc=face
        )

    marks = [
        mark("cluster, target 1", "o", 11, "green", 0.2),
        mark("cluster, target 0", "o", 11, "grey", 0.2),
        mark("center", "x", 8, "red"),
        mark("point, by cluster", "o", 4, _CLUSTER_COLOURS[0]),
        mark("point in no cluster", "o", 4, _NOISE_COLOUR),
    ]
    columns = {1: 2, 2: 3}.get(n_panels, len(marks))
    figure.legend(handles=marks, loc="outside lower center", ncols=columns, frameon=False)
