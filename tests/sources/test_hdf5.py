"""HDF5 reads as h5py reads it, and never reaches outside its file."""

import gzip
import sys

import h5py
import numpy as np
import pytest
from helpers import assert_stats, document_of, found, linux_only
from safetensors.numpy import load_file

import trainvet

VALUES = np.random.default_rng(0).normal(5, 3, (30, 20))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


@pytest.mark.parametrize("userblock", [0, 512])
def test_every_layout_and_dtype(userblock, path, tmp_path):
    layouts = {
        "plain": {},
        "gzip": {"chunks": (7, 6), "compression": "gzip", "shuffle": True},
        "lzf": {"compression": "lzf", "fletcher32": True},
    }
    arrays = {}
    with h5py.File(path, "w", userblock_size=userblock) as file:
        for dtype in ("<f2", ">f4", "<f8", ">i2", "i1", "?", "<c8"):
            for layout, options in layouts.items():
                array = arrays[f"{dtype}/{layout}"] = VALUES.astype(dtype)
                file.create_dataset(f"{dtype}/{layout}", data=array, **options)
        arrays["unwritten"] = file.create_dataset("unwritten", (3,), "f4", fillvalue=2)[()]
        for name, array in {"scalar": np.float32(2), "empty": np.ones((0, 2))}.items():
            file[name] = arrays[name] = array
    result = trainvet.show(path)
    assert (found(result), len(result.tensors)) == ([], len(arrays))
    trainvet.extract(path, tmp_path / "out.safetensors")
    pytest.importorskip("safetensors", minversion="0.7")  # which reads complex64
    written = load_file(tmp_path / "out.safetensors")
    for tensor in result.tensors:
        assert_stats(tensor.stats, arrays["/".join(tensor.path)])
        assert np.array_equal(written["/".join(tensor.path)], arrays["/".join(tensor.path)])


def test_attributes_records_and_strings(path, tmp_path):
    records = np.array([(1, [2, 3]), (4, [5, 6])], [("t", ">i8"), ("xy", "f4", (2,))])
    with h5py.File(path, "w") as file:
        file.attrs.update(epoch=7, val_loss=0.25, events="same name", layers=["a", "b"])
        file.update(events=records, labels=["cat", "dog"], fixed=np.array([b"ab"]))
        file["events"].attrs["unit"] = "us"
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
    (tmp_path / "packed").write_bytes(gzip.compress(path.read_bytes()))
    tree = trainvet.load(tmp_path / "packed")
    assert (tree["@events"], tree["events@unit"], tree["layers"]) == ("same name", "us", ["a", "b"])
    assert tree["labels"] == ["cat", "dog"] and tree["fixed"].numpy().tolist() == [b"ab"]
    for name in ("t", "xy"):
        assert np.array_equal(tree["events"][name].numpy(), records[name])
    described = trainvet.info(path)
    assert (described.epoch, described.metrics) == (7, {"val_loss": 0.25})
    assert "vary in length" in str(document_of(trainvet.show(path))["skipped"])


def test_nothing_outside_the_file_is_read(path, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["secret"] = np.full(4, 1234.0)
    np.full(4, 1234.0).tofile(tmp_path / "raw")
    layout = h5py.VirtualLayout((4,), "f8")
    layout[:] = h5py.VirtualSource(str(tmp_path / "other.h5"), "secret", (4,))
    with h5py.File(path, "w") as file:
        file["link"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
        file["through"] = h5py.SoftLink("/link/secret")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", (4,), "f8", external=str(tmp_path / "raw"))
        file["loop"] = file["/"]
    with h5py.File(path) as file:
        assert [file[name][0] for name in ("through", "virtual", "raw")] == [1234] * 3
    result = trainvet.show(path)
    assert [t.stats for t in result.tensors] == [None, None] and found(result) == []
    assert "links to other files" in str(result.skipped)
    tree = trainvet.load(path)
    assert tree["loop"] is tree and str(tree["through"]) == "<link to /link/secret>"


def test_a_small_file_that_declares_a_huge_dataset(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("huge", (2**25, 2**25), "f4", chunks=(64, 64))
        file["small"] = np.ones(3)
    huge, small = trainvet.show(path).tensors
    assert "TRAINVET_MAX_EXPANSION" in huge.unreadable and small.stats.mean == 1


def test_a_corrupt_chunk_spoils_only_its_dataset(path, tmp_path):
    with h5py.File(path, "w") as file:
        file.create_dataset("a", data=VALUES, fletcher32=True, chunks=VALUES.shape)
        file["b"] = np.ones(3)
    path.write_bytes(path.read_bytes().replace(VALUES[0, 0].tobytes(), bytes(8)))
    assert found(trainvet.show(path)) == [("error", "unreadable", ("a",))]
    assert trainvet.extract(path, tmp_path / "out.safetensors").lost == (("a",),)
    assert list(load_file(tmp_path / "out.safetensors")) == ["b"]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(trainvet.TrainvetError, match="cut off"):
        trainvet.show(path)


@linux_only
def test_a_file_that_sends_the_library_into_an_endless_loop(path, monkeypatch):
    with h5py.File(path, "w") as file:
        file.attrs["name"] = "text"
    data = bytearray(path.read_bytes())
    data[data.index(b"GCOL") + 24] ^= 0xFF  # the size of the heap's first object
    path.write_bytes(data)
    monkeypatch.setenv("TRAINVET_MAX_STALL", "1")
    with pytest.raises(trainvet.TrainvetError, match="HDF5") as caught:
        trainvet.show(path)
    assert caught.value.code == "damaged"


def test_without_h5py_the_extra_is_named(path, monkeypatch):
    h5py.File(path, "w").close()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(trainvet.TrainvetError, match="pip install h5py"):
        trainvet.show(path)
