"""`show` on many tensors: what it builds, and what it prints when most of them are bad."""

import itertools
import json
import math
import pickle
import re
import string
from array import array

import numpy as np
import pytest
from helpers import document_of
from safetensors.numpy import save_file

import trainvet
from trainvet.cli.output import print_json
from trainvet.contents.outline import summarize_numbers
from trainvet.contents.tensor_table import TensorTable

SCREEN = 55  # lines
WORDS = ["".join(letters) for letters in itertools.permutations(string.ascii_lowercase[:9], 3)]


def full(value):
    return np.full((3, 3), value, np.float32)


def experts(value_of, layers=12):
    """`value_of` takes the numbers of a layer and of an expert."""
    return {
        f"layers.{layer}.experts.{expert}.{part}.weight": full(value_of(layer, expert))
        for layer in range(layers)
        for expert in range(10)
        for part in ("up", "down")
    }


def with_optimizer(model, value_of):
    state = {n: {"exp_avg": full(value_of(n)), "exp_avg_sq": full(1)} for n in range(len(model))}
    groups = [{"lr": 0.1, "params": list(state)}]
    return {"model": model, "optimizer": {"state": state, "param_groups": groups}, "epoch": 3}


def extent(result):
    """Return the rows of that section by their labels."""
    section = result.to_text(width=160).partition("\nextent\n")[2].partition("\n\n")[0]
    return dict(re.findall(r"(?m)^  (\S+) +(.*)", re.sub(r"\n {4,}", " ", section)))


def mixed(*numbers):
    return [math.nan, 1, math.inf, 0, -math.inf, 1, 1][hash(numbers) % 7]


FLOODS = {
    "all": lambda: experts(lambda *_: math.nan),
    "mixed": lambda: with_optimizer(experts(mixed), mixed),
    "no numbers": lambda: {f"{word}.weight": full(math.nan) for word in WORDS},
    "nested": lambda: {
        a: {b: [full(mixed(i, j, k)) for k in range(4)] for j, b in enumerate(WORDS[:8])}
        for i, a in enumerate(WORDS[:12])
    },
    "plain values": lambda: {a: dict.fromkeys(WORDS[:20], math.nan) for a in WORDS[:20]},
}


@pytest.mark.parametrize("name", FLOODS)
def test_a_flood_takes_one_screen_and_loses_nothing(name):
    result = trainvet.show(FLOODS[name]())
    for width in (80, 160):
        assert len(result.to_text(width=width).splitlines()) <= SCREEN
    listed = re.findall(r"(?m)^(?:error|warning) ", result.to_text(all=True))
    assert len(listed) == len(result.findings) == len(result.to_dict()["findings"]) > 100


def test_the_extent_says_where_it_starts_and_what_is_healthy(tmp_path):
    weights = experts(lambda layer, _: math.nan if layer >= 9 else layer)
    save_file(weights | {"head.weight": full(math.nan)}, tmp_path / "model.safetensors")
    rows = extent(trainvet.show(tmp_path / "model.safetensors"))
    assert rows.pop("next").startswith("`trainvet compare --deep`")
    assert rows == {
        "nan": "61 of 241 tensors, and 25.3% of all values: head.weight, layers.{9..11}.*",
        "first": "layers.9.experts.0.down.weight",
        "healthy": "180 tensors (20 all zero): layers.{0..8}.*",
    }


def test_scattered_experts_do_not_blame_the_others():
    result = trainvet.show(experts(lambda *numbers: math.nan if hash(numbers) % 3 else 1))
    assert re.search(r": some of layers\.\S+\.experts\.\{0\.\.9\}\.\*", extent(result)["nan"])
    assert re.search(r"up\.weight \(some\) ×\d+ .* NaN \(100%\)", result.to_text(width=160))


def test_healthy_weights_are_told_from_a_spoilt_optimizer():
    result = trainvet.show(with_optimizer(experts(lambda *_: 1), lambda _: math.nan))
    assert extent(result)["healthy"].startswith("480 tensors: model/*, ")
    assert re.search(r"(?m)^epoch +3$", result.to_text())


def test_each_hint_is_given_in_the_text_and_on_the_page():
    result = trainvet.show(with_optimizer(experts(lambda *_: math.nan), lambda _: math.nan))
    page = result.to_html()
    for report in (result.to_text(), page):
        assert "Training diverged" in report and "The first step after resuming" in report
    assert page.count("<li>") == 202 and "278 are not listed here" in page


def test_ignored_tensors_are_neither_faulty_nor_healthy():
    weights = experts(lambda layer, _: math.nan if layer else 1)
    rows = extent(trainvet.show(weights, ignore="nan:layers.1.*"))
    assert rows["nan"].startswith("200 of 240") and rows["healthy"] == "20 tensors: layers.0.*"


def test_a_cut_off_file_says_what_is_left(tmp_path):
    save_file(experts(lambda *_: 1, layers=10), path := tmp_path / "model.safetensors")
    path.write_bytes(path.read_bytes()[: -120 * 36])
    result = trainvet.show(path)
    assert extent(result) == {
        "truncated": "120 of 200 tensors: layers.{4..9}.*",
        "first": "layers.4.experts.0.down.weight",
        "healthy": "80 tensors: layers.{0..3}.*",
    }
    assert result.to_text().count("was interrupted") == 1


def test_many_notes_do_not_cut_the_tree():
    masks = {f"{word}_mask": np.array([[0, -math.inf]]) for word in WORDS[:70]}
    text = trainvet.show(masks).to_text()
    assert "extent" not in text and text.count("float64") == 71


def test_one_finding_is_shown_beyond_the_limit_of_rows():
    weights = {f"{word}.weight": full(1) for word in WORDS} | {"z.weight": full(math.nan)}
    text = trainvet.show(weights).to_text()
    assert re.search(r"z\.weight .* 9 NaN", text) and "… 105 more, with no findings" in text


def test_an_entry_is_made_only_for_what_is_shown(monkeypatch):
    made, make = [], TensorTable.__getitem__
    monkeypatch.setattr(TensorTable, "__getitem__", lambda *a: made.append(a) or make(*a))
    result = trainvet.show(experts(lambda layer, _: layer))
    text = result.to_text()
    assert len(made) == 2
    copy = pickle.loads(pickle.dumps(result))
    assert copy.to_text() == text and copy.tensors[-1].stats.max == 11
    assert copy.tensors is copy.tensors


def test_the_json_is_the_same_when_written_in_batches(capsys):
    key = "hf_" + string.ascii_letters[:34]
    result = trainvet.show(experts(lambda *_: math.nan, layers=14) | {key: full(math.nan)})
    print_json(result._json_parts())
    printed = capsys.readouterr().out
    assert printed == json.dumps(document_of(result)) + "\n" and key not in printed


def test_folded_lists_have_the_range_and_mean_of_all(tmp_path):
    lists = [list(range(n, n + 20 + n % 2)) for n in range(100)]
    (tmp_path / "ids.pkl").write_bytes(pickle.dumps(lists))
    assert "list of 20 to 21 ints, 0 to 119, mean 59.3" in str(trainvet.show(tmp_path / "ids.pkl"))
    assert summarize_numbers(array("i", lists[7])) == summarize_numbers(lists[7])


def test_many_missing_shards_take_one_screen(tmp_path):
    weights = experts(lambda *_: 1, layers=30)
    shards = {name: f"model-{int(name.split('.')[1]):05}-of-00030.safetensors" for name in weights}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    save_file(experts(lambda *_: 1, layers=1), tmp_path / "model-00000-of-00030.safetensors")
    for result in (trainvet.show(tmp_path), trainvet.info(tmp_path)):
        assert len(result.to_text(width=120).splitlines()) <= SCREEN
        assert result.to_text(all=True).count("error truncated") == 29
