"""The C kernel, on every instruction set that this machine has, and the NumPy fallback."""

import subprocess
import sys
import zlib
from functools import reduce

import ml_dtypes
import numpy as np
import pytest
from helpers import ROOT, assert_stats
from hypothesis import given
from hypothesis import strategies as st

from trainvet.core.dtypes import DTYPES, byte_table
from trainvet.stats import kernel, numpy_kernel
from trainvet.stats.field_stats import Stats
from trainvet.stats.summary import SAMPLE_SIZE, Summary

c_kernel = pytest.importorskip("trainvet.stats._kernel")
BACKENDS = [*c_kernel.instruction_sets(), "numpy"]
NAMES = [name for name, dtype in DTYPES.items() if kernel.reads_directly(dtype)]


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def summarize(backend, name, *buffers):
    if backend == "numpy":
        accumulator = numpy_kernel.Accumulator(name)
    else:
        accumulator = c_kernel.Accumulator(name, byte_table(name), backend)
    for buffer in buffers:
        accumulator.update(buffer)
    return Summary(*accumulator.result())


def check(values):
    for backend in BACKENDS:
        summary = summarize(backend, values.dtype.name, values.tobytes())
        assert_stats(Stats.of(summary), values)
        with np.errstate(invalid="ignore"):
            assert summary.negative_inf == (values.astype(np.float64) == -np.inf).sum()


@given(
    name=st.sampled_from(NAMES),
    patterns=st.lists(st.binary(min_size=8, max_size=8), min_size=1, max_size=6),
    size=st.sampled_from([1, 2, 31, 32, 33, 64, 65, 1000, 8191, 8192, 8193, 40_001]),
    seed=st.integers(0, 2**32 - 1),
)
def test_a_few_arbitrary_bit_patterns_in_any_order(name, patterns, size, seed):
    dtype = numpy_type(name)
    choices = np.frombuffer(b"".join(p[-dtype.itemsize :] for p in patterns), f"u{dtype.itemsize}")
    bits = np.random.default_rng(seed).choice(choices, size)
    check(bits != 0 if name == "bool" else bits.view(dtype))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "bool"])
def test_random_bits(name):
    dtype = numpy_type(name)
    check(np.frombuffer(np.random.default_rng(0).bytes(70_001 * dtype.itemsize), dtype))


@pytest.mark.parametrize(
    "name", [n for n in NAMES if n.startswith(("float8", "float16", "bfloat"))]
)
def test_every_value_decodes_exactly(name):
    dtype = numpy_type(name)
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        finite = values[np.isfinite(values.astype(np.float64))]
    for backend in BACKENDS:
        for start in range(0, len(finite), 1000):
            part = finite[start : start + 1000]
            sample = np.frombuffer(summarize(backend, name, part.tobytes()).sample)
            np.testing.assert_array_equal(sample, part.astype(np.float64))
    check(values)


def noise(size=300_000):
    return np.random.default_rng(1).standard_normal(size)


HARD = {
    "large mean, float32": (1e6 + 0.1 * noise()).astype("f4"),
    "large mean, float64": 1e6 + 0.1 * noise(),
    "mean 1e15": 1e15 + (noise() > 0),
    "outlier first": np.r_[1e12, 1 + 1e-3 * noise()],
    "low outlier first": np.r_[-1e30, noise()].astype("f4"),
    "near the largest": 1.7e308 - 1e300 * abs(noise()),
    "both extremes": np.tile([sys.float_info.max, -sys.float_info.max], 5000),
    "near the smallest": 1e-307 * noise(),
    "subnormal": 5e-324 * np.arange(20_000),
    "zeros, then tiny": np.r_[np.zeros(20_000), 1e-300 * noise(100)],
    "tiny, then huge": np.r_[1e-300 * noise(20_000), 1e300 * noise(20_000)],
    "float16 sum overflows": np.full(100_000, 60_000, "f2"),
    "float16, one step apart": np.r_[np.full(8190, 2046), 2047].astype("f2"),
    "int64 extremes": np.array([2**63 - 1, -(2**63), 0] * 50),
    "uint16 extremes": np.array([65535] * 8191 + [0], "u2"),
    "constant": np.full(50_000, 0.1, "f4"),
    "all negative": -1 - abs(noise(100)).astype("f4"),
    "signed zeros": np.array([0.0, -0.0] * 40, "f4"),
    "nearly all NaN": np.where(abs(noise()) > 3.8, noise(), np.nan).astype("f2"),
    "all Inf": np.array([np.inf, -np.inf] * 100),
}


@pytest.mark.parametrize("case", HARD)
def test_numerically_hard_data(case):
    check(HARD[case])


@given(case=st.sampled_from(list(HARD)), cuts=st.lists(st.floats(0, 1), max_size=5))
def test_summaries_of_parts_merge_into_that_of_the_whole(case, cuts):
    values = HARD[case]
    parts = np.split(values, sorted(int(cut * len(values)) for cut in cuts))
    summaries = [summarize(BACKENDS[0], values.dtype.name, part.tobytes()) for part in parts]
    merged = reduce(Summary.merge, summaries)
    assert_stats(Stats.of(merged), values)
    assert len(merged.sample) <= 8 * (SAMPLE_SIZE + len(parts))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_sample_sees_every_channel_of_interleaved_data(backend):
    pixels = np.tile(np.array([0, 1, 2, 3], "u1"), 1 << 18)
    sample = np.frombuffer(summarize(backend, "uint8", pixels).sample)
    assert np.bincount(sample.astype(int)) / len(sample) == pytest.approx([0.25] * 4, abs=0.06)


@pytest.mark.parametrize("histogram", [c_kernel.histogram, numpy_kernel.histogram])
def test_histogram(histogram):
    values = noise(1000)
    counts = histogram(values.tobytes(), values.min(), values.max(), 8)
    assert list(counts) == np.histogram(values, 8)[0].tolist()
    extremes = np.array([-1.7e308, 0, 1.7e308])
    assert histogram(extremes.tobytes(), -1.7e308, 1.7e308, 4) == (1, 0, 1, 1)


@given(start=st.integers(0, 40), size=st.integers(16_000, 17_000), crc=st.integers(0, 2**32 - 1))
def test_the_checksum_is_that_of_zlib(start, size, crc):
    block = memoryview(np.random.default_rng(size).bytes(start + size))[start:]
    assert kernel.crc32(block, crc) == zlib.crc32(block, crc)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["float64", "float32", "float16", "bfloat16", "float8_e5m2"])
def test_the_first_nan_and_inf_are_counted_over_all_parts(backend, name):
    values = np.ones(50_000, numpy_type(name))
    values[[9001, 9002, 49_999]], values[[40_000, 40_130]] = np.nan, -np.inf
    kind = numpy_kernel.Accumulator if backend == "numpy" else c_kernel.Accumulator
    accumulator = kind(name, byte_table(name), *([] if backend == "numpy" else [backend]))
    for part in np.split(values, [77, 9002]):
        accumulator.update(part.tobytes())
    assert accumulator.firsts() == (9001, 40_000)


def test_an_unaligned_buffer():
    values = noise(20_000)
    shifted = memoryview(b"x" + values.tobytes())[1:]
    assert_stats(Stats.of(summarize(BACKENDS[-2], "float64", shifted)), values)


def test_misuse_is_an_error_and_no_crash():
    with pytest.raises(ValueError, match="whole number"):
        summarize("baseline", "float32", b"abc")
    with pytest.raises(ValueError, match="no loop"):
        c_kernel.Accumulator("complex64", b"")
    with pytest.raises(RuntimeError, match="not set up"):
        c_kernel.Accumulator.__new__(c_kernel.Accumulator).update(b"")


def test_the_program_works_where_the_kernel_was_not_built():
    program = "import sys; sys.modules['trainvet.stats._kernel'] = None;"
    program += "from trainvet.cli.main import run; run()"

    def output(*arguments):
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout

    assert "NumPy kernel" in output("--version")
    assert "1 NaN in 16 values (6.25%), first at [5]" in output("show", "examples/checkpoint.pt")
