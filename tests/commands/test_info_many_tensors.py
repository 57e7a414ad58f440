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
