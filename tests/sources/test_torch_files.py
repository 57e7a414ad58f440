"""Files that torch wrote read back as the values that went in."""

import io
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import torch
from helpers import alarms, assert_stats, found
from hypothesis import given
from hypothesis import strategies as st

import trainvet
from trainvet.core.dtypes import DTYPES
from trainvet.sources.pickles import machine
from trainvet.stats.reading import batches, read_tasks, small_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NUMERIC = [
    getattr(torch, name)
    for name, dtype in DTYPES.items()
    if dtype.kind in ("float", "int", "bool", "complex")
    and dtype.values_per_element == 1
    and hasattr(torch, name)
]
WRITERS = {
    "zip": torch.save,
    "zip, protocol 4": lambda value, file: torch.save(value, file, pickle_protocol=4),
    "legacy": lambda value, file: torch.save(value, file, _use_new_zipfile_serialization=False),
    "pickle": pickle.dump,
    "live": None,
}


def written(value, writer, folder):
    if writer == "live":
        return value
    with open(folder / "file", "wb") as file:
        WRITERS[writer](value, file)
    return folder / "file"


def wide(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy()


def check(tensor, writer, folder, expected=None):
    expected = wide(tensor) if expected is None else expected
    source = written({"x": tensor}, writer, folder)
    result = trainvet.show(source)
    (entry,) = result.tensors
    assert (entry.path, entry.shape) == (("x",), tuple(tensor.shape))
    assert entry.dtype == str(tensor.dtype).removeprefix("torch.")
    assert_stats(entry.stats, expected)
    for finding in result.findings:
        assert finding.severity != "error"
        if finding.code in ("nan", "inf") and tensor.dim():
            hits = (
                np.isnan(expected)
                if finding.code == "nan"
                else np.isinf(expected) & ~np.isnan(expected)
            )
            assert finding.index == tuple(np.argwhere(hits)[0])
    if entry.measured.values is not None:
        np.testing.assert_array_equal(
            np.array(entry.measured.values, expected.dtype), expected.ravel()
        )
    if writer != "live":
        np.testing.assert_array_equal(
            trainvet.load(source)["x"].numpy().astype(expected.dtype), expected
        )
    assert str(result)
    return result


def random(shape, dtype, seed=0):
    if dtype in (torch.uint16, torch.uint32, torch.uint64):
        pytest.importorskip("torch", minversion="2.6")  # 2.3 cannot save these
    generator = torch.Generator().manual_seed(seed)
    kind = torch.complex64 if dtype.is_complex else torch.float32
    values = torch.randn(shape, generator=generator, dtype=kind) * 20
    if dtype == torch.bool:
        return values > 0
    return (values if dtype.is_signed else values.abs()).to(dtype)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_every_dtype(dtype, writer, tmp_path):
    for shape in ((), (0, 3), (1,), (5, 7)):
        check(random(shape, dtype), writer, tmp_path)


@st.composite
def views(draw):
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int16, torch.complex64]))
    shape = draw(st.lists(st.integers(1, 7), max_size=4))
    tensor = random(shape, dtype, draw(st.integers(0, 99)))
    if dtype != torch.int16:
        for fault in draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=4)):
            tensor.view(-1)[draw(st.integers(0, tensor.numel() - 1))] = fault
    for step in draw(
        st.lists(st.sampled_from(["permute", "slice", "expand", "unfold", "flag"]), max_size=4)
    ):
        if step == "expand":
            tensor = tensor.unsqueeze(0).expand(draw(st.integers(1, 3)), *tensor.shape)
        elif step == "flag":
            tensor = (
                tensor.conj() if tensor.is_complex() and draw(st.booleans()) else tensor._neg_view()
            )
        elif step == "permute":
            tensor = tensor.permute(draw(st.permutations(range(tensor.dim()))))
        elif tensor.dim():
            axis = draw(st.integers(0, tensor.dim() - 1))
            start, stride = draw(st.integers(0, tensor.shape[axis] - 1)), draw(st.integers(1, 3))
            if step == "unfold":
                tensor = tensor.unfold(axis, start + 1, stride)
            else:
                tensor = tensor[(slice(None),) * axis + (slice(start, None, stride),)]
    return tensor


@given(tensor=views(), writer=st.sampled_from(list(WRITERS)), in_pieces=st.booleans())
def test_any_view(tensor, writer, in_pieces, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if in_pieces:  # as a huge tensor is read
            patch.setattr("trainvet.stats.reading.batches.MAX_SIZE", 0)
            patch.setattr(read_tasks, "BYTES_PER_TASK", 48)
            patch.setattr(read_tasks, "ELEMENTS_PER_ARRAY", 5)
            patch.setattr(read_tasks, "_ELEMENTS_PER_DEVICE_COPY", 5)
            patch.setattr("trainvet.stats.reading.elements.ELEMENTS_PER_ARRAY", 3)
            patch.setattr("trainvet.core.tensor_data.gather._BYTES_PER_PIECE", 20)
        check(tensor, writer, tmp_path_factory.mktemp("view"))


def sparse_cases():
    dense = random((4, 6), torch.float32) * (random((4, 6), torch.float32, 1) > 5)
    dense[2, 3], dense[1, 5] = np.nan, np.inf
    batched = torch.stack([dense, dense.flip(0)])
    yield "coo", dense.to_sparse()
    yield "hybrid", batched.to_sparse(2)
    yield (
        "repeated",
        torch.sparse_coo_tensor([[2, 0, 2, 1, 1], [1, 0, 1, 1, 1]], [1.0, 2, 3, 4, -4], (3, 9)),
    )
    yield "repeated bool", torch.sparse_coo_tensor([[2, 2]], [True, True], (30,))
    yield "empty", torch.sparse_coo_tensor(torch.empty(2, 0), [], (3, 4))
    yield "bfloat16", dense.bfloat16().to_sparse()
    yield "complex", random((3, 3), torch.complex64).to_sparse()
    yield "csr", dense.to_sparse_csr()
    yield "csc", dense.to_sparse_csc()
    yield "bsr", dense.to_sparse_bsr((2, 3))
    yield "bsc", dense.to_sparse_bsc((2, 2))
    yield "batched csr", batched.to_sparse_csr()
    yield "hybrid csc", batched.permute(1, 2, 0).to_sparse_csc(dense_dim=1)


with warnings.catch_warnings(action="ignore"):
    SPARSE = dict(sparse_cases())


@pytest.mark.parametrize("writer", ["zip", "legacy", "live"])
@pytest.mark.parametrize("chunk", [2, 1000])
@pytest.mark.parametrize("case", SPARSE)
def test_sparse(case, chunk, writer, tmp_path, monkeypatch):
    monkeypatch.setattr("trainvet.core.tensor_data.sparse._CHUNK", chunk)
    monkeypatch.setattr("trainvet.core.tensor_data.sparse._ENTRIES_PER_MERGE", chunk)
    check(SPARSE[case], writer, tmp_path)


def test_a_huge_sparse_tensor_is_not_made_dense(save):
    tensor = torch.sparse_coo_tensor([[5], [10**9 - 1]], [3.0], (10**9, 10**9))
    stats = trainvet.show(save(tensor)).tensors[0].stats
    assert (stats.zeros, stats.max, stats.mean) == (10**18 - 1, 3, pytest.approx(3e-18))


def test_sparse_indices_out_of_range_spoil_only_that_tensor(save):
    bad = torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False)
    result = trainvet.show(save({"bad": bad, "good": torch.ones(2)}))
    assert found(result) == [("error", "unreadable", ("bad",))]
    assert result.tensors[1].stats.mean == 1


@pytest.mark.parametrize("writer", ["zip", "legacy", "live"])
@pytest.mark.parametrize("name", ["qint8", "quint8", "qint32", "quint4x2", "quint2x4"])
def test_quantized(name, writer, tmp_path):
    values, dtype = random((4, 8), torch.float32) / 40, getattr(torch, name)
    check(torch.quantize_per_tensor(values, 0.1, 2, dtype), writer, tmp_path)
    if "x" not in name:
        check(torch.quantize_per_tensor(values, 0.1, 2, dtype).t()[1:], writer, tmp_path)
        scales, zeros = torch.rand(8) + 0.01, torch.arange(8)
        check(torch.quantize_per_channel(values, scales, zeros, 1, dtype), writer, tmp_path)


def test_packed_float4(save):
    pytest.importorskip("torch", minversion="2.8")  # for the dtype
    tensor = torch.tensor([0x21, 0xF7], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    for source in (save(tensor), tensor):
        (entry,) = trainvet.show(source).tensors
        assert entry.shape == (2,)
        assert_stats(entry.stats, [0.5, 1, 6, -6])


def test_tensors_without_numbers_are_skipped_and_not_faults(save):
    value = {
        "meta": torch.empty(10**6, 10**6, device="meta"),
        "bits": torch.zeros(20, dtype=torch.uint8).view(torch.bits8),
        "lazy": torch.nn.UninitializedParameter(),
    }
    for source in (save(value), value):
        result = trainvet.show(source)
        assert not alarms(result)
        assert [t.stats for t in result.tensors] == [None] * 3
        assert (result.tensors[0].shape, result.tensors[0].device) == ((10**6, 10**6), "meta")
        assert len([entry for entry in result.skipped if entry.check == "values"]) == 3


@pytest.mark.parametrize("device", ["cuda:1", "mps"])
def test_the_saved_device_is_shown_without_having_it(device, save, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    result = trainvet.show(save(torch.arange(20.0)))
    assert (result.tensors[0].device, result.tensors[0].stats.max) == (device, 19)
    assert device in result.to_text(width=80)


def test_a_shared_tensor_has_two_entries_and_is_read_once(save, monkeypatch):
    tied = torch.randn(40)
    path = save({"a": tied, "b": tied.detach(), "as_int": tied.view(40)[5:]})
    read = []
    monkeypatch.setattr(
        small_tensors, "batches_for", lambda w: read.extend(w.layouts) or batches.batches_for(w)
    )
    result = trainvet.show(path)
    assert [t.to_dict().get("same_as") for t in result.tensors] == [None, ["a"], None]
    assert result.tensors[0].stats == result.tensors[1].stats
    assert len(read) == 2


def test_four_bytes_expanded_to_a_trillion(save):
    stats = trainvet.show(save(torch.tensor([2.0]).expand(2**40))).tensors[0].stats
    assert (stats.mean, stats.std) == (2, 0)


class Tagged(torch.Tensor):
    pass


def test_parameters_buffers_subclasses_and_storages(save):
    pytest.importorskip("torch", minversion="2.5")  # for nn.Buffer
    noted = torch.ones(2)
    noted.note = "hello"
    holder = torch.ones(3).as_subclass(Tagged)
    holder.scales = torch.tensor([np.nan])
    value = [
        torch.nn.Parameter(torch.ones(2)),
        torch.nn.Buffer(torch.ones(2)),
        noted,
        torch.ones(2).as_subclass(Tagged),
        holder,
    ]
    result = trainvet.show(save([*value, torch.ones(2).storage()]))
    paths = [(0,), (1,), (2,), (3,), (4, "data"), (4, "scales"), (5,)]
    assert [t.path for t in result.tensors] == paths
    assert [t.stats.mean for t in result.tensors] == [1, 1, 1, 1, 1, None, 1]


def rezipped(path, compression=zipfile.ZIP_STORED, change=lambda name, data: data):
    original = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name in original.namelist():
            data = change(name.partition("/")[2], original.read(name))
            if data is not None:
                archive.writestr(name, data)
    return path


def test_a_deflated_copy(save):
    tensor = torch.randn(3000, 1500).round()
    tensor[2900, 7] = np.nan
    path = rezipped(save({"x": tensor.t(), "y": tensor[::900, ::7]}), zipfile.ZIP_DEFLATED)
    result = trainvet.show(path)
    assert_stats(result.tensors[0].stats, tensor)
    assert_stats(result.tensors[1].stats, tensor[::900, ::7])
    assert [f.index for f in result.findings] == [(7, 2900)]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.uint16, torch.complex64, torch.complex32], ids=str
)
def test_big_endian(dtype, save):
    tensor = random((3, 4), dtype)
    part = f"u{dtype.itemsize // (2 if dtype.is_complex else 1)}"

    def swap(name, data):
        return {
            "byteorder": b"big",
            "data/0": np.frombuffer(data[: len(data) // 8 * 8], part).byteswap().tobytes(),
        }.get(name, data)

    loaded = trainvet.load(rezipped(save(tensor), change=swap))
    np.testing.assert_array_equal(loaded.numpy(), wide(tensor))


def test_a_missing_storage_is_named_and_the_rest_is_read(save):
    path = save({"a": torch.ones(3), "b": torch.ones(4)})
    result = trainvet.show(
        rezipped(path, change=lambda name, data: None if name == "data/1" else data)
    )
    assert found(result) == [("error", "truncated", None), ("error", "truncated", ("b",))]
    assert [(t.shape, bool(t.stats)) for t in result.tensors] == [((3,), True), ((4,), False)]


def test_results_do_not_depend_on_the_thread_count(save, monkeypatch):
    value = {"huge": 1e6 + torch.randn(12_000_000), "half": torch.randn(3000, 3000).half().t()}
    value["half"][2999, 5] = value["half"][4, 2998] = np.nan
    path, documents = save(value), []
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("TRAINVET_THREADS", threads)
        result = trainvet.show(path)
        documents.append(result.to_dict())
    assert documents[0] == documents[1] == documents[2]
    assert [(f.code, f.index) for f in result.findings] == [("nan", (4, 2998))]
    assert_stats(result.tensors[0].stats, value["huge"])


@pytest.mark.parametrize("device", ["cpu", "mps", "cuda:3"])
def test_tensors_are_read_alike_in_c_and_in_python(device, tmp_path, monkeypatch):
    monkeypatch.setattr(
        torch.serialization,
        "location_tag",
        lambda storage: device if device == "cpu" else "".join(device),
    )
    shapes = [(), (75,), (77, 74), (1, 70_000, 1), (2, 3, 41, 2), (1,) * 9, (0, 300)]
    value = [random(shape, torch.float32, n) for n in range(12) for shape in shapes]
    value += [
        value[-5].t()[9:],
        value[-4][0, 66_000:],
        torch.nn.Parameter(value[-6]),
        value[-3].clone().requires_grad_(),
    ]
    path = written(value, "zip", tmp_path)
    quick = trainvet.show(path)
    monkeypatch.setattr(machine, "_native", None)
    assert quick.to_dict() == trainvet.show(path).to_dict()
    for entry, tensor in zip(quick.tensors, value, strict=True):
        assert_stats(entry.stats, tensor.detach())


@pytest.mark.parametrize("make", [torch.clone, torch.nn.Parameter, lambda t: t.as_subclass(Tagged)])
def test_arrays_among_a_tensors_attributes_are_checked(make, save):
    tensor = make(torch.ones(3))
    tensor.extra = {"deep": [torch.tensor([np.nan])]}
    result = trainvet.show(save({"t": tensor}))
    assert found(result)[0] == ("warning", "nan", ("t", "extra", "deep", 0))
    assert (result.tensors[0].path, result.tensors[0].stats.mean) == (("t", "data"), 1)


def test_a_view_that_is_too_much_work_is_skipped_alone(save):
    result = trainvet.show(
        save({"windows": torch.ones(10**6).unfold(0, 10**4, 1), "ok": torch.ones(2)})
    )
    assert [bool(t.stats) for t in result.tensors] == [False, True]
    assert "TRAINVET_MAX_WORK" in result.skipped[0].reason
