"""A new file format or folder layout works in every command once it has a row in its table."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import trainvet
from trainvet.core.storage import Window
from trainvet.core.tree import Document, Fields
from trainvet.sources import has_tensor_suffix, open_source
from trainvet.sources.file_format import Format
from trainvet.sources.layouts.folders import LAYOUTS
from trainvet.sources.layouts.layout import Layout
from trainvet.sources.numpy_arrays import array_node, array_type
from trainvet.sources.registry import FORMATS, open_file


def read_toy_file(file, scope):
    root = Fields("dict")
    root.add("weight", array_node(Window(file, 4, 24), array_type("<f4"), (2, 3), False))
    return Document(root, "toy")


def write_toy_file(stem, value):
    path = stem.with_suffix(".toy")
    path.write_bytes(b"TOY!" + np.full(6, value, "<f4").tobytes())
    return path


def write_toy_folder(folder, value):
    (folder / "net").mkdir(parents=True)
    (folder / "toy.marker").touch()
    save_file({"weight": torch.full((2, 3), value)}, folder / "net" / "w.safetensors")
    return folder


@pytest.fixture(autouse=True)
def toy_rows(monkeypatch):
    row = Format("toy", rb"TOY!", read_toy_file, suffixes=(".toy",), role="checkpoint")
    monkeypatch.setattr(FORMATS, "rows", (*FORMATS.rows, row))
    LAYOUTS.insert(
        0,
        Layout(
            matches=lambda folder: "toy.marker" in folder.names,
            read=lambda folder: open_file(folder.path_of("net/w.safetensors")),
            key_files=r"toy\.marker",
        ),
    )
    yield
    LAYOUTS.pop(0)


@pytest.mark.parametrize("write", [write_toy_file, write_toy_folder])
def test_every_command_reads_it(write, tmp_path):
    (run := tmp_path / "run").mkdir()
    first, second = write(run / "step_1", 1.0), write(run / "step_2", 2.0)
    assert "weight" in trainvet.show(first).to_text()
    assert trainvet.info(first).kind == "state dict"
    assert [row.file for row in trainvet.compare(run).checkpoints] == [str(first), str(second)]
    assert "weight" in trainvet.diff(first, second).to_text()
    trainvet.extract(second, tmp_path / "out.safetensors")
    assert load_file(tmp_path / "out.safetensors")["weight"].eq(2).all()
    assert trainvet.dryload(first, torch.nn.Linear(3, 2)).missing == ["bias"]


def test_a_key_file_opens_its_folder(tmp_path):
    assert list(trainvet.load(write_toy_folder(tmp_path, 1.0) / "toy.marker")) == ["weight"]


def test_files_that_a_layout_does_not_read_are_listed(tmp_path):
    write_toy_folder(tmp_path, 1.0)
    for name in ("ema.toy", "notes.txt", "net/old.pth.tar", "w.safetensors"):
        (tmp_path / name).touch()
    unread = ["the folder also holds ema.toy, net/old.pth.tar, toy.marker, w.safetensors"]
    assert open_source(tmp_path).unread == unread


def test_suffixes_come_from_the_table():
    assert all(map(has_tensor_suffix, ["a.toy", "a.TOY.gz", "a.npy", "a.pth.tar", "a.h5"]))
    assert not any(map(has_tensor_suffix, ["a.gz", "a.json", "a.bin", "a.zip", "a.tar"]))
