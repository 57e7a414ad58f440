"""TorchScript, torch.export, composite tensors, archives, compression, and foreign formats."""

import base64
import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import tarfile
import zipfile

import joblib
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import alarms, assert_stats, document_of, found, linux_only, peak_megabytes
from safetensors.torch import load_file
from safetensors.torch import save as safetensors_bytes

import trainvet

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def write(tmp_path):
    def write(data, name="file"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
        self.head = torch.nn.Linear(3, 3)
        self.tied = self.head
        self.shift = torch.arange(3.0)
        self.sizes = [4, 3]

    def forward(self, x):
        return self.tied(self.head(self.body(x))) + self.shift


def test_torchscript_gives_the_state_dict_of_its_module(tmp_path):
    model = Net()
    torch.jit.script(model).save(tmp_path / "model.pt", _extra_files={"notes.txt": "hello"})
    tree, result = trainvet.load(tmp_path / "model.pt"), trainvet.show(tmp_path / "model.pt")
    assert list(tree["state_dict"]) == list(model.state_dict())
    assert tree["attributes"]["sizes"] == [4, 3]
    assert tree["attributes"]["shift"].numpy().tolist() == [0, 1, 2]
    assert (result.format, found(result)) == ("TorchScript", [])
    assert "extra/notes.txt" in str(result)
    described = trainvet.info(tmp_path / "model.pt")
    assert (described.kind, described.parameters) == ("exported model", 15 + 6 + 12)
    assert not trainvet.diff(tree["state_dict"], model.state_dict()).differs


def test_the_weights_of_a_frozen_module_are_its_constants(tmp_path):
    model = torch.nn.Linear(4, 3).eval()
    torch.jit.freeze(torch.jit.trace(model, torch.ones(4))).save(tmp_path / "model.pt")
    constants = {t.shape: t.numpy() for t in trainvet.load(tmp_path / "model.pt")["constants"]}
    assert np.array_equal(constants[3, 4], model.weight.detach())


@pytest.fixture(scope="module")
def exported():
    pytest.importorskip("torch", minversion="2.9")  # An older export is read as a zip.
    model = Net().eval()
    model.body[0].weight.data = torch.randn(4, 3).t()
    model.register_buffer("table", torch.tensor([1.5, -2.0]).bfloat16())
    torch.export.save(torch.export.export(model, (torch.ones(2, 4),)), buffer := io.BytesIO())
    return model, buffer.getvalue()


def test_an_exported_program(exported, write, tmp_path):
    model, data = exported
    result = trainvet.show(write(data))
    assert (result.format, found(result)) == ("torch.export", [])
    tree = trainvet.load(write(data))
    assert tree["constants"]["shift"].numpy().tolist() == [0, 1, 2]
    assert tree["example_inputs"][0][0].shape == (2, 4)
    trainvet.extract(write(data), tmp_path / "out.safetensors", root="state_dict")
    torch.testing.assert_close(
        load_file(tmp_path / "out.safetensors"), dict(model.state_dict()), rtol=0, atol=0
    )


def test_an_index_of_exported_programs_is_an_exported_model(exported, write):
    write(exported[1], "shard")
    index = write(json.dumps({"weight_map": {"state_dict": "shard"}}).encode())
    assert trainvet.info(index).kind == "exported model"


def test_an_agent_is_found_whatever_its_settings_say(write, tmp_path):
    settings = {"tensorboard_log": "logs/version_0", "num_timesteps": 5, "policy_class": "Mlp"}
    files = {"data": json.dumps(settings), "policy.pth": saved({"w": torch.ones(2)})}
    path = write(zipped(files, zipfile.ZIP_STORED), "agent.zip")
    assert [row.file for row in trainvet.compare(tmp_path).checkpoints] == [str(path)]


def test_an_exported_program_that_lacks_a_weight(exported, write):
    files = unzipped(exported[1])
    del files[next(name for name in files if name.endswith("weight_0"))]
    result = trainvet.show(write(zipped(files)))
    assert found(result) == [("error", "truncated", ("state_dict", "body.0.weight"))]


def test_cut_archives_whose_names_come_last_say_so(exported, write):
    torch.jit.save(torch.jit.script(Net()), script := io.BytesIO())
    for data, kind in ((script.getvalue(), "TorchScript"), (exported[1], "torch.export")):
        with pytest.raises(trainvet.TrainvetError, match=f"{kind} archive is cut off"):
            trainvet.show(write(data[:-100]))


def nested_tensors():
    parts = [torch.randn(2, 3, 4), torch.randn(0, 3, 4), torch.randn(5, 3, 4)]
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged)
    starts, lengths = torch.tensor([0, 2]), torch.tensor([3, 1])
    return {
        "strided": torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 1)]),
        "transposed": torch.nested.nested_tensor(parts).transpose(2, 3),
        "jagged": jagged,
        "ragged on another axis": jagged.transpose(1, 2),
        "with gaps": torch.nested.narrow(torch.randn(2, 4, 3), 1, starts, lengths, torch.jagged),
    }


def test_a_nested_tensor_is_a_list_of_its_components(save):
    pytest.importorskip("torch", minversion="2.6")  # 2.3 saves jagged ones as objects
    tensors = nested_tensors()
    tree, result = trainvet.load(save(tensors)), trainvet.show(save(tensors, "again.pt"))
    assert (alarms(result), result.skipped) == ([], ())
    for name, nested in tensors.items():
        for ours, theirs in zip(tree[name], nested.unbind(), strict=True):
            assert np.array_equal(ours.numpy(), theirs), name


def test_a_changed_size_of_a_nested_tensor_fails_its_checksum(write):
    data = saved(torch.nested.nested_tensor([torch.ones(7), torch.ones(9)]))
    sizes = np.array([7, 9]).tobytes()
    result = trainvet.show(write(data.replace(sizes, np.array([6, 9]).tobytes())))
    assert found(result) == [("error", "checksum", (1,))]


def test_a_wrapper_subclass_shows_the_tensors_inside_it(save):
    values = torch.tensor([1.0, float("nan")])
    result = trainvet.show(save(torch.masked.masked_tensor(values, torch.tensor([True, False]))))
    assert {t.path: t.stats.nan for t in result.tensors} == {
        ("_masked_data",): 1,
        ("_masked_mask",): 0,
    }


WEIGHTS = {"fc.weight": torch.arange(12.0).view(3, 4), "fc.bias": torch.ones(3)}
INNER = {
    "torch zip": saved(WEIGHTS),
    "torch legacy": saved(WEIGHTS, _use_new_zipfile_serialization=False),
    "pickle": pickle.dumps(WEIGHTS),
    "safetensors": safetensors_bytes(WEIGHTS),
}
WRAPPERS = {
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "a zip": lambda data: zipped({"run/model.pt": data, "__MACOSX/run/._model.pt": b"\0"}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("inner", INNER)
def test_any_format_inside_any_compression(inner, wrapper, write):
    path = write(WRAPPERS[wrapper](INNER[inner]))
    result = trainvet.show(path)
    assert (result.format, found(result), result.skipped) == (f"{inner} in {wrapper}", [], ())
    assert result.size == path.stat().st_size and not trainvet.diff(path, WEIGHTS).differs


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_streams_in_a_row_and_bytes_after_them(compress, write):
    data = INNER["torch zip"]
    path = write(compress(data[:500]) + bytes(4) + compress(data[500:]) + b"signature")
    assert not trainvet.diff(path, WEIGHTS).differs
    assert "9 bytes follow" in trainvet.show(path).skipped[0].reason


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_a_compressed_file_that_is_cut_off(compress, write):
    tensors = [torch.randn(50_000), torch.randn(50_000)]
    data = compress(saved(tensors))
    result = trainvet.show(write(data[: len(data) * 3 // 4]))
    assert found(result) == [("error", "truncated", None), ("error", "truncated", (1,))]
    assert_stats(result.tensors[0].stats, tensors[0])


def test_compressed_shards_and_their_compressed_index(write):
    write(gzip.compress(INNER["safetensors"]), "a.gz")
    index = json.dumps({"weight_map": dict.fromkeys(WEIGHTS, "a.gz")}).encode()
    assert not trainvet.diff(write(lzma.compress(index)), WEIGHTS).differs


@linux_only
def test_memory_stays_flat_under_compression(tmp_path):
    with gzip.open(tmp_path / "big.gz", "wb", compresslevel=1) as file:
        np.save(file, np.ones(40_000_000, np.float32))
    assert peak_megabytes("show", tmp_path / "big.gz") < 80


def test_a_torch_file_zipped_again_without_its_folder(write):
    files = {name.partition("/")[2]: data for name, data in unzipped(INNER["torch zip"]).items()}
    assert not trainvet.diff(write(zipped(files)), WEIGHTS).differs


def test_two_saves_into_one_file_are_not_taken_for_a_cut(write):
    result = trainvet.show(write(INNER["torch zip"] + saved(1)))
    assert (found(result), len(result.tensors)) == ([], 2)
    assert f"{len(saved(1)):,} bytes follow" in result.skipped[0].reason


def test_a_zip_lends_its_checksum_to_a_member_that_has_none(write):
    data = zipped({"m": INNER["safetensors"]}, zipfile.ZIP_STORED)
    changed = data.replace(np.float32(11).tobytes(), bytes(4))
    assert found(trainvet.show(write(changed))) == [("error", "checksum", None)]


def test_a_zip_of_several_files(write):
    files = {"a.pt": INNER["torch zip"], "b.pt": b"oops", "c.json": b'{"lr": 1}', "d.txt": b"(no"}
    result = trainvet.show(write(zipped(files)))
    assert [t.path for t in result.tensors] == [("a.pt", name) for name in WEIGHTS]
    assert found(result) == [("error", "unreadable", None)] and "b.pt" in result.findings[0].message
    assert "also holds d.txt" in result.skipped[0].reason and document_of(result)


def agent(schedule):
    """As stable_baselines3.common.save_util.save_to_zip_file writes one."""
    pickled = {
        ":type:": "<class 'stable_baselines3.common.utils.FloatSchedule'>",
        ":serialized:": base64.b64encode(pickle.dumps(schedule)).decode(),
        "value_schedule": "ConstantSchedule(val=0.0003)",
    }
    data = {"policy_class": pickled, "num_timesteps": 2048, "gamma": 0.99, "lr_schedule": pickled}
    files = {
        "data": json.dumps(data, indent=4),
        "pytorch_variables.pth": saved({}),
        "policy.pth": INNER["torch zip"],
        "_stable_baselines3_version": "2.7.0",
    }
    return zipped(files, zipfile.ZIP_STORED)


def test_a_stable_baselines_agent(write, tmp_path):
    write(zipped({"train.py": "pass"}), "code.zip")
    path = write(agent(0.0003), "agent.zip")
    described = trainvet.info(tmp_path)
    assert (described.file, described.step, described.parameters) == (str(path), 2048, 15)
    assert described.settings["gamma"] == 0.99 and "serialized" not in str(described.settings)
    assert found(trainvet.show(path)) == []
    assert "members that came later" in str(trainvet.show(write(agent(0.0003)[:-900])))
    assert found(trainvet.show(write(agent(os.system)))) == [("warning", "runs-code", None)]


def tar_of(name):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo(name)
        member.mtime = 1.5  # which takes a pax header, as torch's own files have
        archive.addfile(member)
    return buffer.getvalue()


def joblib_bytes(**options):
    joblib.dump({"w": np.ones(3)}, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def table_bytes(new_writer):
    table, buffer = pa.table({"x": [1, 2]}), io.BytesIO()
    with new_writer(buffer, table.schema) as writer:
        writer.write(table)
    return buffer.getvalue()


FOREIGN = {
    "Arrow table in the stream format": table_bytes(pa.ipc.new_stream),
    "or Arrow table": table_bytes(pa.ipc.new_file),
    "a Parquet": table_bytes(pq.ParquetWriter),
    "an old joblib file": b"\x80\x03]cjoblib.numpy_pickle\nNDArrayWrapper\n)\x81a.",
    "LZMA data": joblib_bytes(compress="lzma"),
    "GGUF": b"GGUF\3\0\0\0" + bytes(16),
    "ONNX": b"\x08\x0a\x12\x07pytorch\x1a\x062.13.0:\x00",
    "a joblib file": joblib_bytes(),
    "compressed joblib": joblib_bytes(compress=3),
    "gzip compression, it is a joblib": joblib_bytes(compress="gzip"),
    "TensorFlow SavedModel": b"\x08\x01\x12\x80\x01\x0a",
    "TensorFlow checkpoint": bytes(40) + b"\x57\xfb\x80\x8b\x24\x75\x47\xdb",
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(16),
    "oldest torch format": tar_of("sys_info"),
    "a tar archive": tar_of("notes"),
    "Zstandard": b"\x28\xb5\x2f\xfd\x04\x58",
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_format_that_is_not_read_is_named(name, write):
    with pytest.raises(trainvet.TrainvetError, match=name) as caught:
        trainvet.show(write(FOREIGN[name], "model.pt"))
    assert caught.value.code == "unsupported" and caught.value.hint
