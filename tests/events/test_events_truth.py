"""Labels and objectness targets: known numbers, the per-event reference, and bad input."""

import json
import math
from itertools import accumulate

import events_reference as reference
import numpy as np
import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from trainvet import TrainvetError
from trainvet.events import assign_labels, collate, eta_phi, objectness_targets, ragged, renumber

GOLDEN = json.loads((ROOT / "tests/fixtures/events-golden.json").read_text())
MODES = ["all_in_radius", "closest_only"]
NAN = float("nan")

# A grid of binary fractions gives exact ties, exact hits of the radius, and pairs across the seam.
GRID = st.tuples(
    st.sampled_from([-1, -0.5, 0, 0.25, 0.5, 1]),
    st.sampled_from([-3.125, -3, -2.75, -0.5, 0, 0.5, 2.75, 3, 3.125, 6.25]),
)
EVENTS = st.lists(st.tuples(st.lists(GRID, max_size=40), st.lists(GRID, max_size=5)), max_size=5)
RADII = st.sampled_from([0, 0.5, 0.8, 1.25, math.inf])


def flat(by_event, dtype=torch.float64):
    """Positions, offsets and event indices."""
    rows = [row[:2] for event in by_event for row in event]
    offsets = torch.tensor([0, *accumulate(map(len, by_event))])
    event = torch.repeat_interleave(offsets.diff())
    return torch.tensor(rows, dtype=dtype).reshape(-1, 2), offsets, event


def labels_of(points, centers, dtype=torch.float64, **options):
    found = assign_labels(*flat(points, dtype)[:2], *flat(centers, dtype)[:2], **options)
    assert found.labels.dtype == found.nearest.dtype == found.center.dtype == torch.int64
    return {name: getattr(found, name).tolist() for name in ("labels", "nearest", "center")}


def targets_of(clusters, centers, **options):
    targets = objectness_targets(*flat(clusters)[::2], *flat(centers)[::2], **options)
    assert targets.dtype == torch.float32
    return targets.tolist()


@pytest.mark.parametrize("case", GOLDEN["labels"], ids=lambda case: case["name"])
def test_known_labels_and_targets(case):
    points, centers, clusters = (
        [event[name] for event in case["events"]] for name in ("points", "centers", "clusters")
    )
    expected = {name: case[name] for name in ("labels", "nearest", "center")}
    for dtype in (torch.float32, torch.float64):
        assert labels_of(points, centers, dtype, radius=case["radius"]) == expected
    for mode in MODES:
        found = targets_of(clusters, centers, radius=case["objectness_radius"], mode=mode)
        assert found == case["objectness"][mode]


@pytest.mark.parametrize("case", GOLDEN["labels"], ids=lambda case: case["name"])
def test_known_labels_from_a_batch(case):
    def columns(rows, names):
        return dict(zip(names, np.reshape(rows, (-1, len(names))).T, strict=True))

    batch = collate(
        {
            "hits": columns(event["points"], ["eta", "phi"]),
            "truth": columns(event["centers"], ["eta", "phi", "pt", "mass"]),
        }
        for event in case["events"]
    )
    found = batch.labels("hits", "truth", radius=case["radius"])
    assert (found.labels.tolist(), found.center.tolist()) == (case["labels"], case["center"])
    np.testing.assert_allclose(found.center_four_momenta, case["center_four_momenta"], 1e-5, 1e-6)
    positions, _, event = flat([event["centers"] for event in case["events"]])
    assert torch.equal(found.center_eta_phi, positions) and torch.equal(found.center_event, event)
    assert batch.labels("truth", "hits").center_four_momenta is None


def test_known_eta_phi():
    found = eta_phi(torch.tensor(GOLDEN["eta_phi"]["pxyz"], dtype=torch.float64))
    np.testing.assert_allclose(found, GOLDEN["eta_phi"]["eta_phi"], 1e-10)


@given(EVENTS, RADII)
def test_labels_equal_the_reference(events, radius):
    points, centers = [event[0] for event in events], [event[1] for event in events]
    expected = reference.assign_labels(points, centers, radius)
    assert labels_of(points, centers, radius=radius) == expected


@pytest.mark.parametrize("block", [256, 1 << 16])
def test_labels_of_large_uneven_events_equal_the_reference(block, monkeypatch):
    monkeypatch.setattr(ragged, "_CPU_BLOCK", block)
    random = np.random.default_rng(0)
    points, centers = (
        [random.uniform([-2.4, -math.pi], [2.4, math.pi], (n, 2)).tolist() for n in sizes]
        for sizes in ([1500, 0, 1, 1024, 257, 700, 3], [2, 3, 1, 4, 40, 0, 9])
    )
    assert labels_of(points, centers) == reference.assign_labels(points, centers, 0.8)


@given(EVENTS, RADII, st.sampled_from(MODES), st.randoms())
def test_targets_equal_the_reference_however_events_are_interleaved(events, radius, mode, random):
    expected = [t for event in events for t in reference.objectness(*event, radius, mode)]
    clusters, _, event = flat([event[0] for event in events])
    centers, _, center_event = flat([event[1] for event in events])
    # Rows keep their order within an event, on which ties depend.
    shuffled = torch.tensor(random.sample(event.tolist(), len(event)), dtype=torch.int64)
    place = shuffled.argsort(stable=True)
    mixed = torch.empty_like(clusters).index_copy_(0, place, clusters)
    found = objectness_targets(
        mixed, shuffled, centers.flip(0), center_event.flip(0), radius=radius, mode=mode
    )
    assert found[place].tolist() == expected


@given(
    st.lists(
        st.tuples(st.sampled_from([-1, 0, 1, 2, 7, 2**63 - 1]), st.sampled_from([0, 1, 4, 10**15]))
    )
)
def test_renumber_equals_the_reference(rows):
    labels, event = [row[0] for row in rows], [row[1] for row in rows]
    found = renumber(labels, event).tolist()
    for this in set(event):
        own = [place for place, index in enumerate(event) if index == this]
        assert [found[j] for j in own] == reference.renumber([labels[j] for j in own])
    assert renumber(labels).tolist() == reference.renumber(labels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("radius", [0.1, 0.3, 0.4, 0.8, 1.5])
def test_exactly_on_the_radius_is_inside(radius, dtype):
    beyond = torch.tensor(radius, dtype=dtype).nextafter(torch.tensor(9, dtype=dtype)).item()
    rows = [(radius, 0), (0, radius), (0, -radius), (beyond, 0), (0, -beyond)]
    assert labels_of([rows], [[(0, 0)]], dtype, radius=radius)["labels"] == [0, 0, 0, -1, -1]
    clusters, centers = flat([rows], dtype)[::2], flat([[(0, 0)]], dtype)[::2]
    assert objectness_targets(*clusters, *centers, radius=radius).tolist() == [1, 1, 1, 0, 0]


def test_the_seam_is_no_gap():
    assert labels_of([[(0, -3.1)]], [[(0, -2.5), (0, 3.1)]])["nearest"] == [1]
    assert targets_of([[(0, 2.6), (0, -3.1)]], [[(0, 3.1)]], mode="closest_only") == [0, 1]


def test_an_event_without_noise_keeps_its_first_cluster():
    found = labels_of([[(0, 0), (2, 2)], [(0, 0)]], [[(0, 0), (2, 2)], []])
    assert found["labels"] == [0, 1, -1]


def test_a_tie_goes_to_the_lower_index():
    assert labels_of([[(0, 0)]], [[(2, 2), (0.5, 0), (0, 0.5), (-0.5, 0)]])["nearest"] == [1]


def test_inputs_may_be_arrays_and_are_left_as_they_were():
    points = torch.tensor([[0.0, 7.0], [0.0, -9.0]], requires_grad=True)
    centers = np.array([[9.0, 9.0], [0.0, 0.7]], ">f8")[::-1]
    offsets = torch.tensor([0, 2], dtype=torch.int32)
    assert assign_labels(points, offsets, centers, [0, 2]).labels.tolist() == [0, -1]
    assert points.tolist() == [[0, 7], [0, -9]] and centers.tolist() == [[0, 0.7], [9, 9]]
    labels = torch.tensor([4, -1, 2])
    assert renumber(labels).tolist() == [1, -1, 0] and labels.tolist() == [4, -1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"point_offsets": [0, 3, 2, 4]}, "point_offsets fall from 3 to 2 at event 1"),
        ({"point_offsets": [0, 1, 2, 5]}, "point_offsets overrun the 4 rows: they end at 5"),
        ({"center_offsets": [0, 1, 1, 1]}, "center_offsets stop short of the 2 rows"),
        ({"point_offsets": [1, 2, 3, 4]}, "point_offsets start at 1"),
        ({"point_offsets": []}, "point_offsets are empty"),
        ({"point_offsets": [0, 1.5, 2, 4]}, r"point_offsets\[1\] is 1.5"),
        ({"center_offsets": [0, 2]}, "point_offsets cover 3 events and center_offsets 1"),
        ({"points": torch.zeros(4, 3)}, r"points has shape \(4, 3\), and needs 2 columns"),
        ({"centers": torch.zeros(2)}, r"centers has shape \(2,\)"),
        ({"centers": "jets"}, "centers is not an array"),
        ({"points": [[0, 0], [0, NAN], [0, 0], [0, 0]]}, "event 2 has a NaN position, in row 1 of"),
        ({"centers": [[0, 0], [NAN, 0]]}, "event 1 has a NaN position, in row 1 of centers"),
        ({"centers": [[math.inf, 0], [0, 0]]}, "event 0 has an infinite position"),
        ({"radius": "0.8"}, "radius is '0.8'"),
        ({"radius": -1}, "radius is -1"),
        ({"radius": NAN}, "radius is nan"),
    ],
)
def test_bad_input_for_labels(changes, message):
    good = {
        "points": torch.zeros(4, 2),
        "point_offsets": [0, 1, 1, 4],
        "centers": torch.zeros(2, 2),
        "center_offsets": [0, 1, 2, 2],
    }
    assert assign_labels(**good).labels.tolist() == [0, -1, -1, -1]
    with pytest.raises(TrainvetError, match=message):
        assign_labels(**good | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mode": "nearest"}, "'nearest' is unknown. Choose from 'all_in_radius', 'closest_only'"),
        ({"cluster_event": [0, 1, 2]}, "cluster_event has 3 values for 2 clusters"),
        ({"center_event": [-1]}, r"center_event\[0\] is -1"),
        ({"clusters": torch.zeros(2, 4)}, "needs 2 columns"),
        ({"clusters": [[0, 0], [NAN, 0]]}, "event 7 has a NaN position"),
    ],
)
def test_bad_input_for_targets(changes, message):
    good = {
        "clusters": torch.zeros(2, 2),
        "cluster_event": [0, 7],
        "centers": torch.zeros(1, 2),
        "center_event": [7],
    }
    assert objectness_targets(**good).tolist() == [0, 1]
    with pytest.raises(ValueError, match=message):
        objectness_targets(**good | changes)
