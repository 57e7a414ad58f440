"""What is said of a NaN or an Inf is what it really does, and healthy ones are only noted."""

import math
import pickle

import h5py
import numpy as np
import pytest
import torch
import torchmetrics
from helpers import alarms, found
from torch import nn, optim

import trainvet

NAN, INF = math.nan, math.inf
OPTIMIZERS = [
    (optim.Adam, {}),
    (optim.AdamW, {"amsgrad": True, "weight_decay": 0}),
    (optim.NAdam, {}),
    (optim.RAdam, {}),
    (optim.Adamax, {}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"centered": True}),
    (optim.Adagrad, {}),
    (optim.Adadelta, {}),
    (optim.SGD, {"momentum": 0.9}),
    (optim.Rprop, {}),
    (optim.ASGD, {}),
]


def spoil_and_step(kind, options, faults):
    """Return the hints for this state, and the spoiled element's weight before and after."""
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(3))
    optimizer = kind([weight], lr=0.1, **options)

    def step():
        weight.grad = torch.randn(3)
        optimizer.step()

    for _ in range(8):  # RAdam starts as SGD
        step()
    if not faults:
        return [key for key, value in optimizer.state[weight].items() if torch.is_tensor(value)]
    for key, value in faults.items():
        optimizer.state[weight][key].view(-1)[0] = value
    findings = trainvet.show(optimizer.state_dict()).findings
    assert [finding.severity for finding in findings] == ["error"] * len(faults)
    before = weight[0].item()
    step()
    return " ".join(finding.hint for finding in findings), before, weight[0].item()


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_the_hint_for_optimizer_state_says_what_the_next_step_does(kind, options):
    for key in spoil_and_step(kind, options, {}):
        for value in (NAN, INF):
            hint, before, after = spoil_and_step(kind, options, {key: value})
            assert "will corrupt" not in hint or not math.isfinite(after), (key, value)
            assert "corrupt" in hint or math.isfinite(after), (key, value)
            if key not in ("step", "mu_product") and kind is not optim.Rprop:  # which may pause
                assert ("no longer learn" in hint) == (after == before), (key, value)


def test_weights_do_not_stay_finite_if_both_moments_are_inf():
    hint, _, after = spoil_and_step(optim.Adam, {}, {"exp_avg": INF, "exp_avg_sq": INF})
    assert math.isnan(after) and "will corrupt" in hint and "stay finite" not in hint


def test_overflow_in_an_export_is_not_called_divergence():
    model = nn.BatchNorm1d(2)
    model.running_var[0] = 1e5
    (finding,) = trainvet.show(model.half().state_dict()).findings
    assert finding.severity == "error" and "65,504" in finding.hint and "bfloat16" in finding.hint
    (finding,) = trainvet.show(model.float().state_dict()).findings
    assert "float16" not in finding.hint


class Box:
    """It has the attributes that gym and gymnasium pickle."""

    def __init__(self, low, high):
        self.low, self.high = np.array(low, "float32"), np.array(high, "float32")
        self.bounded_below, self.bounded_above = self.low > -INF, self.high < INF


class Observations(Box):
    pass


def in_model(name, *values):
    return {"fc.weight": torch.ones(2), name: torch.tensor(values)}


@pytest.mark.parametrize(
    ("value", "severity"),
    [
        (Box([0, 0], [1, INF]), "note"),
        ({"spaces": {"a": (Observations([-4.8, -INF], [4.8, INF]),)}}, "note"),
        (Box([0, INF], [1, 1]), "warning"),
        (Box([0, NAN], [1, 1]), "warning"),
        ({"low": np.array([1, 2.0]), "high": np.array([3, INF])}, "warning"),
        (in_model("actor.action_low", -INF, -INF), "note"),
        (in_model("actor.action_low", INF, INF), "error"),
        (in_model("high_res.bias", INF, INF), "error"),
        (in_model("clamp_max", INF, INF), "note"),
        (in_model("normalizer.min", INF, INF), "note"),
        (in_model("normalizer.running_max", -INF, -INF), "note"),
        (in_model("normalizer.running_max", INF, INF), "error"),
        (in_model("observer.max_val", 1, INF), "warning"),
        ({"missing_values": NAN}, "note"),
        ({"missing_values": np.array([1, NAN])}, "warning"),
        (np.ma.masked_invalid([1, NAN, INF]), "note"),
        (np.ma.array([1, NAN], mask=[True, False]), "warning"),
    ],
)
def test_healthy_infinities_and_their_faulty_twins(value, severity, tmp_path):
    (tmp_path / "file.pkl").write_bytes(pickle.dumps(value))
    findings = trainvet.show(tmp_path / "file.pkl").findings
    assert {finding.severity for finding in findings} == {severity}


def test_a_metric_that_has_seen_no_data():
    metric = torchmetrics.MaxMetric()
    metric.persistent(True)
    model = nn.ModuleDict({"fc": nn.Linear(2, 2), "peak": metric})
    assert found(trainvet.show(model.state_dict())) == [("note", "inf", ("peak.max_value",))]


def test_the_fill_value_of_a_netcdf_variable(tmp_path):
    with h5py.File(tmp_path / "grid.nc", "w") as file:
        file["t2m"] = np.ones(3)
        file["t2m"].attrs["_FillValue"] = np.array([NAN])
    assert not alarms(trainvet.show(tmp_path / "grid.nc"))
