"""Small tensors in batches give what each gives when it is read alone."""

import pickle
import zlib
from functools import reduce

import numpy as np
import pytest

from trainvet.core import limits
from trainvet.core.dtypes import DTYPES, byte_table
from trainvet.core.storage import Memory, Storage, Window
from trainvet.core.tensor import META, Tensor
from trainvet.core.tensor_data.strided import view
from trainvet.stats import kernel, numpy_kernel, rows
from trainvet.stats.measure import measure, unmeasured
from trainvet.stats.reading import batches
from trainvet.stats.reading.checksums import BAD_CHECKSUM
from trainvet.stats.summary import Summary

c_kernel = pytest.importorskip("trainvet.stats._kernel")
NAMES = [name for name, dtype in DTYPES.items() if kernel.reads_directly(dtype)]
SHAPES = [(), (2, 3), (1, 8), (5, 2, 7), (3000,)]


def tensor(storage, name, shape, offset=0, is_transposed=False):
    strides = np.empty(shape, f"V{DTYPES[name].size}", "F" if is_transposed else "C").strides
    data = view(storage, DTYPES[name], shape, offset=offset, strides=strides)
    return Tensor(DTYPES[name], shape, "cpu", data)


def of_array(values):
    return tensor(Storage(Memory(values.tobytes())), values.dtype.name, values.shape)


def mixed_bytes(size):
    """In every float dtype, they hold NaN and finite values, and in most also Inf."""
    rng = np.random.default_rng(0)
    specials = [bytes(6) + b"\xf0\x7f", b"\0\0\x80\xff" * 2, b"\0\x7c\x80\x7f" * 2, b"\xff" * 8]
    choices = [*specials, bytes(8), *(rng.bytes(8) for _ in range(9))]
    return b"".join(choices[n] for n in rng.integers(len(choices), size=size // 8))


@pytest.fixture(scope="module")
def tensors():
    data = mixed_bytes(40_000)
    storage = Storage(Window(Memory(b"x" + data), 1, len(data)), zlib.crc32(data))
    every = [(name, shape) for name in NAMES for shape in SHAPES]
    views = [
        tensor(storage, name, shape, 24 * number, is_transposed)
        for number, (name, shape) in enumerate(every)
        for is_transposed in (False, True)
    ]
    others = [Tensor(DTYPES["float32"], (2,), "meta", META), tensor(storage, "complex64", (9,))]
    return [*views, *others, others[1]]


@pytest.mark.parametrize("backend", [c_kernel, numpy_kernel])
@pytest.mark.parametrize("sketches", [False, True])
def test_a_batch_gives_what_its_tensors_give_alone(tensors, backend, sketches, monkeypatch):
    monkeypatch.setattr(kernel, "_backend", backend)
    together = measure(tensors, sketches=sketches)
    monkeypatch.setattr(batches, "MAX_SIZE", 0)
    alone = measure(tensors, sketches=sketches)
    for ours, theirs in zip(together, alone, strict=True):
        if sketches:
            ours.histogram = theirs.histogram
        assert repr(ours) == repr(theirs)
    assert together.same_as == alone.same_as == unmeasured(tensors).same_as
    assert list(together.checksum_problems.values()) == [None]


@pytest.mark.parametrize("instruction_set", c_kernel.instruction_sets())
def test_the_rows_of_the_two_kernels_agree(instruction_set):
    data, dtypes = mixed_bytes(4000), [(name, byte_table(name)) for name in NAMES]
    spans = list(range(len(NAMES))), [1600] * len(NAMES), list(range(len(NAMES)))
    ours = c_kernel.summarize_spans(data, *spans, dtypes, None, instruction_set)
    twins = numpy_kernel.summarize_spans(data, *spans, dtypes, None)
    for number, (a, b) in enumerate(zip(*map(rows.ROW.iter_unpack, (ours, twins)), strict=True)):
        assert a[:10] + a[13:] == b[:10] + b[13:]
        a, b = rows.summary_in(ours, number), rows.summary_in(twins, number)
        assert (a.mean, a.std) == pytest.approx((b.mean, b.std), rel=1e-9)
    numbers = [0, 1, 2, 2, 10, 17]
    merged = Summary(*c_kernel.merge_rows(ours, numbers))
    assert merged == pytest.approx(Summary(*numpy_kernel.merge_rows(ours, numbers)))
    bins = ours, numbers, merged.min, (merged.max / 2 - merged.min / 2) / rows.BINS
    assert c_kernel.spread_rows(*bins) == pytest.approx(numpy_kernel.spread_rows(*bins))


def test_picking_and_merging_cover_rows_and_objects():
    arrays = [np.arange(4.0), np.ones(3), np.array([np.nan, 1]), np.array([np.inf, 7, 7j])]
    tensors = [*map(of_array, arrays), Tensor(DTYPES["float32"], (2,), "meta", META)]
    results = pickle.loads(pickle.dumps(measure([*tensors, tensors[2]])))
    assert (results.non_finite(), results.constant()) == ([2, 3, 5], [1, 3])
    assert (results.with_zeros(), results.absent, results.same_as) == ([0], {4: META}, {5: 2})
    assert (results.read_count, results.column("max")) == (5, [3, 1, 1, 7, 0, 1])
    assert (results.first_index(5, "nan"), results.values(5)[1]) == ((0,), 1)
    assert results.merged([4]) is None
    merged = results.merged(range(5))
    assert merged == pytest.approx(reduce(Summary.merge, map(results.summary, range(4))))
    assert sum(results.merged_histogram(range(5), merged)) == pytest.approx(merged.finite)


def test_many_tensors_take_few_reads_and_a_flipped_byte_fails_one(monkeypatch):
    data = bytearray(np.arange(30_000, dtype="f4").tobytes())
    file, reads = Memory(data), []
    starts = range(0, len(data), 40)
    storages = [Storage(Window(file, at, 40), zlib.crc32(data[at : at + 40])) for at in starts]
    data[12_345] ^= 1
    read = Memory.read_into
    monkeypatch.setattr(Memory, "read_into", lambda *args: reads.append(1) or read(*args))
    results = measure([tensor(storage, "float32", (8,), 4) for storage in storages[::-2]], storages)
    problems = {storage: why for storage, why in results.checksum_problems.items() if why}
    assert problems == {storages[12_345 // 40]: BAD_CHECKSUM}
    assert len(reads) <= 4
    assert results.column("max") == list(range(29_998, 0, -20))


def test_the_limit_on_work_drops_the_largest(monkeypatch):
    monkeypatch.setattr("trainvet.stats.measure.allowed_work", lambda storages: 100)
    results = measure([of_array(np.ones(size)) for size in (10, 3, 9, 2)])
    assert list(results.absent) == [0, 2]
    assert limits.WORK.variable in results.absent[0].reason
    assert results.column("finite") == [0, 3, 0, 2]


@pytest.mark.parametrize(
    "span", [(-1, 4, 0), (0, -4, 0), (8, 4, 0), (0, 3, 0), (0, 4, 1), (0, 4, -1), (2**62, 2**62, 0)]
)
def test_a_span_outside_its_block_is_an_error_and_no_crash(span):
    with pytest.raises(ValueError, match="inside the block"):
        c_kernel.summarize_spans(bytes(8), *([field] for field in span), [("float32", b"")], None)


def test_missing_spans_and_rows_are_errors():
    with pytest.raises(IndexError):
        c_kernel.summarize_spans(bytes(8), [], [], [0], [("float32", b"")], None)
    with pytest.raises(IndexError):
        c_kernel.merge_rows(bytes(rows.ROW.size), [1])
    with pytest.raises(IndexError):
        c_kernel.spread_rows(bytes(rows.ROW.size), [-1], 0, 1)
