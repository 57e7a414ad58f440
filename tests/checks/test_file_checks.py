"""Each fault is found, and its healthy twin stays quiet."""

import argparse
import collections
import copy
import math
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from helpers import alarms, document_of, found
from torch import nn

import trainvet

NAN, INF = math.nan, math.inf


def trained(groups=None):
    torch.manual_seed(0)
    model = nn.Sequential(
        collections.OrderedDict(
            a=nn.Linear(4, 4), b=nn.Linear(4, 4), bn=nn.BatchNorm1d(4), fc=nn.Linear(4, 2)
        )
    )
    optimizer = torch.optim.Adam(groups(model) if groups else model.parameters())
    (model(torch.randn(8, 4)).square().mean() * 1e-2).backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def test_a_healthy_checkpoint_is_quiet(save):
    checkpoint = trained()
    checkpoint["early_stopping"] = {
        "best_metric": INF,
        "best_model_state": copy.deepcopy(checkpoint["model"]),
    }
    checkpoint["args"] = argparse.Namespace(max_norm=INF)
    checkpoint["clip_bounds"] = (-INF, INF)
    checkpoint["callbacks"] = {
        "ModelCheckpoint": {"kth_value": torch.tensor(INF), "best_score": torch.tensor(-INF)}
    }
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD([torch.ones(1)]))
    checkpoint["scheduler"] = plateau.state_dict()
    assert not alarms(trainvet.show(save(checkpoint)))
    assert not trainvet.show(save(trained())).findings


@pytest.mark.parametrize("fault", [NAN, INF, -INF])
@pytest.mark.parametrize(
    "path",
    [("model", "fc.weight"), ("model", "bn.running_var"), ("optimizer", "state", 6, "exp_avg")],
)
def test_non_finite_weights_statistics_and_moments_are_errors(path, fault, save):
    node = checkpoint = trained()
    for key in path:
        node = node[key]
    node.view(-1)[3] = fault
    for source in (save(checkpoint), checkpoint):
        result = trainvet.show(source)
        assert found(result) == [("error", "nan" if math.isnan(fault) else "inf", path)]
        assert f"first at {[0, 3] if node.dim() == 2 else [3]}" in result.findings[0].message
        assert ("state of fc.weight" in result.findings[0].message) == (path[0] == "optimizer")


def test_state_is_not_named_where_the_file_cannot_tell(save):
    pytest.importorskip("torch", minversion="2.6")  # whose optimizers take names
    checkpoint = trained(
        lambda m: [{"params": [m.b.weight, m.fc.weight]}, {"params": [m.a.weight]}]
    )
    owners = {
        t.path[2]: t.parameter
        for t in trainvet.show(save(checkpoint)).tensors
        if t.path[0] == "optimizer"
    }
    assert owners == {0: None, 1: "fc.weight", 2: None}
    named = trained(lambda m: [("b.weight", m.b.weight), ("a.weight", m.a.weight)])
    assert trainvet.show(save(named)).tensors[-1].parameter == "a.weight"


@pytest.mark.parametrize(
    ("value", "severity"),
    [
        ({"fc.weight": torch.tensor([NAN])}, "error"),
        ({"weight": torch.tensor([NAN]), "bias": torch.ones(1)}, "error"),
        ({"state_dict": {"codebook": torch.tensor([NAN])}}, "error"),
        ({"weight": torch.tensor([NAN]), "image": torch.ones(1)}, "warning"),
        ({"surface": {"t2m": torch.tensor([NAN, 1])}}, "warning"),
        (torch.tensor([INF, 1]), "warning"),
        ({"val_loss": NAN}, "warning"),
        ({"train_loss": INF}, "warning"),
        ({"best_loss": NAN}, "warning"),
        ({"best_loss": INF}, "note"),
        ({"attention_mask": torch.tensor([0, -INF])}, "note"),
        ({"attention_mask": torch.tensor([0, INF])}, "warning"),
        (
            {
                "x.weight": torch.ones(1),
                "x.bias": nn.Transformer.generate_square_subsequent_mask(3),
            },
            "note",
        ),
        ({"x.weight": torch.ones(1), "x.bias": torch.tensor([0, -INF])}, "error"),
        ({"mask_head.bias": torch.tensor([1, -INF])}, "error"),
        ({"masked_image": torch.tensor([-INF, -INF])}, "warning"),
        ({"args": {"lr": NAN}}, "warning"),
        ({"z": complex(NAN, 0)}, "warning"),
        ({"z": [1j, complex(1, INF), 2j]}, "warning"),
        ({"mask_head.weight": torch.tensor([1, -INF])}, "error"),
        ({"x.weight": torch.ones(1), "x.observer.min_val": torch.tensor(INF)}, "note"),
    ],
)
def test_severity_follows_the_role(value, severity, save):
    assert [finding.severity for finding in trainvet.show(save(value)).findings] == [severity]


def test_nan_in_a_plain_list_and_deep_in_tuples(save):
    value = {"lat": [0.5] * 3000 + [NAN, None], "parts": (1, 2, 3, 4, [torch.tensor([1, NAN])])}
    result = trainvet.show(save(value))
    assert [(f.path, f.index) for f in result.findings] == [
        (("lat",), (3000,)),
        (("parts", 4, 0), (1,)),
    ]
    assert "1 NaN (0.0333%)" in str(result)
    assert document_of(result)["tree"]["entries"][0]["stats"]["nan"] == 1


def test_the_hinted_ignore_rule_hides_just_that_finding(save):
    path = save({"a[0]*": torch.tensor([NAN]), "a0": torch.tensor([NAN])})
    rule = re.search(r"--ignore '(.*)'", trainvet.show(path).findings[0].hint)[1]
    result = trainvet.show(path, ignore=rule)
    assert (found(result), result.ignored) == ([("warning", "nan", ("a0",))], 1)


def flip(path, member, position):
    entry = next(e for e in zipfile.ZipFile(path).infolist() if e.filename.endswith(member))
    data = bytearray(path.read_bytes())
    start = (
        entry.header_offset
        + 30
        + sum(np.frombuffer(data, "<u2", 2, entry.header_offset + 26).tolist())
    )
    data[start + position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("views", "position"),
    [
        (lambda x: [x], 0),
        (lambda x: [x], 19_999_999),
        (lambda x: [x[100:200]], 5),
        (lambda x: [x[::2]], 4),
        (lambda x: [x[:70], x[50:100], x[100:]], 330),
    ],
)
def test_one_flipped_bit_names_its_tensor(views, position, save):
    value = {"good": torch.ones(5), "bad": views(torch.ones(5_000_000))}
    path = save(value)
    assert not alarms(trainvet.show(path))
    flip(path, "data/1", position)
    assert alarms(trainvet.show(path)) == [
        ("error", "checksum", ("bad", n)) for n in range(len(value["bad"]))
    ]
    unread = trainvet.show(path, stats=False)
    assert not alarms(unread) and {entry.check for entry in unread.skipped} == {
        "values",
        "checksum",
    }


@pytest.mark.parametrize("size", [10, 2_000_000])
def test_a_flipped_bit_in_the_pickle(size, save):
    path = save({"array": np.zeros(size), "text": "a" * 2000})
    flip(path, "data.pkl", 1000)
    assert alarms(trainvet.show(path)) == [("error", "checksum", None)]


def test_a_flipped_bit_in_an_npz(tmp_path):
    np.savez(tmp_path / "file.npz", a=np.ones(50), b=np.ones(50))
    flip(tmp_path / "file.npz", "b.npy", 200)
    assert found(trainvet.show(tmp_path / "file.npz")) == [("error", "checksum", ("b",))]


def test_checksums_switched_off_are_skipped_and_skipped_data_is_a_warning(save):
    pytest.importorskip("torch", minversion="2.6")  # for set_crc32_options
    torch.serialization.set_crc32_options(False)
    try:
        result = trainvet.show(save(torch.ones(100)))
    finally:
        torch.serialization.set_crc32_options(True)
    assert (result.findings, [entry.check for entry in result.skipped]) == ((), ["checksum"])
    with torch.serialization.skip_data():
        path = save({"x": torch.ones(100), "small": torch.ones(2)})
    assert found(trainvet.show(path)) == [
        ("warning", "no-data", ("x",)),
        ("warning", "no-data", ("small",)),
    ]


def test_oversized_view(save):
    big = torch.zeros(1000, 1000)
    (finding,) = trainvet.show(save({"row": big[:3]})).findings
    assert (finding.code, finding.message) == (
        "oversized-view",
        "keeps 4 MB of storage for 12 kB of values",
    )
    assert not trainvet.show(save({"row": big[:3].clone()})).findings
    assert not trainvet.show(save(list(big.chunk(10))), only="0").findings


@pytest.mark.parametrize(
    "value",
    [
        argparse.Namespace(lr=1),
        np.float64(1),
        [np.arange(3, dtype="u2"), np.array([True]), np.array(["a"]), np.array([None])],
        np.zeros(2, [("a", "f4")]),
        nn.Linear(1, 1),
        range(3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_allow_list_in_the_hint_works(value, save):
    pytest.importorskip("torch", minversion="2.6")  # which loads weights only by default
    path = save({"extra": value})
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(path)
    (finding,) = [f for f in trainvet.show(path).findings if f.code == "needs-unsafe-load"]
    assert finding.severity == "note" and "(at extra" in finding.message
    before = torch.serialization.get_safe_globals()
    try:
        exec("\n".join(line[4:] for line in finding.hint.splitlines()[1:]), {})
        assert "extra" in torch.load(path)
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("value", "protocol"), [(collections.defaultdict(list, a=[]), 2), (torch.ones(1), 4)]
)
def test_no_allow_list_is_offered_where_none_can_work(value, protocol, save):
    pytest.importorskip("torch", minversion="2.6")  # which loads weights only by default
    path = save(value, pickle_protocol=protocol)
    with (
        torch.serialization.safe_globals([collections.defaultdict, list]),
        pytest.raises(Exception, match="Weights only"),
    ):
        torch.load(path)
    assert "No allow-list makes torch.load accept it" in trainvet.show(path).findings[0].hint


def test_all_that_torch_allows_is_known_to_be_allowed():
    pytest.importorskip("torch", minversion="2.6")  # which loads weights only by default
    from trainvet.sources.pickles.safety import is_allowed_by_torch

    script = "import torch._weights_only_unpickler as w; print(*w._get_allowed_globals())"
    names = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stdout.split()
    assert len(names) > 100 and [name for name in names if not is_allowed_by_torch(name)] == []


def test_best_is_last(save):
    model = nn.Linear(2, 2)
    checkpoint = {
        "model_state_dict": model.state_dict(),
        "early_stopping": {"best_model_state": model.state_dict()},
    }
    expected = [("warning", "best-is-last", ("early_stopping", "best_model_state"))]
    assert found(trainvet.show(save(checkpoint), stats=False)) == expected
    checkpoint["early_stopping"]["best_model_state"] = checkpoint["model_state_dict"]
    assert found(trainvet.show(save(checkpoint))) == expected
    assert not alarms(trainvet.show(save({**checkpoint, "epoch": 5, "best_epoch": 5})))
    checkpoint["early_stopping"]["best_model_state"] = copy.deepcopy(model.state_dict())
    assert not trainvet.show(save(checkpoint)).findings


def test_dead_moments(save):
    checkpoint = trained()
    state = checkpoint["optimizer"]["state"][6]
    state["exp_avg"][0] = state["exp_avg_sq"][0] = 0  # never had a gradient, which is healthy
    assert not trainvet.show(save(checkpoint)).findings
    state.update(exp_avg=state["exp_avg"].half(), exp_avg_sq=state["exp_avg_sq"].half())
    dead = int(((state["exp_avg_sq"] == 0) & (state["exp_avg"] != 0)).sum())
    (finding,) = trainvet.show(save(checkpoint)).findings
    assert (finding.code, finding.path) == ("dead-moments", ("optimizer", "state", 6, "exp_avg_sq"))
    assert f"0 in {dead} elements" in finding.message and "fc.weight" in finding.message


def test_a_table_of_lists_gets_one_finding():
    result = trainvet.show({"boxes": [[n, NAN if n > 6 else 0.5] for n in range(2000)]})
    assert [(f.path, f.index) for f in result.findings] == [(("boxes",), (7, 1))]
    assert "1,993 NaN" in result.findings[0].message and len(str(result).splitlines()) < 20
