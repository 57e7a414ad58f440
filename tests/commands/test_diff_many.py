"""`diff` and `extract` on many small tensors and on permuted ones: the results, and the reads."""

import io
import pickle
import zipfile

import fsspec
import pytest
import torch
from safetensors.torch import load_file, save_file

import trainvet
from trainvet.checkpoints import renames
from trainvet.contents import copying
from trainvet.sources.io import local, read_ahead, remote
from trainvet.sources.io.decoded import Inflated
from trainvet.stats import kernel
from trainvet.stats.pairs import tiles


def experts(count=600, name="experts", value=1.0):
    return {f"{name}.{n}.up.weight": torch.full((4, 8), value + n) for n in range(count)}


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def test_small_tensors_share_reads_and_calls_of_the_kernel(save, tmp_path, monkeypatch):
    a, b = experts(), experts()
    b["experts.7.up.weight"][0, 0] += 4
    b["experts.9.up.weight"][1] = torch.nan
    b["experts.11.up.weight"] = b["experts.11.up.weight"].bfloat16()
    a["experts.13.up.weight"] = torch.arange(32.0).view(8, 4).t()
    b["experts.13.up.weight"] = a["experts.13.up.weight"].contiguous()
    save_file(b, tmp_path / "b")
    file = save(a)
    reads = calls_of(monkeypatch, local.LocalFile, "_read_some")
    calls = calls_of(monkeypatch, kernel, "distances")
    result = trainvet.diff(file, tmp_path / "b")
    assert len(reads) < 40 and len(calls) == 3
    assert [(c.path[0], c.max_abs, c.non_finite) for c in result.changed] == [
        ("experts.9.up.weight", 0, 8),
        ("experts.7.up.weight", 4, 0),
    ]
    assert (result.identical, result.casts) == (597, (("experts.11.up.weight",),))
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    reads.clear()
    assert trainvet.extract(file, out := tmp_path / "out.safetensors").checksums >= 600
    assert len(reads) < 40
    assert all(torch.equal(a[name], tensor) for name, tensor in load_file(out).items())


def test_long_sections_share_one_screen():
    a = experts(90) | {f"old{n}x.bias": torch.ones(1) for n in range(40)}
    b = {name: tensor.half() for name, tensor in (experts(90, value=2.0)).items()}
    b |= {name: tensor.half() for name, tensor in experts(40, value=torch.nan).items()}
    result = trainvet.diff(a, b)
    assert len(result.to_text(width=100).splitlines()) < 45
    assert len(result.to_text(all=True).splitlines()) > 220


def test_unrelated_prefixes_are_not_tried_one_by_one(monkeypatch):
    a, b = ([f"{side}{n % 20}.w{n}" for n in range(200)] for side in "ab")
    counted = calls_of(monkeypatch, renames, "_count_matches")
    assert renames.find_rename(a, b) is None and not counted


@pytest.mark.parametrize("beside", [{}, {f"fc{n}.weight": torch.ones(1) for n in range(3)}])
@pytest.mark.parametrize("changed", [1, "1"])
def test_the_keys_1_and_quoted_1_are_both_compared(changed, beside, save):
    a = {1: torch.ones(2), "1": torch.zeros(2), **beside}
    b = dict(reversed((a | {changed: torch.full((2,), 5.0)}).items()))
    result = trainvet.diff(save(a, "a"), save(b, "b"))
    assert [change.path for change in result.changed] == [(changed,)]
    assert result.identical == len(a) - 1
    del b[changed]
    result = trainvet.diff(a, b)
    assert (result.only_a, result.changed) == (((changed,),), ())


def test_a_value_is_not_hidden_by_a_tensor_of_its_name_without_the_prefix():
    a = {f"module.{name}": tensor for name, tensor in experts(3).items()}
    result = trainvet.diff(a | {"experts.0.up.weight": 1}, experts(3) | {"epoch": 1})
    assert result.identical + len(result.values) + len(result.only_a) == 4


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_BYTES_PER_TILE", 1 << 12)
    monkeypatch.setattr(copying, "_BYTES_PER_TILE", 1 << 14)
    monkeypatch.setattr("trainvet.stats.reading.small_views.MAX_SIZE", 0)


VIEWS = {
    "transposed": lambda x: x.view(300, 200).t(),
    "tall": lambda x: x.view(3, -1).t(),
    "wide": lambda x: x.view(-1, 3).t(),
    "channels last": lambda x: x.view(5, 20, 20, 30).permute(0, 3, 1, 2),
    "reversed axes": lambda x: x.view(30, 40, 50).permute(2, 1, 0),
    "sliced and transposed": lambda x: x.view(300, 200)[7:, 3:190:2].t(),
    "expanded": lambda x: x[:3000].view(1, 50, 60).expand(9, 50, 60).transpose(1, 2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_any_order_in_many_tiles(view, dtype, small_tiles, save, tmp_path):
    a = VIEWS[view](torch.randn(60_000).to(dtype))
    b = a.contiguous()
    b.view(-1)[-2] += 64
    stored, rows, out = save(a, "a"), save(b, "b"), tmp_path / "out.safetensors"
    gap = float((a.to(torch.complex128) - b).abs().max())
    for pair in ((stored, rows), (rows, stored), (a, rows)):
        (change,) = trainvet.diff(*pair).changed
        first = b if pair[0] is rows else a
        expected = gap, gap / float(first.to(torch.complex128).norm())
        assert change[1:3] == pytest.approx(expected)
    assert not trainvet.diff(stored, a).differs
    for source in (stored, a):
        trainvet.extract(source, out)
        assert torch.equal(load_file(out)["tensor"], a)


def deflated(file):
    packed = io.BytesIO()
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    file.write_bytes(packed.getvalue())
    return file


@pytest.mark.parametrize("kind", ["compressed", "remote"])
def test_a_slow_source_is_read_once(kind, small_tiles, save, tmp_path, monkeypatch):
    values = torch.randn(400, 300).t()
    source, rows = save(values, "a"), save(values.contiguous(), "b")
    if kind == "compressed":
        source, calls = deflated(source), calls_of(monkeypatch, Inflated, "read_into")
    else:
        fsspec.filesystem("memory").pipe("/transposed.pt", source.read_bytes())
        monkeypatch.setattr(read_ahead, "_MAX_KEPT", 1)
        source, calls = (
            "memory://transposed.pt",
            calls_of(monkeypatch, remote.RemoteFile, "read_into"),
        )
    assert not trainvet.diff(source, rows).differs
    assert trainvet.extract(source, out := tmp_path / "out.safetensors").checksums
    assert torch.equal(load_file(out)["tensor"], values)
    assert sum(len(buffer) for _, buffer, _ in calls) < 2.5 * values.nbytes


def test_a_corrupt_copy_of_a_slow_source_is_noticed(small_tiles, save, tmp_path):
    data = bytearray(save([torch.randn(400, 300).t(), torch.ones(1)]).read_bytes())
    data[200_000] ^= 1
    fsspec.filesystem("memory").pipe("/corrupt.pt", bytes(data))
    result = trainvet.extract("memory://corrupt.pt", tmp_path / "out.safetensors")
    assert (result.lost, result.saved) == (((0,),), ((1,),))
