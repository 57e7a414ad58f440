"""The losses: known numbers, the per-event reference, gradients, memory and bad input."""

import json
import math

import events_reference as reference
import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainvet import TrainvetError
from trainvet.events import (
    assign_labels,
    condensation_loss,
    direction_loss,
    objectness_loss,
    objectness_targets,
    ragged,
)

GOLDEN = json.loads((ROOT / "tests/fixtures/events-golden.json").read_text())["loss"]
BETA_TYPES = ["default", "pt", "pt+bc"]
NORMS = [{}, {"lorentz_norm": True}, {"spatial_part_only": True}]
WEIGHTS = st.sampled_from([0, 0.1, 1, 2.5])
OPTIONS = st.fixed_dictionaries(
    {
        "beta_type": st.sampled_from(BETA_TYPES),
        **dict.fromkeys(["attr_weight", "repul_weight", "coord_weight", "noise_weight"], WEIGHTS),
        **dict.fromkeys(["lorentz_norm", "spatial_part_only", "scalars_oc"], st.booleans()),
    }
)
# Each event's labels: with gaps, and often none, only noise, no noise or one object.
EVENTS = st.lists(st.lists(st.sampled_from([-1, 0, 1, 5, 10**12]), max_size=11), max_size=4)


@pytest.fixture(autouse=True)
def one_thread():
    """Thousands of tiny operations, each of which would wait for a core that other tests use."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def known_output(case, beta_type):
    x = torch.tensor(case["x"])
    last = {"default": "beta_logit", "pt+bc": "signal_probability"}.get(beta_type)
    return torch.cat([x, torch.tensor(case[last])[:, None]], dim=1) if last else x


def random_output(n, beta_type, dimensions=5, dtype=torch.float64):
    output = torch.randn(n, dimensions + (beta_type != "pt"), dtype=dtype)
    if beta_type == "pt+bc":
        output[:, -1].sigmoid_()
    return output.requires_grad_()


def flat(events):
    labels = torch.tensor([label for event in events for label in event], dtype=torch.int64)
    return labels, torch.tensor([i for i, e in enumerate(events) for _ in e], dtype=torch.int64)


def assert_same_with_gradients(found, expected, *leaves):
    def gradients(total):
        """The first derivatives, and the second ones in one direction."""
        zero = 0 * sum(leaf.square().sum() for leaf in leaves)  # so that every leaf is used
        first = torch.autograd.grad(total + zero, leaves, create_graph=True)
        return first, torch.autograd.grad(sum(part.square().sum() for part in first), leaves)

    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(gradients(found), gradients(expected), rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize(
    ("case", "known"), [(case, known) for case in GOLDEN for known in case["condensation_loss"]]
)
def test_known_condensation_loss(case, known):
    output = known_output(case, known["options"].get("beta_type", "default"))
    labels, event, pt, inputs = (torch.tensor(case[k]) for k in ("labels", "event", "pt", "inputs"))
    loss = condensation_loss(output, labels, event, pt=pt, inputs=inputs, **known["options"])
    assert loss.total.item() == pytest.approx(known["total"], rel=1e-5)
    assert {k: v.item() for k, v in loss.parts.items()} == pytest.approx(known["parts"], rel=1e-5)


@pytest.mark.parametrize("known", GOLDEN[0]["direction_loss"])
def test_known_direction_loss(known):
    case, beta_type = GOLDEN[0], known["options"].get("beta_type", "default")
    output, momenta = known_output(case, beta_type), case["center_four_momenta"]
    loss = direction_loss(output, case["labels"], momenta, beta_type=beta_type)
    assert loss.total.item() == pytest.approx(known["total"], rel=1e-5)
    assert list(loss.parts) == ["direction", "noise_classification"][: 1 + (beta_type == "pt+bc")]


def check_against_the_reference(labels, event, options):
    output = random_output(len(labels), options["beta_type"])
    pt = torch.randint(1, 4, labels.shape).double().requires_grad_()  # with ties for the anchor
    inputs = torch.randn(len(labels), 5 + options.get("scalars_oc", 0), dtype=torch.float64)
    loss = condensation_loss(output, labels, event, pt=pt, inputs=inputs, **options)
    total, parts = reference.condensation_loss(
        output, labels, event, pt=pt, inputs=inputs, **options
    )
    torch.testing.assert_close(loss.parts, parts, rtol=1e-9, atol=1e-12)
    assert_same_with_gradients(loss.total, total, output, pt)


@given(EVENTS, OPTIONS, st.booleans(), st.integers(0, 999))
def test_condensation_loss_equals_the_reference(events, options, is_shuffled, seed):
    torch.manual_seed(seed)
    labels, event = flat(events)
    order = torch.randperm(len(labels)) if is_shuffled else slice(None)
    check_against_the_reference(labels[order], event[order], options)


@pytest.mark.parametrize("block", [48, 1 << 16])
@pytest.mark.parametrize("beta_type", ["default", "pt"])
def test_loss_of_large_uneven_events_equals_the_reference(block, beta_type, monkeypatch):
    monkeypatch.setattr(ragged, "_CPU_BLOCK", block)  # 48 parts a tile from some of its objects
    torch.manual_seed(0)
    shapes = [(150, 4), (0, 1), (1, 1), (64, 2), (20, 0), (33, 5)]
    labels, event = flat([torch.randint(-1, k, (n,)).tolist() for n, k in shapes])
    check_against_the_reference(labels, event, {"beta_type": beta_type})


@given(st.lists(st.integers(-1, 2), max_size=8), st.sampled_from(BETA_TYPES), st.integers(3, 5))
def test_direction_loss_equals_the_reference(center, beta_type, dimensions):
    torch.manual_seed(len(center))
    center = torch.tensor(center, dtype=torch.int64)
    output = random_output(len(center), beta_type, dimensions)
    momenta = torch.randn(3, 4, dtype=torch.float64)
    found = direction_loss(output, center, momenta, beta_type=beta_type).total
    expected = reference.direction_loss(output, center, momenta, beta_type)
    assert_same_with_gradients(found, expected, output)


@pytest.mark.parametrize("norm", NORMS, ids=str)
@pytest.mark.parametrize("beta_type", BETA_TYPES)
def test_gradcheck(beta_type, norm):
    torch.manual_seed(1)
    labels, event = flat([[0, 2, -1, 2, 0, 0, 0, -1, 2, 0, 2], [], [-1], [1, 1]])
    output, pt = random_output(14, beta_type, 4), (torch.rand(14).double() + 1).requires_grad_()
    inputs, momenta = torch.randn(14, 4), torch.randn(3, 4)

    def condensation(output, pt):
        options = {"beta_type": beta_type, "coord_weight": 0.5, **norm}
        loss = condensation_loss(output, labels, event, pt=pt, inputs=inputs, **options)
        return torch.stack([loss.total, *loss.parts.values()])

    assert gradcheck(condensation, (output, pt))
    assert gradgradcheck(condensation, (output, pt), fast_mode=True)
    assert gradcheck(
        lambda o: direction_loss(o, labels, momenta, beta_type=beta_type).total, output
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("beta_type", BETA_TYPES)
@pytest.mark.parametrize(
    "events", [[], [[-1, -1]], [[0, 0, 0]], [[0]], [[3, 7, -1], [], [-1], [9, 9]]], ids=str
)
def test_values_and_gradients_are_finite_at_the_edges(events, beta_type, dtype):
    labels, event = flat(events)
    extremes = {"default": [0, -1e4, 1e4], "pt": [0], "pt+bc": [0, 1e-40, 1]}[beta_type]
    given = {"pt": torch.ones(len(labels)), "inputs": torch.zeros(len(labels), 4)}
    for last in extremes:
        for norm in NORMS:
            output = torch.zeros(len(labels), 4 + (beta_type != "pt"), dtype=dtype)
            output[:, -1] = last
            output.requires_grad_()
            options = {"beta_type": beta_type, "coord_weight": 1, **norm, **given}
            total = condensation_loss(output, labels, event, **options).total
            total = (
                total + direction_loss(output, labels, torch.ones(10, 4), beta_type=beta_type).total
            )
            total.backward()
            assert total.isfinite() and total.dtype == torch.promote_types(dtype, torch.float32)
            assert output.grad.isfinite().all() and output.grad[:, :4].abs().le(100).all()


@pytest.mark.parametrize("x", [0.0, 1.0], ids=["no direction", "the right direction"])
def test_second_derivatives_are_finite_where_a_length_is_zero(x):
    output, labels = torch.full((3, 4), x, requires_grad=True), [0, 0, -1]
    total = condensation_loss(
        output, labels, [0] * 3, inputs=torch.ones(3, 3), coord_weight=1
    ).total
    total = total + direction_loss(output, labels, torch.ones(1, 4)).total
    (gradient,) = torch.autograd.grad(total, output, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), output)[0].isfinite().all()


def test_the_charge_is_held_and_the_first_of_the_held_is_the_anchor():
    output = torch.tensor([[0, 10], [1, 30], [3, 20]], dtype=torch.float64)
    charge = (math.atanh(1 - 1e-4) / 1.01) ** 2 + 3
    expected = charge**2 * sum(math.log(1 + math.e * d / 2) for d in (1, 9)) / 3.001
    found = condensation_loss(output, [0, 0, 0], [0, 0, 0]).parts["attractive"]
    assert found.item() == pytest.approx(expected)


def test_logs_are_held_above_minus_100():
    output = torch.tensor([[1.0, 0, 0, 0], [1, 0, 0, 1]])
    loss = direction_loss(output, [0, -1], [[1.0, 1, 0, 0]], beta_type="pt+bc")
    assert loss.parts["noise_classification"] == 200


def test_a_nan_from_the_model_reaches_the_loss():
    """Which is what a GradScaler, or the user's own check, waits for."""
    for column in (0, 2):
        output = torch.zeros(3, 3)
        output[1, column] = math.nan
        assert condensation_loss(output, [0, 0, -1], [0, 0, 0]).total.isnan()


def test_autocast_changes_nothing():
    output, (labels, event) = (
        random_output(5, "default", 3, torch.float32),
        flat([[0, 1, -1, 0, 1]]),
    )
    with torch.autocast("cpu"):
        inside = condensation_loss(output, labels, event).total
    assert_same_with_gradients(inside, condensation_loss(output, labels, event).total, output)


class Watch(TorchDispatchMode):
    """Counts torch's operations, and finds the largest tensor that they give."""

    operations = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.operations, self.largest = self.operations + 1, max([self.largest, *sizes])
        return result


def watch_a_step(sizes, counts):
    torch.manual_seed(0)
    sizes, counts = torch.tensor([0, *sizes]), torch.tensor([0, *counts])
    event, center_event = torch.repeat_interleave(sizes[1:]), torch.repeat_interleave(counts[1:])
    points, centers = torch.rand(len(event), 2), torch.rand(len(center_event), 2)
    output = torch.randn(len(event), 4, requires_grad=True)
    with Watch() as watch:
        truth = assign_labels(points, sizes.cumsum(0), centers, counts.cumsum(0))
        objectness_targets(points, event, centers, center_event, mode="closest_only")
        condensation_loss(output, truth.labels, event).total.backward()
    return watch


def test_no_loop_over_events(monkeypatch):
    monkeypatch.setattr(ragged, "_CPU_BLOCK", 1 << 40)
    few, many = (watch_a_step([50] * n, [3] * n).operations for n in (3, 300))
    assert many < 1.1 * few


def test_memory_follows_the_pairs_within_events(monkeypatch):
    """One event has many points, another many objects: padding to either would show."""
    monkeypatch.setattr(ragged, "_CPU_BLOCK", 1 << 40)
    sizes, counts = [5000, 200] + [10] * 500, [2, 100] + [2] * 500
    pairs = sum(n * k for n, k in zip(sizes, counts, strict=True))
    assert watch_a_step(sizes, counts).largest <= 2 * pairs


def test_objectness_loss_weighs_the_classes_equally():
    def cross_entropy(logit):
        return math.log1p(math.exp(-logit))

    logits = torch.tensor([2.0, -1.0, 0.5, 30.0], dtype=torch.float64, requires_grad=True)
    targets = torch.tensor([1.0, 0, 0, 0])
    negatives = (cross_entropy(1) + cross_entropy(-0.5) + cross_entropy(-10)) / 3
    assert objectness_loss(logits, targets).item() == pytest.approx(cross_entropy(2) + negatives)
    assert objectness_loss(logits[1:, None], targets[1:].bool()).item() == pytest.approx(negatives)
    assert objectness_loss([-math.inf], [1]).item() == pytest.approx(cross_entropy(-10))
    assert gradcheck(lambda values: objectness_loss(values, targets), logits)
    nothing = objectness_loss(logits[:0], targets[:0])
    nothing.backward()
    assert nothing == 0 and not logits.grad.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beta_type": "bc"}, "beta_type 'bc' is unknown. Choose from 'default', 'pt', 'pt\\+bc'"),
        ({"beta_type": "pt", "pt": None}, "needs pt"),
        ({"beta_type": "pt", "pt": torch.ones(2)}, "pt has 2 values for 3 points"),
        ({"beta_type": "pt+bc", "output": torch.full((3, 4), 1.5)}, r"0\.\.1 .* row 0 has 1.5"),
        ({"beta_type": "pt+bc", "output": torch.full((3, 4), -0.25)}, "-0.25. Apply a sigmoid"),
        ({"beta_type": "pt+bc", "output": torch.full((3, 4), math.nan)}, "row 0 has nan"),
        ({"beta_type": "pt", "pt": [0, -0.5, 1]}, r"pt\[1\] is -0.5.*not its logarithm"),
        ({"output": torch.zeros(3)}, r"output has shape \(3,\)"),
        ({"output": torch.zeros(3, 1)}, "at least 2 columns"),
        ({"spatial_part_only": True}, "spatial_part_only needs .* at least 5 columns"),
        ({"lorentz_norm": True, "output": torch.zeros(3, 2)}, "lorentz_norm needs"),
        ({"labels": [0, 0]}, "labels has 2 values for 3 points"),
        ({"labels": [0, 0.5, 1]}, r"labels\[1\] is 0.5"),
        ({"event": [0, 3]}, "event has 2 values for 3 points"),
        ({"inputs": None}, "coord_weight above 0 needs inputs"),
        ({"inputs": torch.ones(3, 4)}, r"inputs has shape \(3, 4\), and needs \(3, 3\)"),
        ({"scalars_oc": True}, r"inputs has shape \(3, 3\), and needs \(3, 4\)"),
    ],
)
def test_bad_input_for_the_condensation_loss(changes, message):
    good = {"output": torch.zeros(3, 4), "labels": [0, 0, -1], "event": [0, 0, 0]}
    good |= {"pt": torch.ones(3), "inputs": torch.ones(3, 3), "coord_weight": 1}
    assert condensation_loss(**good).total > 0
    with pytest.raises(TrainvetError, match=message):
        condensation_loss(**good | changes)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (direction_loss, (torch.ones(1, 3), [0], torch.ones(1, 4)), "at least 4 columns"),
        (direction_loss, (torch.ones(1, 4), [0], torch.ones(1, 3)), "E, px, py, pz"),
        (direction_loss, (torch.ones(1, 4), [1], torch.ones(1, 4)), "four_momenta has 1 row"),
        (objectness_loss, (torch.ones(2), [1]), "targets has 1 value for 2 logits"),
        (objectness_loss, (torch.ones(2, 2), [1, 0]), r"logits has shape \(2, 2\)"),
        (objectness_loss, (torch.ones(2), [1, -1]), r"targets\[1\] is -1"),
    ],
)
def test_bad_input_for_the_other_losses(function, arguments, message):
    with pytest.raises(TrainvetError, match=message):
        function(*arguments)
