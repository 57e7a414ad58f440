"""The work of `info` on a model of many tensors."""

import json

import numpy as np
from safetensors.numpy import save_file

import trainvet
from trainvet.checkpoints.models.patterns import ByLayer
from trainvet.contents.index import FileIndex
from trainvet.sources import shards
from trainvet.sources.formats import safetensors

NAMES = [f"model.layers.{n}.experts.{e}.up_proj.weight" for n in range(2) for e in range(12)]


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_the_work_is_per_shard_and_not_per_tensor(tmp_path, monkeypatch):
    files = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(NAMES)}
    for file in set(files.values()):
        save_file({n: np.ones((2, 2), "f4") for n in NAMES if files[n] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 2}')
    assert list(trainvet.load(tmp_path)) == NAMES

    indexes = counted(monkeypatch, shards, "read_json")
    forms = counted(monkeypatch, safetensors, "_form")
    monkeypatch.delattr(FileIndex, "visits")  # which would make a path for each tensor
    assert trainvet.info(tmp_path).parameters == 4 * len(NAMES)
    assert (len(indexes), len(forms)) == (1, 2)


def test_the_first_rank_pattern_that_fits_a_layer_decides():
    ranks = ByLayer(8, {"0.q": 1, r"h\.\d\.[qk]": 2, "k": 3, "v": 4, "h.1.v": 5})
    layers = ("h.0.q", "h.1.q", "h.0.k", "h.10.k", "h.1.v", "h.10.q", "h.0.qv")
    assert [ranks.of(layer) for layer in layers] == [1, 2, 2, 3, 4, 8, 8]


def test_a_quantized_layer_that_differs_from_its_neighbours_is_counted_as_it_is():
    weights = {}
    for n, zeros in enumerate((1, 1, 2, 1, None, 1)):  # 4 bits, 8 bits, or not quantized
        weights[f"h.{n}.qweight"] = np.ones((2, 8), "i4")
        if zeros:
            weights[f"h.{n}.scales"] = np.ones((1, 8), "f2")
            weights[f"h.{n}.qzeros"] = np.ones((1, zeros), "i4")
    described = trainvet.info(weights | {"norm.weight": np.ones(3)})
    assert described.parameters == 4 * 128 + 64 + 16 + 3
    assert (described.quantization["bits"], described.quantization["tensors"]) == ([4, 8], 5)


def test_adapters_that_are_named_by_numbers_stay_apart():
    shapes = {"A.0": (2, 8), "B.0": (8, 2), "A.12": (4, 8), "B.12": (8, 4)}
    weights = {f"h.0.q.lora_{part}.weight": np.ones(shape) for part, shape in shapes.items()}
    assert trainvet.info(weights).adapter["ranks"] == [2, 4]


def test_a_list_of_samples_does_not_print_a_section_for_each():
    result = trainvet.info([{"x": np.ones(4), "name": f"sample{n}"} for n in range(100)])
    text = result.to_text()
    assert "sample11" in text
    assert "sample12" not in text
    assert "88 more sections (--all)" in text
    for whole in (result.to_text(all=True), result.to_html()):
        assert "sample99" in whole
        assert "more sections" not in whole
