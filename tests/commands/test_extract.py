"""Files that were cut off, and `extract`."""

import contextlib
import gzip
import io
import json
import lzma
import os
import signal
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from helpers import alarms, found, linux_only, peak_megabytes, run
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from safetensors.torch import save as safetensors_bytes

import trainvet

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def bits(tensors):
    return {
        name: (t.dtype, t.shape, t.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, t in tensors.items()
    }


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def weights():
    """With the two things that mislead a search for members: no bytes, and a zip's bytes."""
    with zipfile.ZipFile(inner := io.BytesIO(), "w") as archive:
        archive.writestr("a", b"PK\x07\x08")
    return {
        "a.weight": torch.arange(1.0, 7.0).view(2, 3),
        "b.empty": torch.ones(0),
        "c.zip": torch.tensor(list(inner.getvalue()), dtype=torch.uint8),
        "d.bias": torch.tensor([0.25, -7.0]).bfloat16(),
    }


def zipped_again(data):
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(new := io.BytesIO(), "w") as into,
    ):
        for name in old.namelist():
            into.writestr(name, old.read(name))
    return new.getvalue()


WRITERS = {
    "zip": saved,
    "zipped again": lambda value: zipped_again(saved(value)),
    "legacy": lambda value: saved(value, _use_new_zipfile_serialization=False),
    "safetensors": safetensors_bytes,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_at_every_cut_exactly_what_is_there_survives(writer, tmp_path):
    tensors, path = weights(), tmp_path / "file"
    data = WRITERS[writer](tensors)
    raw = {name: content for name, (_, _, content) in bits(tensors).items() if content}
    ends = {name: data.index(content) + len(content) for name, content in raw.items()}
    path.write_bytes(data)
    right = {t.path[0]: t.to_dict() for t in trainvet.show(path).tensors}
    for end in range(len(data) - 1, -1, -1):
        os.truncate(path, end)
        try:
            result = trainvet.show(path)
        except trainvet.TrainvetError:
            assert end < min(data.index(content) for content in raw.values())
            continue
        assert found(result)[0] == ("error", "truncated", None), end
        assert [(t.path[0], list(t.shape)) for t in result.tensors] == [
            (name, entry["shape"]) for name, entry in right.items()
        ]
        whole = {t.path[0]: t.to_dict() for t in result.tensors if t.stats and t.path[0] in raw}
        assert whole == {name: right[name] for name in raw if ends[name] <= end}, end


def test_what_a_cut_checkpoint_still_tells(save, out):
    state = {f"layer{n}.weight": torch.full((1000,), float(n)) for n in range(10)}
    path = save({"model": state, "epoch": 12, "val_loss": 0.25})
    os.truncate(path, path.stat().st_size * 3 // 4)
    described = trainvet.info(path)
    assert (described.epoch, described.metrics) == (12, {"val_loss": 0.25})
    (finding,) = described.findings
    assert finding.message == (
        "the file is cut off; 7 of 10 tensors intact; "
        "lost: model/layer7.weight, model/layer8.weight, model/layer9.weight"
    )
    tree = trainvet.load(path)
    assert tree["model"]["layer6.weight"].numpy()[0] == 6
    with pytest.raises(trainvet.TrainvetError, match="storage has"):
        tree["model"]["layer7.weight"].numpy()
    done = run(*finding.hint.split("trainvet ")[-1].split(), cwd=out.parent)
    assert done.returncode == 1 and "7 of 10 tensors from" in " ".join(done.stdout.split())
    assert len(load_file(out.with_name("rescued.safetensors"))) == 7


def test_zeros_that_a_crash_left_are_not_taken_for_values(tmp_path):
    data = saved([torch.ones(1000), torch.ones(1000)])
    (tmp_path / "file").write_bytes(data[:7000].ljust(len(data), b"\0"))
    assert [bool(t.stats) for t in trainvet.show(tmp_path / "file").tensors] == [True, False]


def test_descriptors_with_the_wide_sizes_of_a_file_past_4_gib(tmp_path):
    data, narrow = saved([torch.ones(3), torch.zeros(3)]), struct.pack("<II", 12, 12) + b"PK\3\4"
    data = data[: data.index(b"PK\1\2")].replace(narrow, struct.pack("<QQ", 12, 12) + b"PK\3\4")
    (tmp_path / "file").write_bytes(data)
    assert trainvet.show(tmp_path / "file").checksums == 2


def test_a_small_record_may_come_before_the_index(tmp_path):
    members = saved(torch.ones(3)).split(b"PK\3\4")[1:-1]
    (tmp_path / "file").write_bytes(b"PK\3\4".join([b"", members[-1], *members[:-1]]))
    assert b"/version" in members[-1] and trainvet.show(tmp_path / "file").checksums == 1


KILLED = """
import io, os, signal, sys, torch

class Doomed(io.FileIO):
    def write(self, data):
        room = 1_000_000 - self.tell()
        if len(data) > room:
            super().write(bytes(data)[:room])
            os.kill(os.getpid(), signal.SIGKILL)
        return super().write(data)

torch.save(torch.load(sys.argv[1]), Doomed(sys.argv[2], "w"))
"""


@linux_only
def test_what_is_rescued_from_a_killed_save_is_bit_equal(save, tmp_path, out):
    pytest.importorskip("torch", minversion="2.6")  # 2.3 writes in another order
    state = {f"{n}.weight": torch.randn(300, 100) for n in range(20)}
    killed = subprocess.run([sys.executable, "-c", KILLED, save(state), tmp_path / "killed.pt"])
    assert killed.returncode == -signal.SIGKILL
    result = trainvet.extract(tmp_path / "killed.pt", out)
    assert (len(result.saved), len(result.lost), result.checksums) == (8, 12, 8)
    assert bits(load_file(out)) == bits(dict(list(state.items())[:8]))


def test_every_kind_of_tensor_is_written_with_its_values(save, out):
    pytest.importorskip("torch", minversion="2.8")  # for float4
    base = torch.randn(6, 5)
    names = "float64 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int8 uint16 bool complex64"
    tensors = {name: (base * 9).abs().to(getattr(torch, name)) for name in names.split()}
    tensors |= {
        "float4": torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "tied": base,
        "tied again": base,
        "transposed": base.t(),
        "rows": base[2:4],
        "scattered": base[::2, 1],
        "expanded": base[0].expand(3, 5),
        "scalar": base[1, 1],
        "empty": base[:0],
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "sparse": base.relu().to_sparse(),
        "quantized": torch.quantize_per_tensor(base, 0.1, 3, torch.qint8),
    }
    result = trainvet.extract(save(tensors), out)
    assert found(result) == [("note", "converted", None)] * 2 and result.lost == ()
    tensors["conjugate"] = tensors["conjugate"].resolve_conj()
    tensors["sparse"], tensors["quantized"] = base.relu(), tensors["quantized"].dequantize()
    assert bits(load_file(out)) == bits(tensors)


def test_what_cannot_be_written_is_said(save, out):
    tensors = {
        "fine": torch.ones(1),
        "wide": torch.ones(1, dtype=torch.complex128),
        "meta": torch.ones(1, device="meta"),
        "terabytes": torch.ones(1).expand(2**20, 2**20),
    }
    result = trainvet.extract(save(tensors), out)
    assert found(result) == [("warning", "not-saved", (name,)) for name in list(tensors)[1:]]
    assert list(load_file(out)) == ["fine"] and len(result.to_dict()["lost"]) == 3


@pytest.mark.parametrize("taken", [slice(None), slice(5)], ids=["whole", "a slice"])
def test_a_tensor_that_fails_its_checksum_is_left_out(taken, tmp_path, out):
    data = saved({"bad": torch.full((9,), 7.0)[taken], "good": torch.ones(9)})
    (tmp_path / "file").write_bytes(data.replace(np.float32(7).tobytes(), bytes(4), 1))
    result = trainvet.extract(tmp_path / "file", out)
    assert found(result) == [("error", "checksum", ("bad",))]
    assert bits(load_file(out)) == bits({"good": torch.ones(9)})


def test_root_gives_a_state_dict_that_loads(save, out):
    model, other = (torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.LayerNorm(2)) for _ in "ab")
    state = model.state_dict()
    path = save({"a/b": [{"best": state}], "model": state, "rng": torch.ones(1)})
    for root in ("model", "a\\/b/0/best/"):
        trainvet.extract(path, out, root=root)
        other.load_state_dict(load_file(out))
        assert bits(other.state_dict()) == bits(state)
    trainvet.extract(save(model, "whole.pt"), out, root="/")
    assert bits(load_file(out)) == bits(state)
    chosen = trainvet.extract(path, out, only=["model/*.bias", "rng"])
    assert chosen.names == ("model/0.bias", "model/1.bias", "rng")
    assert trainvet.extract(path, out, root="rng").names == ("tensor",)


KEYS = st.sampled_from([1, "1", "1#2", "a", "a/a", "a\\/a", "__metadata__", "\ud800", None])


@settings(max_examples=40)
@given(
    st.recursive(st.just(0), lambda inner: st.dictionaries(KEYS, inner, min_size=1), max_leaves=12)
)
def test_no_two_tensors_get_one_name(tmp_path_factory, layout):
    made = []

    def filled(node):
        if isinstance(node, dict):
            return {key: filled(child) for key, child in node.items()}
        made.append(np.array([len(made)]))
        return made[-1]

    out = tmp_path_factory.getbasetemp() / "names.safetensors"
    names = trainvet.extract(filled(layout), out).names
    assert [load_file(out)[name].item() for name in names] == list(range(len(made)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"root": "modle"}, "It has model, epoch"),
        ({"root": "epoch"}, "no tensors below epoch"),
        ({"only": ["model", "w"]}, "look like model/w"),
        ({"only": "*/meta"}, "no tensor that can be saved"),
    ],
)
def test_a_choice_of_nothing_leaves_the_output_alone(options, message, save, out):
    path = save({"model": {"w": torch.ones(1), "meta": torch.ones(1, device="meta")}, "epoch": 1})
    out.write_bytes(b"earlier")
    with pytest.raises(trainvet.TrainvetError, match=message):
        trainvet.extract(path, out, **options)
    assert out.read_bytes() == b"earlier" and len(os.listdir(out.parent)) == 2


def test_the_input_is_never_written_over(tmp_path):
    data, model = safetensors_bytes(weights()), tmp_path / "model.safetensors"
    model.write_bytes(data)
    (tmp_path / "soft.safetensors").symlink_to(model)
    (tmp_path / "hard.safetensors").hardlink_to(model)
    for source in (model, tmp_path):
        for name in ("model", "soft", "hard"):
            with pytest.raises(trainvet.TrainvetError, match="never writes over"):
                trainvet.extract(source, tmp_path / f"{name}.safetensors", only="a.*")
    with pytest.raises(trainvet.TrainvetError, match=r"ends in \.safetensors"):
        trainvet.extract(model, tmp_path / "best.pt")
    (tmp_path / "cut.safetensors").write_bytes(data[:20])
    shards = {"a.weight": "model.safetensors", "x": "cut.safetensors"}
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(trainvet.TrainvetError, match="never writes over"):
        trainvet.extract(tmp_path / "index.json", tmp_path / "cut.safetensors")
    assert model.read_bytes() == data


@pytest.mark.parametrize("event", [KeyboardInterrupt, trainvet.TrainvetError])
def test_an_interruption_or_a_changing_input_leaves_nothing(event, save, out):
    path = save([torch.ones(10), torch.ones(20)])

    def meanwhile(done, total):
        if event is KeyboardInterrupt:
            raise event
        save([torch.zeros(10), torch.zeros(200)])

    with pytest.raises(event):
        trainvet.extract(path, out, progress=meanwhile)
    assert os.listdir(out.parent) == [path.name]


def test_no_changed_byte_is_extracted_unnoticed(tmp_path, out):
    tensors = {"a": torch.arange(4.0), "b": torch.arange(6).view(2, 3).t()}
    data = saved(tensors)
    for place in range(0, len(data), 5):
        changed = bytearray(data)
        changed[place] ^= 1 << place % 8
        (tmp_path / "file").write_bytes(changed)
        with contextlib.suppress(trainvet.TrainvetError):
            result = trainvet.extract(tmp_path / "file", out)
            assert alarms(result) or bits(load_file(out)) == bits(tensors), place


@linux_only
def test_memory_stays_flat(save, out):
    path = save([torch.zeros(40_000_000)])
    assert peak_megabytes("extract", path, "-o", out) < 60
    assert out.stat().st_size > 160_000_000


@pytest.mark.parametrize("zeros_from", [2000, 4000], ids=["inside a storage", "after it"])
def test_a_legacy_tensor_that_runs_into_a_crashs_zeros_is_not_rescued(zeros_from, tmp_path, out):
    tensors = {str(n): torch.full((1000,), n + 1.0) for n in range(4)}
    data = WRITERS["legacy"](tensors)
    second = len(data) - 3 * 4008 + 8
    (tmp_path / "file").write_bytes(data[: second + zeros_from].ljust(len(data), b"\0"))
    result = trainvet.extract(tmp_path / "file", out)
    assert len(result.names) == (2 if zeros_from == 4000 else 1)
    assert bits(load_file(out)) == bits({name: tensors[name] for name in result.names})


@pytest.mark.parametrize(("compress", "checksum"), [(gzip.compress, -6), (lzma.compress, -28)])
def test_a_compressions_failed_checksum_loses_no_data(compress, checksum, tmp_path, out):
    tensors = {"a": torch.arange(1000.0), "b": torch.ones(3)}
    data = bytearray(compress(safetensors_bytes(tensors)))
    data[checksum] ^= 1
    (tmp_path / "file").write_bytes(data)
    assert found(trainvet.extract(tmp_path / "file", out)) == [("error", "checksum", None)]
    assert bits(load_file(out)) == bits(tensors)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32])
def test_quantized_values_are_rounded_as_torch_rounds_them(dtype, save, out):
    values = torch.randn(50, 70, generator=torch.Generator().manual_seed(0))
    values *= 1e6 if dtype == torch.qint32 else 1
    scales, zeros = torch.linspace(0.01, 0.1, 50, dtype=torch.float64), torch.arange(50)
    tensors = {
        "tensor": torch.quantize_per_tensor(values, 0.03, 3, dtype),
        "channel": torch.quantize_per_channel(values, scales, zeros, 0, dtype),
        "float": torch.quantize_per_channel(values, scales.float(), zeros / 3, 0, torch.quint8),
    }
    trainvet.extract(save(tensors), out)
    ours = load_file(out)
    assert [name for name, t in tensors.items() if not t.dequantize().equal(ours[name])] == []
