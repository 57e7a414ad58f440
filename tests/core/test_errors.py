"""Typed errors, and that only a damaged file is called damaged."""

import builtins
import json
import os
import pickle
import shutil

import pytest
import torch
from helpers import linux_only
from safetensors.torch import save_file

import trainvet
from trainvet.core import errors
from trainvet.core.errors import DamagedFileError, TrainvetError, error_for
from trainvet.sources import open_source
from trainvet.sources.io.local import LocalFile

CLASSES = [
    value
    for name, value in vars(errors).items()
    if name.endswith("Error") and "code" in vars(value)
]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


def fields(error):
    return type(error), error.code, error.message, error.hint, error.file, str(error)


@pytest.mark.parametrize("kind", CLASSES)
def test_an_error_survives_pickling_and_rebuilding(kind):
    error = kind("it broke", "Fix it.")
    error.file = "a.pt"
    assert fields(pickle.loads(pickle.dumps(error))) == fields(error)
    assert fields(error_for(error.code, "it broke", "Fix it.", "a.pt")) == fields(error)


@pytest.mark.parametrize(
    ("code", "is_damage"), [("checksum", True), ("unreadable", True), ("from-the-future", False)]
)
def test_a_code_without_a_class_is_kept(code, is_damage):
    error = pickle.loads(pickle.dumps(error_for(code, "it broke")))
    assert (error.code, isinstance(error, DamagedFileError)) == (code, is_damage)


@pytest.fixture
def spoil(monkeypatch):
    """Makes a file unreadable, in the way that an error code names."""
    denied = set()

    def guarded(real):
        def opener(path, *args, **kwargs):
            if str(path) in denied:
                raise PermissionError(13, "Permission denied", str(path))
            return real(path, *args, **kwargs)

        return opener

    # chmod would not stop root.
    monkeypatch.setattr(os, "open", guarded(os.open))
    monkeypatch.setattr(builtins, "open", guarded(open))

    def spoil(path, code):
        if code == "permission":
            denied.add(str(path))
        elif code == "not-data":
            path.write_text(LFS_POINTER)
        else:
            path.write_bytes(path.read_bytes().replace(b'"dtype"', b'"dtype '))

    return spoil


@pytest.fixture
def shard(tmp_path):
    """The second of a model's two shards."""
    files = {f"{n}.weight": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    for key, name in files.items():
        save_file({key: torch.ones(2)}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path / files["2.weight"]


@pytest.mark.parametrize("code", ["permission", "not-data", "damaged"])
def test_only_a_corrupt_shard_is_called_damaged(code, shard, spoil):
    spoil(shard, code)
    for command in (trainvet.show, trainvet.info):
        result = command(shard.parent)
        assert {finding.code for finding in result.findings} == {"unreadable"}
        report = json.dumps(result.to_dict()).replace(str(shard.parent), "")
        assert ("damaged" in report) == (code == "damaged")
    with pytest.raises(TrainvetError) as raised:
        trainvet.load(shard.parent)["2.weight"].numpy()
    assert isinstance(raised.value, DamagedFileError) == (code == "damaged")
    if code != "damaged":
        assert raised.value.code == code and "damaged" not in raised.value.message


@pytest.mark.parametrize("code", ["permission", "not-data", "damaged"])
def test_a_run_with_no_readable_file_gets_the_code_of_one_file(code, shard, spoil, tmp_path):
    (run := tmp_path / "run").mkdir()
    for epoch in (1, 2):
        spoil(shutil.copy(shard, run / f"epoch_{epoch}.safetensors"), code)
    with pytest.raises(TrainvetError, match="none of the 2") as raised:
        trainvet.info(run)
    assert raised.value.code == code


@pytest.mark.parametrize("side", [4, 400], ids=["in a batch", "in tiles"])
def test_extract_raises_the_error_that_kept_it_from_reading(side, tmp_path, monkeypatch):
    def fail(*_):
        raise errors.AccessError("you have no permission to read it")

    def open_and_lose_access(source):
        document = open_source(source)
        monkeypatch.setattr(LocalFile, "read_into", fail)
        return document

    torch.save({"w": torch.ones(side, side).T}, tmp_path / "model.pt")
    monkeypatch.setattr("trainvet.commands.extract.run.open_source", open_and_lose_access)
    with pytest.raises(errors.AccessError, match="no tensor that can be saved"):
        trainvet.extract(tmp_path / "model.pt", tmp_path / "out.safetensors")


@linux_only
@pytest.mark.parametrize("command", ["show", "compare", "diff", "scan", "extract"])
def test_a_failing_disk_is_not_a_failed_checksum(command, tmp_path, monkeypatch):
    """One block of a storage cannot be read, and two tensors share that storage."""
    path, shared = tmp_path / "model.pt", torch.arange(300_000.0)
    torch.save({"a.weight": shared[:1000], "b.weight": shared[1000:], "c": torch.ones(3)}, path)
    bad_offset, real = path.stat().st_size // 2, os.preadv

    def preadv(descriptor, buffers, offset):
        if offset <= bad_offset < offset + len(buffers[0]):
            raise OSError(5, "Input/output error")
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    others = {"diff": [path], "extract": [tmp_path / "out.safetensors"]}.get(command, [])
    options = {"deep": True} if command == "compare" else {}
    result = getattr(trainvet, command)(path, *others, **options)
    problems = {(f.code, f.hint) for f in result.findings if f.severity == "error"}
    assert problems == {("unreadable", "Check the disk or the mount, then try again.")}
    assert "damaged" not in json.dumps(result.to_dict())


def test_a_run_that_is_over_a_limit_is_not_damaged(tmp_path, monkeypatch):
    for epoch in (1, 2):
        torch.save({"a": {"b": {"c": torch.ones(1)}}}, tmp_path / f"epoch_{epoch}.pt")
    monkeypatch.setenv("TRAINVET_MAX_PATH_TEXT", "3")
    with pytest.raises(errors.LimitError, match="none of the 2"):
        trainvet.info(tmp_path)


@pytest.mark.parametrize("content", [b"", bytes(4096), b"\xff\x01" * 100])
def test_an_empty_or_garbled_shard_is_damage(content, shard):
    shard.write_bytes(content)
    with pytest.raises(TrainvetError) as raised:
        trainvet.load(shard.parent)
    assert raised.value.code == "damaged"


def test_a_lost_shard_is_part_of_the_verdict(shard):
    folder = shard.parent
    assert "Checked every value of 2 tensors." in trainvet.show(folder).to_text()
    assert "No differences found" in trainvet.diff(folder, folder).to_text()
    shard.unlink()
    assert "of the 1 tensor that could be listed" in trainvet.show(folder).to_text(width=200)
    assert "No differences in what could be read" in trainvet.diff(folder, folder).to_text()
