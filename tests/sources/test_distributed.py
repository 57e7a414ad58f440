"""What two real processes save, under FSDP and with DTensors."""

import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from helpers import alarms, assert_stats, found, linux_only
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import trainvet
from trainvet.core.dtypes import DTYPES
from trainvet.core.storage import Memory, Storage
from trainvet.core.tensor_data.chunked import Chunked, Tiling
from trainvet.core.tensor_data.strided import view

pytestmark = linux_only
NAN = ("warning", "nan", ("data", "columns"))


@pytest.fixture(scope="module")
def saves(tmp_path_factory, early_fork):
    pytest.importorskip("torch", minversion="2.9")  # for all the ways in which the script saves
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("save_on_two_ranks.py")
    early_fork.run(script, folder)
    return folder


@pytest.fixture
def copy(saves, tmp_path):
    return shutil.copytree(saves / "usual", tmp_path / "copy")


def change_index(folder, change):
    index = pickle.loads((folder / ".metadata").read_bytes())
    change(index)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize("name", ["usual", "index_per_rank", "safetensors", "usual/.metadata"])
def test_shards_are_joined_into_whole_tensors(name, saves):
    result, whole = trainvet.show(saves / name), trainvet.show(saves / "whole.pt")
    assert result.format == "distributed checkpoint in 2 shards" and found(result) == [NAN]
    assert result.findings[0].index == (2, 5)
    ours = {t.path: t.to_dict() for t in result.tensors}
    assert len(ours) == len(whole.tensors)
    for tensor in whole.tensors:
        expected = tensor.to_dict()
        assert ours[tensor.path]["stats"] == pytest.approx(expected["stats"])
        for field in ("shape", "dtype", "values"):
            assert ours[tensor.path].get(field) == expected.get(field)
    assert not trainvet.diff(saves / name, saves / "whole.pt").differs


def test_chunks_that_are_read_in_several_pieces(saves, monkeypatch):
    monkeypatch.setattr("trainvet.stats.reading.read_tasks.BYTES_PER_TASK", 16)
    result = trainvet.show(saves / "usual")
    assert found(result) == [NAN] and result.findings[0].index == (2, 5)
    (columns,) = (tensor for tensor in result.tensors if tensor.path == NAN[2])
    assert_stats(columns.stats, torch.load(saves / "whole.pt")["data"]["columns"])


def test_the_other_commands(saves, tmp_path):
    described = trainvet.info(saves / "usual")
    assert (described.epoch, described.parameters) == (3, 211)
    assert described.metrics == {"val_loss": 0.5} and described.optimizer["rates"] == [0.01]
    assert [row.step for row in trainvet.compare(saves / "run").checkpoints] == [100]
    trainvet.extract(saves / "usual", tmp_path / "model.safetensors", root="model")
    expected = torch.load(saves / "whole.pt")["model"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)


def test_a_healthy_checkpoint_needs_no_numpy(saves):
    probe = "import sys, trainvet; trainvet.show(sys.argv[1]); sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", probe, saves / "run/step-100"], check=True)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (os.remove, "1_0.distcp is missing"),
        (lambda path: os.truncate(path, 5000), "1_0.distcp is cut off"),
    ],
)
def test_a_missing_or_cut_shard_is_named(harm, message, copy):
    harm(copy / "__1_0.distcp")
    result = trainvet.show(copy)
    assert message in result.findings[0].message
    assert {f.code for f in result.findings} == {"truncated"}
    stats = {tensor.path: tensor.stats for tensor in result.tensors}
    assert stats["model", "1.weight"] and not stats["data", "tiny"]  # one row, so one shard


def test_a_changed_value_in_one_shard_fails_its_checksum(saves, copy):
    value = torch.load(saves / "whole.pt")["model"]["0.weight"][4, :2].numpy().tobytes()
    shard = copy / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes().replace(value, bytes(8)))
    assert found(trainvet.show(copy)) == [("error", "checksum", ("model", "0.weight")), NAN]


def test_no_changed_byte_of_a_repeated_chunk_gives_a_wrong_figure(saves, tmp_path):
    copy = shutil.copytree(saves / "run/step-100", tmp_path / "copy")
    index = pickle.loads((copy / ".metadata").read_bytes())
    place = next(p for p in index.storage_data.values() if p.relative_path == "__1_0.distcp")
    data, right = (copy / "__1_0.distcp").read_bytes(), trainvet.show(copy).to_dict()["tensors"]
    for byte in range(place.offset, place.offset + place.length, 11):
        (copy / "__1_0.distcp").write_bytes(
            data[:byte] + bytes([data[byte] ^ 4]) + data[byte + 1 :]
        )
        result = trainvet.show(copy)
        assert alarms(result) or result.to_dict()["tensors"] == right, byte


def test_damage_to_the_directory_of_a_repeated_chunk_is_found(tmp_path):
    state = {name: torch.rand(3) for name in "abc"}
    with pytest.warns(UserWarning, match="single process"):
        torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path)
    data = bytearray((shard := tmp_path / "__0_0.distcp").read_bytes())
    assert not alarms(trainvet.show(tmp_path))
    data[data.rindex(b"PK\x01\x02")] ^= 8
    shard.write_bytes(data)
    assert alarms(trainvet.show(tmp_path))


def test_chunks_that_look_alike_keep_their_own_values(tmp_path):
    state = {
        str(n): torch.full((3,), n, dtype=torch.int32 if n % 3 else torch.float32) for n in range(9)
    }
    with pytest.warns(UserWarning, match="single process"):
        torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path)
    result = trainvet.show(tmp_path)
    assert (found(result), result.checksums) == ([], 9)
    assert not trainvet.diff(tmp_path, state).differs


def test_without_its_metadata(copy):
    (copy / ".metadata").unlink()
    for source in (copy, copy / "__0_0.distcp"):
        with pytest.raises(trainvet.TrainvetError, match=r"no \.metadata"):
            trainvet.show(source)


def test_without_one_ranks_metadata(saves, tmp_path):
    copy = shutil.copytree(saves / "index_per_rank", tmp_path / "copy")
    (copy / "__1.metadata").unlink()
    messages = [finding.text for finding in trainvet.show(copy).findings]
    assert "model/0.weight: its shards hold 120 of 200 elements" in messages


@pytest.mark.parametrize("name", ["../usual/__0_0.distcp", "/absolute", "C:\\shard"])
def test_shard_names_cannot_leave_their_folder(name, copy):
    def redirect(index):
        index.storage_data = {
            key: replace(place, relative_path=name) for key, place in index.storage_data.items()
        }

    change_index(copy, redirect)
    with pytest.raises(trainvet.TrainvetError, match="outside its folder"):
        trainvet.show(copy)


def test_code_in_the_metadata_is_reported(copy):
    change_index(copy, lambda index: setattr(index, "version", os.system))
    assert ("warning", "runs-code", None) in found(trainvet.show(copy))


def test_one_ranks_file_is_labelled_as_a_part(saves):
    result = trainvet.show(saves / "rank1.pt")
    assert result.format == "torch zip, one rank's part" and alarms(result) == []
    assert [entry.reason for entry in result.skipped] == [
        "the other ranks' parts of its tensors are in other files"
    ]
    labels = {t.path[0]: (t.shape, t.to_dict().get("layout")) for t in result.tensors}
    assert labels["0.weight"] == ((2, 40), "part of [5, 40]") and "part of [5, 40]" in str(result)
    assert labels["older"] == ((2, 3), "part of [4, 3]")
    assert labels["summed"] == ((2,), "part of [2]") and labels["copied"] == ((3,), None)
    whole = torch.load(saves / "whole.pt")["model"]["0.weight"]
    assert np.array_equal(trainvet.load(saves / "rank1.pt")["0.weight"].numpy(), whole[3:])


SPANS = st.tuples(st.integers(0, 2), st.integers(1, 2)).map(lambda s: range(s[0], sum(s)))


@given(st.lists(st.tuples(SPANS, SPANS), min_size=1, max_size=4))
def test_chunks_are_accepted_only_if_they_tile_the_tensor(boxes):
    cover = np.zeros((4, 4), int)
    for rows, columns in boxes:
        cover[np.ix_(rows, columns)] += 1
    for shape in ((2, 2), (1, 3), (3, 2)):
        expected = np.zeros((4, 4), int)
        expected[: shape[0], : shape[1]] = 1
        assert (Tiling(shape, boxes).problem is None) == np.array_equal(cover, expected)


def cut(box, data):
    """Cut a box in two again and again, along any axis."""
    axis = data.draw(st.integers(0, len(box) - 1))
    if not (at := data.draw(st.integers(0, len(box[axis]) - 1))):
        return [box]
    halves = ((*box[:axis], half, *box[axis + 1 :]) for half in (box[axis][at:], box[axis][:at]))
    return [part for half in halves for part in cut(half, data)]


@given(st.data(), st.tuples(SPANS, SPANS))
def test_any_box_is_read_from_the_chunks_that_it_meets(data, box):
    byte, whole = DTYPES["uint8"], np.arange(20, dtype="u1").reshape(4, 5)
    tiling = Tiling(whole.shape, cut((range(4), range(5)), data))

    def tensor(values):
        stored = view(Storage(Memory(values.tobytes())), byte, values.shape)
        return trainvet.Tensor(byte, values.shape, "cpu", stored)

    chunked = Chunked(byte, tiling, lambda: [tensor(whole[np.ix_(*b)]) for b in tiling.boxes])
    assert np.array_equal(chunked.read(box), whole[np.ix_(*box)])


def test_without_the_c_opcodes(saves, monkeypatch):
    expected = trainvet.show(saves / "usual").to_dict()
    monkeypatch.setattr("trainvet.sources.pickles.machine._native", None)
    assert trainvet.show(saves / "usual").to_dict() == expected


def test_tensors_that_name_one_chunk_share_its_storage(copy):
    def alias(index):
        for key, place in list(index.storage_data.items()):
            if key.fqn == "optimizer.state.0.weight.exp_avg":
                index.storage_data[replace(key, fqn="model.0.weight")] = place
                index.storage_data[replace(key, fqn=f"{key.fqn}_sq")] = place

    change_index(copy, alias)
    state = trainvet.load(copy)["optimizer"]["state"]["0.weight"]
    assert state["exp_avg"].storages == state["exp_avg_sq"].storages


def test_a_read_looks_only_at_nearby_chunks():
    tiling = Tiling((3, 200), [(range(3), range(n, n + 2)) for n in range(0, 200, 2)])
    assert tiling.near((range(1), range(21, 24))) == [10, 11]


def test_opening_checks_each_chunk_and_makes_no_tensor_for_it(copy):
    assert "_tensors" not in vars(trainvet.load(copy)["data"]["columns"].data)
    index = pickle.loads((copy / ".metadata").read_bytes())
    places = (place for key, place in index.storage_data.items() if key.fqn == "data.columns")
    with open(copy / (place := max(places, key=str)).relative_path, "r+b") as shard:
        shard.seek(place.offset)
        shard.write(bytes(place.length))
    assert [finding.code for finding in trainvet.info(copy).findings] == ["unreadable"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("key", [int, str], ids=["numbered", "named by digits"])
def test_an_optimizers_state_has_the_keys_that_were_saved(key, save, tmp_path):
    state = {key(n): {"exp_avg": torch.full((3,), float(n))} for n in (0, 2)}
    groups = [{"lr": 0.1, "params": [key(n) for n in range(3)]}]
    checkpoint = {"optimizer": {"state": state, "param_groups": groups}}
    torch.distributed.checkpoint.save(checkpoint, checkpoint_id=tmp_path / "folder")
    paths = [
        {t.path for t in trainvet.show(p).tensors} for p in (save(checkpoint), tmp_path / "folder")
    ]
    assert paths[0] == paths[1]
