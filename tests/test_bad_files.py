"""Damaged and hostile files end in a finding or a clear error, soon, and nothing in them runs."""

import contextlib
import copyreg
import io
import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch
from helpers import found, linux_only, run_json
from safetensors.torch import save as safetensors_bytes

import trainvet


def capped():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def torch_zip(pickled, storage=bytes(16)):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a/data.pkl", pickled)
        archive.writestr("a/data/0", storage)
    return buffer.getvalue()


def tensor_file(offset, shape, stride, elements=4):
    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI%d\ntQ" % elements
    view = b"".join(pickle.dumps(part, 1)[:-1] for part in (offset, shape, stride))
    return torch_zip(
        b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"\x89}tR.",
        bytes(4 * elements),
    )


COLLIDING = b"".join(pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"N" for n in range(50_000))
HOSTILE = {
    "large memo index": (b"\x80\x02Nr\xff\xff\xff\xff.", 0, None),
    "deep tuple as a key": (b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.", 2, "limit"),
    "deep lists": (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", 2, "limit"),
    "lists as deep as allowed": (b"\x80\x02" + b"]" * 400 + b"a" * 399 + b".", 0, None),
    "exponential key": (b"\x80\x02})" + b"2\x86" * 100 + b"Ns.", 0, None),
    "exponential value": (b"\x80\x02)" + b"2\x86" * 100 + b".", 0, None),
    "colliding keys": (b"\x80\x02}(" + COLLIDING + b"u.", 0, None),
    "endless marks": (b"\x80\x02" + b"(" * 5_000_000, 2, "limit"),
    "huge length": (b"\x80\x04\x8e" + struct.pack("<Q", 2**62) + b"x.", 2, "truncated"),
    "huge integer": (
        b"\x80\x02\x8b" + struct.pack("<I", 10**6) + b"\x01" * 10**6 + b".",
        2,
        "damaged",
    ),
    "extension code": (b"\x80\x02\x82\x01.", 2, "unsupported"),
    "parameter of itself": (
        b"\x80\x02ctorch.nn.parameter\nParameter\n)Rq\x00h\x00\x85b.",
        2,
        "limit",
    ),
    "view outside its storage": (tensor_file(2, (3,), (1,)), 1, None),
    "overflowing stride": (tensor_file(0, (3,), (2**62,)), 1, None),
    "negative stride": (tensor_file(3, (3,), (-1,)), 1, None),
    "too many axes": (tensor_file(0, (1,) * 100, (1,) * 100), 1, None),
    "overlapping view": (tensor_file(0, (1000,) * 5, (1,) * 5, 5000), 0, None),
    "huge safetensors header": (struct.pack("<Q", 2**31) + b"{}", 2, "limit"),
    "deep safetensors header": (
        struct.pack("<Q", 200_005) + b'{"a":' + b"[" * 200_000,
        2,
        "damaged",
    ),
    "npy header with code": (b"\x93NUMPY\x01\x00\x0b\x00exit(7)    ", 2, "damaged"),
}


@linux_only
@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_files_under_a_cap_on_memory_and_time(case, tmp_path):
    data, status, code = HOSTILE[case]
    (tmp_path / "file").write_bytes(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "helpers.SCHEMA", type("Unchecked", (), {"validate": staticmethod(id)})
        )  # too deep for it
        got, document = run_json("show", tmp_path / "file", preexec_fn=capped)
    assert (got, document.get("error", {}).get("code")) == (status, code)
    if status == 0:
        assert str(trainvet.show(tmp_path / "file"))


class Payload:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("container", ["pickle", "torch", "npy"])
def test_code_is_shown_inert_with_a_warning(container, tmp_path):
    marker = tmp_path / "ran"
    value = {"hook": Payload(os.mkdir, (str(marker),))}
    with open(tmp_path / "file", "wb") as file:
        {"pickle": pickle.dump, "torch": torch.save, "npy": lambda v, f: np.save(f, v)}[container](
            value, file
        )
    result = trainvet.show(tmp_path / "file")
    assert found(result)[0] == ("warning", "runs-code", None)
    assert ".mkdir (at hook)" in result.findings[0].message
    assert "add_safe_globals" not in str(result) and not marker.exists()


def test_build_on_a_class_and_registered_extensions_touch_nothing(tmp_path):
    (tmp_path / "build").write_bytes(b"\x80\x02cjson\ndumps\nN}Vtouched\nI1\ns\x86b.")
    assert str(trainvet.load(tmp_path / "build")) == "json.dumps" and not hasattr(
        json.dumps, "touched"
    )
    copyreg.add_extension("os", "getcwd", 240)
    try:
        (tmp_path / "extension").write_bytes(b"\x80\x02\x82\xf0)R.")
        with pytest.raises(trainvet.TrainvetError, match="extension code"):
            trainvet.load(tmp_path / "extension")
    finally:
        copyreg.remove_extension("os", "getcwd", 240)


def test_a_name_that_is_code_is_never_offered_for_pasting(tmp_path):
    (tmp_path / "file").write_bytes(torch_zip(b"\x80\x02cjson;print(1)\nx\n."))
    assert "print(1)" not in trainvet.show(tmp_path / "file").findings[0].hint


def test_a_numpy_array_with_too_little_data(tmp_path):
    function, arguments, (version, _, dtype, order, data) = np.ones(2).__reduce__()
    (tmp_path / "file").write_bytes(
        pickle.dumps(Payload(function, arguments, (version, (10**9,), dtype, order, data)))
    )
    assert [f.code for f in trainvet.show(tmp_path / "file").findings] == ["unreadable"]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("TRAINVET_MAX_DEPTH", "1"),
        ("TRAINVET_MAX_NODES", "2"),
        ("TRAINVET_MAX_OPCODES", "5"),
        ("TRAINVET_MAX_PATH_TEXT", "3"),
    ],
)
def test_limits_are_adjustable_and_name_their_setting(variable, value, save, monkeypatch):
    path = save({"outer": {"inner": [torch.ones(1)]}})
    monkeypatch.setenv(variable, value)
    with pytest.raises(trainvet.TrainvetError, match=variable):
        trainvet.show(path)
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(trainvet.TrainvetError, match="whole number"):
        trainvet.show(path)


def samples():
    value = {
        "w": torch.arange(12.0).view(3, 4).t(),
        "n": np.arange(3),
        "s": torch.eye(2).to_sparse(),
        "e": [1.5],
    }
    writers = {
        "zip": lambda f: torch.save(value, f),
        "legacy": lambda f: torch.save(value, f, _use_new_zipfile_serialization=False),
        "pickle": lambda f: pickle.dump(
            {**value, "s": np.zeros(2, [("a", "M8[s]"), ("b", "U2")])}, f
        ),
        "safetensors": lambda f: f.write(
            safetensors_bytes({"a": torch.ones(3), "b": torch.ones(2, 2)})
        ),
        "npy": lambda f: np.save(f, np.zeros(3, [("a", "f4", (2,))])),
        "npz": lambda f: np.savez_compressed(f, a=np.arange(20.0), b=np.ones(2)),
    }
    for name, write in writers.items():
        write(buffer := io.BytesIO())
        yield pytest.param(buffer.getvalue(), id=name)


@pytest.mark.parametrize("data", samples())
def test_a_file_cut_at_any_byte_is_never_called_sound(data, tmp_path):
    for end in range(len(data)):
        (tmp_path / "file").write_bytes(data[:end])
        with contextlib.suppress(trainvet.TrainvetError):
            assert "error" in [f.severity for f in trainvet.show(tmp_path / "file").findings], end


@pytest.mark.parametrize("data", samples())
def test_any_changed_byte_gives_a_result_or_an_error(data, tmp_path):
    (tmp_path / "file").write_bytes(data)
    right = [t.to_dict() for t in trainvet.show(tmp_path / "file").tensors]
    generator = np.random.default_rng(0)
    for place in range(len(data)):
        changed = bytearray(data)
        changed[place] ^= int(generator.integers(1, 256))
        (tmp_path / "file").write_bytes(changed)
        with contextlib.suppress(trainvet.TrainvetError):
            result = trainvet.show(tmp_path / "file")
            assert str(result) and json.dumps(result.to_dict(), allow_nan=False)
            if result.format == "torch zip" and all(f.severity == "note" for f in result.findings):
                assert [t.to_dict() for t in result.tensors] == right, place


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "HTML page"),
        (np.arange(93, 200, dtype="u2").tobytes(), "no header"),
        (b'{"a": 1}', "no weight_map"),
    ],
)
def test_files_that_are_not_data(data, message, tmp_path):
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(trainvet.TrainvetError, match=message) as caught:
        trainvet.show(tmp_path / "model.pt")
    assert caught.value.file == str(tmp_path / "model.pt") and caught.value.hint


@linux_only
def test_a_named_pipe_does_not_block(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(trainvet.TrainvetError, match="not a regular file"):
        trainvet.show(tmp_path / "pipe")


def test_a_file_overwritten_while_it_is_read(save):
    path = save([torch.ones(10), torch.ones(20)])
    with pytest.raises(trainvet.TrainvetError, match="changed while"):
        trainvet.show(path, progress=lambda done, total: save(torch.ones(1)))


def test_a_lazy_tensor_never_reads_from_a_file_that_was_overwritten(save):
    tensor = trainvet.load(save(torch.zeros(10)))
    os.utime(save(torch.ones(10)), ns=(1, 1))
    with pytest.raises(trainvet.TrainvetError, match="changed while"):
        tensor.numpy()
