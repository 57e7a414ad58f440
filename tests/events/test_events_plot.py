"""The objectness plot."""

import io
from itertools import combinations

import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb

from trainvet import TrainvetError
from trainvet.events import Collection, plot_objectness


def arguments(**changes):
    """Three events, of which the second is empty."""
    return {
        "points": Collection(
            pt=[9.0, 1, 4, 2, 3],
            eta=[0, 0.1, 1, -2, 3.5],
            phi=[1, 1.1, 1, 4, 0],
            offsets=[0, 4, 4, 5],
        ),
        "clusters": Collection(
            pt=[120.0, 4, 3], eta=[0, 1, 3.5], phi=[1, 1, 0], offsets=[0, 2, 2, 3]
        ),
        "centers": Collection(eta=[0.25], phi=[1.5], offsets=[0, 1, 1, 1]),
        "assignment": torch.tensor([0, 0, 1, -1, 0]),
        "targets": torch.tensor([1.0, 0, 0]),
        "scores": torch.tensor([[0.9], [0.25], [0.5]], requires_grad=True),
    } | changes


def test_what_is_drawn():
    figure = plot_objectness(**arguments())
    first, empty, last = figure.axes
    assert (first.get_xlabel(), first.get_ylabel(), last.get_title()) == ("eta", "phi", "event 2")
    points, centers, clusters = first.collections

    assert points.get_offsets()[3].tolist() == pytest.approx([-2, 4 - 2 * np.pi])
    assert points.get_sizes().argsort().tolist() == [1, 3, 2, 0]
    colours = [tuple(colour) for colour in points.get_facecolors()]
    assert colours[0] == colours[1] and len(set(colours)) == 3
    assert [tuple(edge[:3]) for edge in clusters.get_edgecolors()] == [
        *map(to_rgb, ["green", "grey"])
    ]
    assert clusters.get_sizes()[0] > clusters.get_sizes()[1]
    assert centers.get_offsets().tolist() == [[0.25, 1.5]]
    assert tuple(centers.get_facecolors()[0, :3]) == to_rgb("red")
    assert [text.get_text() for text in first.texts] == ["pt 120\nscore 0.90", "pt 4\nscore 0.25"]
    assert [text.get_text() for text in last.texts] == ["pt 3\nscore 0.50"]
    assert last.get_xlim()[1] > 3.5
    assert not empty.texts and not any(len(marks.get_offsets()) for marks in empty.collections)
    assert len(figure.legends[0].get_texts()) == 5

    figure.savefig(io.BytesIO())
    boxes = [text.get_window_extent() for text in first.texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    panel = last.get_window_extent()
    assert all(panel.contains(*corner) for corner in last.texts[0].get_window_extent().corners())


def test_clusters_that_are_numbered_far_apart_get_different_colours():
    figure = plot_objectness(**arguments(assignment=[0, 7, 14, -1, 15]))
    assert len(np.unique(figure.axes[0].collections[0].get_facecolors(), axis=0)) == 4


@pytest.mark.parametrize("n_events", [1, 5])
def test_events_with_nothing_in_them(n_events):
    nothing = Collection(pt=[], eta=[], phi=[], offsets=[0] * (n_events + 1))
    figure = plot_objectness(nothing, nothing, nothing, assignment=[], targets=[], scores=[])
    figure.savefig(io.BytesIO())
    assert len(figure.axes) == n_events
    assert all(map(figure.bbox.contains, *figure.legends[0].get_window_extent().corners().T))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"centers": torch.zeros(1, 2)}, "centers is a Tensor, not a Collection"),
        ({"centers": Collection(eta=[0], phi=[0])}, "cover 3, 3 and 1 events"),
        ({"clusters": Collection(eta=[0], phi=[0])}, "no column of clusters called 'pt'"),
        ({"centers": Collection(eta=[np.nan], phi=[0], offsets=[0, 0, 1, 1])}, "event 1 has a NaN"),
        ({"assignment": [0]}, "assignment has 1 value for 5 points"),
        ({"targets": [0.9, 0, 0]}, r"targets\[0\] is 0.9"),
        ({"scores": [0.5]}, "scores has 1 value for 3 clusters"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(TrainvetError, match=message):
        plot_objectness(**arguments(**changes))
