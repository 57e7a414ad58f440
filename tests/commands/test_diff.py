"""`diff`, against figures that torch computes."""

import argparse
import copy
import json
import math

import numpy as np
import pytest
import torch
from helpers import document_of, linux_only, peak_megabytes, run, run_json
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import trainvet
from trainvet.stats.pairs import comparing, tiles

NAN, INF = math.nan, math.inf
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def weights():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).state_dict()


def expected(a, b):
    a, b = a.double().flatten(), b.double().flatten()
    both = a.isfinite() & b.isfinite()
    non_finite = int((~both & (a != b) & ~(a.isnan() & b.isnan())).sum())
    a, b = a[both], b[both]
    return (
        (a - b).abs().max(),
        (a - b).norm() / a.norm(),
        a.dot(b) / a.norm() / b.norm(),
        non_finite,
    )


@given(
    dtypes=st.tuples(*[st.sampled_from([*FLOATS, torch.int32, torch.float8_e5m2])] * 2),
    shape=st.sampled_from([(3, 5), (40, 77)]),
    layouts=st.tuples(*[st.sampled_from(["plain", "transposed", "sliced", "live"])] * 2),
    faults=st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 3), st.sampled_from([NAN, INF, -INF])),
        max_size=3,
    ),
    piece=st.sampled_from([200, 1 << 20]),
)
def test_figures_in_any_dtype_and_layout(dtypes, shape, layouts, faults, piece, tmp_path_factory):
    pytest.importorskip("torch", minversion="2.6")  # 2.3 cannot concatenate float8
    torch.manual_seed(0)
    pair, folder = [torch.randn(shape) * 9, torch.randn(shape) * 9], tmp_path_factory.mktemp("diff")
    for side, place, fault in faults:
        if dtypes[side].is_floating_point:
            pair[side].view(-1)[place] = fault
    pair, sources = [t.to(dtype) for t, dtype in zip(pair, dtypes, strict=True)], []
    for name, tensor, layout in zip("ab", pair, layouts, strict=True):
        views = {
            "transposed": tensor.t().contiguous().t(),
            "sliced": torch.cat([tensor, tensor], 1)[:, : shape[1]],
        }
        torch.save(views.get(layout, tensor), folder / name)
        sources.append(tensor if layout == "live" else folder / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_BYTES_PER_TILE", piece)
        if piece < 1000:
            patch.setattr(comparing, "small_layout", lambda tensor: None)
        result = trainvet.diff(*sources)
    assert result.changed[0][1:] == pytest.approx(
        [float(x) for x in expected(*pair)], rel=1e-9, abs=1e-12
    )
    assert bool(result.mismatched) == (dtypes[0] != dtypes[1])


@pytest.mark.parametrize("scale", [1e300, 1e-300])
def test_float64_near_its_limits(scale, save):
    a, b = (
        torch.tensor([3.0, 4.0], dtype=torch.float64),
        torch.tensor([3.0, 0.0], dtype=torch.float64),
    )
    (change,) = trainvet.diff(save(a * scale, "a"), save(b * scale, "b")).changed
    assert (change.max_abs / scale, change.rel_l2, change.cosine) == pytest.approx((4, 0.8, 0.6))


def test_everything_that_can_differ(save):
    a = {
        "model": weights(),
        "args": argparse.Namespace(lr=0.1, fill=NAN, old=1),
        "epoch": 1,
        "list": [0.5] * 50,
    }
    b = {
        "model": weights(),
        "args": {"lr": 0.2, "fill": NAN},
        "epoch": torch.tensor(1),
        "list": [0.5] * 49 + [1.0],
    }
    b["model"]["0.bias"] *= 2
    b["model"]["0.weight"] *= 1.001
    b["model"]["2.weight"] = torch.ones(6, 4)
    b["model"]["1.weight"] = b["model"]["1.weight"].half()
    b["model"]["extra.weight"] = b["model"].pop("2.bias")
    files = save(a, "a.pt"), save(b, "b.pt")
    status, document = run_json("diff", *files)
    assert (status, document["identical"], document["rename"]) == (1, 4, None)
    assert [c["path"][1] for c in document["changed"]] == ["0.bias", "0.weight"]
    assert sorted(document["only_a"]) == [["args", "old"], ["model", "2.bias"]]
    assert document["only_b"] == [["model", "extra.weight"]]
    assert [(m["path"][1], m["b"]) for m in document["mismatched"]] == [
        ("1.weight", {"dtype": "float16", "shape": [4]}),
        ("2.weight", {"dtype": "float32", "shape": [6, 4]}),
    ]
    assert [v["path"] for v in document["values"]] == [["args", "lr"], ["epoch"], ["list", 49]]
    text = run("diff", *files, env={"COLUMNS": "80"}).stdout
    assert (
        "0.1 → 0.2" in text
        and "4 tensors identical" in text
        and max(map(len, text.splitlines())) <= 80
    )
    assert run("diff", *files, "--fail-on", "never").returncode == 0
    assert run("diff", *files, "--only", "*running*").returncode == 0
    assert run("diff", *files, "--only", "nothing").returncode == 2


def test_nan_equals_nan_in_the_same_place(save):
    value = {
        "x": torch.tensor([NAN, INF, 1.0]),
        "list": [NAN],
        "text": "x" * 9000,
        "names": np.array(["a"]),
        "empty": torch.ones(0),
    }
    status, document = run_json("diff", save(value, "a"), save(value, "b"))
    assert (status, document["identical"], document["differs"]) == (0, 3, False)
    assert not trainvet.diff(value, save(value)).differs
    assert trainvet.diff(torch.tensor([NAN]), torch.tensor([1.0])).changed[0][1:] == (
        None,
        None,
        None,
        1,
    )


def test_tolerances(save):
    a, b = (
        save({"x": torch.tensor([100.0, 0.0]), "n": 1000}, "a"),
        save({"x": torch.tensor([101.0, 0.01]), "n": 1000}, "b"),
    )
    cases = ({}, {"rtol": 0.02}, {"atol": 0.02}, {"rtol": 0.02, "atol": 0.02})
    assert [trainvet.diff(a, b, **tolerance).differs for tolerance in cases] == [
        True,
        True,
        True,
        False,
    ]
    assert run_json("diff", a, b, "--atol", "-1")[0] == 2


def test_integers_beyond_float64():
    assert trainvet.diff(torch.tensor([2**62]), torch.tensor([2**62 + 1])).changed[0].max_abs == 1


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("module.", ""),
        ("", "_orig_mod."),
        ("module._orig_mod.", "model."),
        ("", "student.encoder."),
    ],
)
def test_weights_inside_a_checkpoint_under_a_prefix_in_another_format(ours, theirs, save, tmp_path):
    checkpoint = save({"epoch": 3, "state_dict": {ours + name: t for name, t in weights().items()}})
    save_file({theirs + name: t for name, t in weights().items()}, tmp_path / "bare")
    status, document = run_json("diff", checkpoint, tmp_path / "bare")
    assert (status, document["identical"]) == (0, 9)
    assert (document["rename"]["strip"], document["rename"]["add"]) == (ours, theirs)
    assert (
        document["weights"] == {"a": ["state_dict"], "b": []}
        and "only state_dict" in document["skipped"][0]["reason"]
    )
    reverse = trainvet.diff(tmp_path / "bare", checkpoint)
    assert not reverse.differs and repr(ours or theirs) in reverse.to_text(width=200)


def test_wrappers_within_names_and_weights_under_other_keys():
    compiled = {name.replace("0.", "0._orig_mod."): t for name, t in weights().items()}
    result = trainvet.diff({"model": compiled, "epoch": 1}, {"state_dict": weights(), "epoch": 2})
    assert (result.identical, result.rename.inner, [v.path for v in result.values]) == (
        9,
        ("_orig_mod.",),
        [("epoch",)],
    )
    assert not (result.only_a or result.only_b)


def test_two_parts_of_one_shape_are_not_taken_for_a_rename():
    result = trainvet.diff(
        *({f"{part}.{n}": t for n, t in weights().items()} for part in ("encoder", "decoder"))
    )
    assert (result.rename, len(result.only_a), len(result.only_b)) == (None, 9, 9)


def test_a_whole_model_against_its_state_dict(save):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    assert trainvet.diff(save(model, "whole"), save(model.state_dict(), "bare")).identical == 7
    assert not trainvet.diff(model, save(model, "whole")).differs


def test_sharing_and_cycles_are_no_difference():
    shared, copied = {"x": torch.ones(2)}, {"a": {"x": torch.ones(2)}, "b": {"x": torch.ones(2)}}
    linked = {"a": shared, "b": shared}
    linked["self"], copied["self"] = linked, copied
    assert not trainvet.diff(linked, copied).differs
    copied["b"]["x"][0] = 5
    assert [change.path for change in trainvet.diff(linked, copied).changed] == [("b", "x")]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_expanded_tensors_of_any_size(save):
    def sparse(index, value):
        return torch.sparse_coo_tensor([[index, 7]], [value, 4.0], (10**15,))

    assert trainvet.diff(save(sparse(1, 3.0), "a"), save(sparse(2, 0.0), "b")).changed[0][1:3] == (
        3,
        0.6,
    )
    assert not trainvet.diff(torch.eye(4).to_sparse(), torch.eye(4)).differs
    ones = torch.ones(1).expand(10**12)
    assert (
        trainvet.diff(save(ones, "a"), save((ones[:1] * 2).expand(10**12), "b")).changed[0].rel_l2
        == 1
    )


def test_what_cannot_be_read_is_not_called_identical(save, tmp_path):
    save_file(weights(), tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-4])
    status, document = run_json("diff", tmp_path / "whole", tmp_path / "cut")
    assert (status, document["identical"], [f["code"] for f in document["findings"]]) == (
        1,
        8,
        ["truncated"],
    )
    meta = document_of(trainvet.diff(*[torch.ones(2, device="meta")] * 2))
    assert meta["identical"] == 0 and "meta" in meta["skipped"][0]["reason"]


@linux_only
def test_both_files_are_streamed(save):
    tensor = torch.rand(6000, 6000)
    assert peak_megabytes("diff", save(tensor, "a"), save(tensor.t(), "b")) < 120


def test_whole_models_differ_in_classes_and_attributes_too(save):
    def model(activation, eps):
        return nn.Sequential(nn.BatchNorm1d(2, eps), activation())

    base = save(model(nn.Tanh, 1e-5), "base")
    assert not trainvet.diff(base, save(model(nn.Tanh, 1e-5))).differs
    result = trainvet.diff(base, save(model(nn.Sigmoid, 0.1)))
    assert [v.path for v in result.values] == [("_modules", "0", "eps"), ("_modules", "1")]
    assert "only parameters and buffers" in str(trainvet.diff(base, model(nn.Sigmoid, 0.1)).skipped)


def test_settings_beside_weights_at_the_top_are_compared():
    result = trainvet.diff(
        {**weights(), "args": {"lr": 1}}, {"model": weights(), "args": {"lr": 2}}
    )
    assert (result.identical, [v.path for v in result.values]) == (9, [("args", "lr")])
    assert not (result.only_a or result.only_b)


def test_only_chooses_among_sets_of_weights():
    average = {name: t * 2 for name, t in weights().items()}
    checkpoint = {"model": weights(), "ema": average}
    assert "--only can choose ema" in trainvet.diff(checkpoint, average).skipped[0].reason
    assert trainvet.diff(checkpoint, average, only="ema").identical == 9


def test_a_config_object_equals_its_plain_form(save):
    from omegaconf import OmegaConf

    plain = {"opt": {"lr": 0.1, "betas": [0.9, 0.99]}}
    assert not trainvet.diff(save({"cfg": OmegaConf.create(plain)}), {"cfg": plain}).differs
    result = trainvet.diff(save({"cfg": OmegaConf.create(plain)}), {"cfg": {}})
    assert result.only_a[0] == ("cfg", "opt", "lr") and len(result.only_a) == 3


def test_each_change_in_a_long_list_or_string_can_be_seen():
    changed = [9 if n in (3, 30) else 0 for n in range(40)]
    result = trainvet.diff(
        {"l": [0] * 40, "s": "a" * 90 + "x"}, {"l": changed, "s": "a" * 90 + "y"}
    )
    assert [v.path for v in result.values] == [("l", 3), ("l", 30), ("s",)]
    assert "ax' → …" in result.to_text(width=80)
    assert trainvet.diff(torch.ones(2), torch.ones(2, device="meta")).differs


def test_weights_are_listed_before_optimizer_state():
    def checkpoint(scale):
        state = {
            "state": {0: {"exp_avg": torch.ones(3) * scale**9}},
            "param_groups": [{"params": [0]}],
        }
        return {"optimizer": state, "model": {"fc.bias": torch.ones(3) * scale}}

    text = str(trainvet.diff(checkpoint(1), checkpoint(2)))
    assert text.index("model/fc.bias") < text.index("exp_avg of fc.bias")


def test_parameters_rank_before_buffers_and_counters_last():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    model(torch.randn(8, 3))
    before = copy.deepcopy(model)
    for _ in range(9):
        model(torch.randn(8, 3) + 5)
    model[0].weight.data *= 1.001
    model[1].bias.data += 0.1
    for a, b in ((before, model), (before.state_dict(), model.state_dict())):
        result = trainvet.diff(a, b)
        order = [change.path[-1].rpartition(".")[2] for change in result.changed]
        assert (order[:2], order[-1]) == (["bias", "weight"], "num_batches_tracked")
        text = result.to_text(width=100)
        assert "1 tensor changed, the most first" in text and "from 0" in text and "inf" not in text


@pytest.mark.parametrize("only", [(), "model", "optimizer"])
def test_a_checkpoint_equals_its_own_extract_and_no_other(only, save, tmp_path):
    state = {"state": {0: {"exp_avg": torch.ones(4, 3)}}, "param_groups": [{"params": [0]}]}
    checkpoint, output = (
        {"epoch": 1, "model": weights(), "optimizer": state},
        tmp_path / "x.safetensors",
    )
    saved = trainvet.extract(checkpoint, output, only=only).saved
    for result in (trainvet.diff(save(checkpoint), output), trainvet.diff(output, checkpoint)):
        assert (result.differs, result.identical) == (False, len(saved))
        assert ("nor was" in result.skipped[0].reason) == bool(only)
    checkpoint["model"]["0.bias"] += 1
    state["state"][0]["exp_avg"] += 1
    checkpoint["model"]["new.bias"] = torch.ones(1)
    result = trainvet.diff(output, checkpoint)
    assert {change.path[0] for change in result.changed} == {path[0] for path in saved}
    assert result.only_b == (() if only == "optimizer" else (("model", "new.bias"),))


def test_a_glob_that_matches_nothing_is_named():
    checkpoint = {"epoch": 1, "model": weights()}
    text = trainvet.diff(checkpoint, checkpoint, only=["modle", "epoch"]).to_text(width=200)
    assert "no path matches modle)" in text and "No differences in what was compared" in text
    assert trainvet.diff(checkpoint, weights(), only=["model", "epoch"]).identical == 9


@pytest.mark.parametrize("scale", ["fc.scales", "fc.weight.absmax", "fc.SCB", "ln.scale"])
def test_a_scale_that_was_not_applied_is_named(scale):
    weight = torch.rand(4, 4)
    packed = {"fc.weight": (weight * 448).to(torch.float8_e4m3fn), scale: torch.ones(1) / 448}
    said = str(trainvet.diff({"fc.weight": weight}, packed).skipped)
    assert (f"in B, without a scale such as {scale}" in said) == scale.startswith("fc.")
    assert not trainvet.diff(packed, packed).skipped


def test_a_part_that_was_not_read_is_no_all_clear(tmp_path):
    for name, hidden in (("a", 1), ("b", 2)):
        with open(tmp_path / name, "wb") as file:
            for value in (0, hidden):
                torch.save(torch.tensor(value), file, _use_new_zipfile_serialization=False)
    text = trainvet.diff(tmp_path / "a", tmp_path / "b").to_text(width=200)
    assert "No differences in what was compared" in text and "follow the first" in text


def test_folders_that_differ_only_in_their_config_are_no_all_clear(tmp_path):
    for name, alpha, indent in (("a", 8, None), ("same", 8, 2), ("other", 64, None)):
        (tmp_path / name).mkdir()
        save_file(weights(), tmp_path / name / "adapter_model.safetensors")
        config = json.dumps({"r": 4, "lora_alpha": alpha}, indent=indent)
        (tmp_path / name / "adapter_config.json").write_text(config)
    same, other, file = (
        trainvet.diff(tmp_path / "a", tmp_path / name).to_text(width=200)
        for name in ("same", "other", "other/adapter_model.safetensors")
    )
    assert "No differences found" in same and "config" not in same.partition("found")[2]
    assert "in what was compared" in other and "adapter_config.json differs in lora_alpha" in other
    assert "only A has adapter_config.json" in file


def test_the_tensor_with_the_most_nan_is_first():
    a = {"partly": torch.ones(4), "wholly": torch.ones(4)}
    b = {"partly": torch.tensor([NAN, 9, 9, 9]), "wholly": torch.full((4,), NAN)}
    assert [change.path for change in trainvet.diff(a, b).changed] == [("wholly",), ("partly",)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_nan_on_both_sides_is_equal_but_is_mentioned(dtype):
    pytest.importorskip("torch", minversion="2.6")  # 2.3 cannot fill float8
    healthy = {
        "dense": torch.ones(3, 2, dtype=dtype),
        "transposed": torch.ones(2, 3, dtype=dtype).T,
        "expanded": torch.ones(1, dtype=dtype).expand(5),
        "sparse": torch.eye(3).to_sparse(),
        "empty": torch.ones(0),
        "others": [torch.ones(2, dtype=t) for t in (torch.bool, torch.int64, torch.float8_e4m3fn)],
        "text": np.array(["a", "b"]),
    }
    assert "NaN" not in str(trainvet.diff(healthy, copy.deepcopy(healthy)))
    spoilt = healthy | {"dense": torch.tensor([1, NAN], dtype=dtype)}
    result = trainvet.diff(spoilt, copy.deepcopy(spoilt))
    assert not result.differs
    assert "same NaN or Inf in 1 tensor, which counts as equal: dense." in str(result)


def test_ungathered_weights_are_not_called_identical():
    empty = {"module": {f"fc{n}.weight": torch.empty(0) for n in range(3)}}
    result = trainvet.diff(empty, copy.deepcopy(empty))
    assert result.identical == 0 and "No differences in what was compared" in str(result)
    assert "3 tensors with no elements" in str(result)


def test_only_finds_the_second_key_of_a_shared_container(save):
    def checkpoint(name, value):
        state = {"fc.weight": torch.full((2, 2), value)}
        loop = {"model": state, "ema": state, "epoch": 1}
        loop["self"] = loop
        return save(loop, name)

    result = trainvet.diff(checkpoint("a.pt", 1.0), checkpoint("b.pt", 2.0), only=["ema", "epoch"])
    assert [change.path for change in result.changed] == [("ema", "fc.weight")]


def test_the_states_of_two_optimizers_are_told_apart():
    pytest.importorskip("torch", minversion="2.6")  # for an optimizer of named parameters

    def checkpoint(steps):
        saved = {}
        for name, model in (("g", nn.Linear(2, 3)), ("d", nn.Linear(3, 1))):
            optimizer = torch.optim.SGD(model.named_parameters(), momentum=0.9)
            for parameter in model.parameters():
                optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter) * steps
            saved[f"optimizer_{name}"] = optimizer.state_dict()
        return saved

    text = str(trainvet.diff(checkpoint(1), checkpoint(2)))
    assert all(f"optimizer_{name}: momentum_buffer of bias" in text for name in "gd")
