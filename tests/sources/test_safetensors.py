"""safetensors files and sharded indexes."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_stats, found
from safetensors.torch import save_file

import trainvet


def test_safetensors(tmp_path):
    names = [
        "float64",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "int64",
        "uint8",
        "bool",
    ]
    tensors = {name: (torch.rand(4, 5) * 9).to(getattr(torch, name)) for name in names}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 2)}
    save_file(tensors, tmp_path / "misnamed.pt", {"format": "pt"})
    result = trainvet.show(tmp_path / "misnamed.pt")
    assert (result.format, result.metadata, result.findings) == (
        "safetensors",
        {"format": "pt"},
        (),
    )
    assert [entry.check for entry in result.skipped] == ["checksum"]
    for entry in result.tensors:
        assert_stats(entry.stats, tensors.pop(entry.path[0]).double())
    assert not tensors
    assert trainvet.load(tmp_path / "misnamed.pt")["bfloat16"].numpy().dtype == ml_dtypes.bfloat16


def test_safetensors_whose_length_looks_like_a_pickle(tmp_path):
    header = (
        json.dumps({"x": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}})
        .encode()
        .ljust(0x280)
    )
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + b"\x07")
    assert trainvet.show(tmp_path / "file").tensors[0].stats.max == 7


@pytest.fixture(params=["safetensors", "bin"])
def sharded(request, tmp_path):
    folder = tmp_path / "model [v2]"
    folder.mkdir()
    weight_map = {f"{name}.weight": f"{name}.{request.param}" for name in "ab"}
    for number, (name, shard) in enumerate(weight_map.items()):
        (save_file if request.param == "safetensors" else torch.save)(
            {name: torch.full((3,), number + 1.0)}, folder / shard
        )
    index = folder / f"model.{request.param}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def test_a_sharded_index_or_its_folder(sharded):
    for source in (sharded, sharded.parent):
        result = trainvet.show(source)
        assert [(t.path, t.stats.mean) for t in result.tensors] == [
            (("a.weight",), 1),
            (("b.weight",), 2),
        ]
        assert not result.findings
        assert result.size == sum(file.stat().st_size for file in sharded.parent.iterdir())


def test_a_missing_shard_is_named(sharded):
    next(sharded.parent.glob("b.*")).unlink()
    result = trainvet.show(sharded)
    assert found(result) == [("error", "truncated", None)]
    assert "b.weight" in result.findings[0].message and len(result.tensors) == 1
    with pytest.raises(trainvet.TrainvetError, match=r"b\.weight"):
        trainvet.load(sharded)


@pytest.mark.parametrize("shard", ["../x", "a/../../x", "/x", "..\\x", "C:\\x"])
def test_shard_names_cannot_leave_their_folder(shard, tmp_path):
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(trainvet.TrainvetError, match="outside its folder"):
        trainvet.show(tmp_path / "index.json")


def test_what_is_left_unread_is_said(sharded, tmp_path):
    def unread(source):
        return [entry.reason for entry in trainvet.show(source).skipped if entry.check == "values"]

    writers = (
        lambda f: np.save(f, np.ones(2)),
        lambda f: torch.save(1, f, _use_new_zipfile_serialization=False),
    )
    for write in writers:
        for times in (1, 2):
            with open(tmp_path / "file", "wb") as file:
                for _ in range(times):
                    write(file)
            assert ["bytes follow" in reason for reason in unread(tmp_path / "file")] == [True] * (
                times - 1
            )
    assert unread(sharded.parent) == []
    save_file({"x": torch.ones(1)}, sharded.parent / "value_head.safetensors")
    assert unread(sharded.parent) == ["the folder also holds value_head.safetensors"]
