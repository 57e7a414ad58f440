"""The C that compares pairs, against its twin in NumPy and against torch's casts."""

from array import array
from itertools import product

import numpy as np
import pytest
import torch

from trainvet.core.dtypes import DTYPES
from trainvet.stats import _kernel
from trainvet.stats.pairs import buffers, casts
from trainvet.stats.pairs.difference import (
    FLAGS,
    NEEDS_NUMPY,
    Difference,
    DifferenceTable,
    Tolerance,
)
from trainvet.stats.pairs.numpy_difference import compare_raw

FLOATS = ["float64", *casts.PRECISIONS]
INTEGERS = [name for name, dtype in DTYPES.items() if dtype.kind in ("int", "bool")]


def raw(tensor):
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    return dtype, tensor.view(torch.uint8).numpy().view(dtype.raw_dtype)


def in_c(a, b, tolerance, instructions=None):
    """The data starts at an odd address."""
    data = [b"x" + values.tobytes() for _, values in (a, b)]
    formats, pair = buffers._formats(a[0].name, b[0].name), array("q", [1, 1, len(a[1])])
    return array("d", _kernel.distances(*data, pair, *formats, *tolerance, instructions))


def check(a, b, tolerance=Tolerance()):  # noqa: B008
    twin = compare_raw((a[0], b[0]), a[1], b[1], tolerance)
    for instructions in _kernel.instruction_sets():
        row = in_c(a, b, tolerance, instructions)
        assert row[FLAGS] != NEEDS_NUMPY
        found = Difference.of(row)
        assert (found.rel_l2, found.cosine) == pytest.approx((twin.rel_l2, twin.cosine), 1e-9)
        assert row[4:8] == twin.row()[4:8]
    return twin


@pytest.mark.parametrize("name", FLOATS + INTEGERS)
def test_any_bits_of_any_dtype(name):
    random, dtype = np.random.default_rng(0), DTYPES[name]
    a, b = (np.frombuffer(random.bytes(2077 * dtype.size), dtype.raw_dtype) for _ in "ab")
    if dtype.size == 8:
        a, b = (random.uniform(0, 1e9, 2077).astype(dtype.raw_dtype) for _ in "ab")
    assert check((dtype, a), (dtype, b)).differs
    assert not check((dtype, a), (dtype, a)).differs
    check((dtype, a), raw(torch.randn(2077)))


@pytest.mark.parametrize("name", FLOATS[:4])
def test_nan_inf_and_tolerances(name):
    special = torch.tensor(list(product([1, torch.nan, torch.inf, -torch.inf], repeat=2)))
    a, b = (torch.cat([side, torch.ones(1100), side[:-1]]) for side in special.T)
    found = check(raw(a.to(getattr(torch, name))), raw(b))
    assert (found.finite, found.non_finite) == (1102, 24)
    a, b = raw(torch.tensor([8.0, 2.0]).to(getattr(torch, name))), raw(torch.tensor([10.0, 1.0]))
    cases = (0, 2), (0, 1.99), (1, 0), (0.99, 0), (0.5, 0.5)
    assert [check(a, b, Tolerance(*case)).differs for case in cases] == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("source", FLOATS[:4])
def test_casts_with_ties_and_subnormals(source):
    torch.manual_seed(0)
    steps = torch.arange(4096, dtype=torch.float64) / 4096 + 1
    values = torch.cat([steps, -steps * 2**-17, steps * 2**-8, steps * 2**-130, steps + 2**-40])
    values = values.to(getattr(torch, source))
    for target in (name for name in FLOATS if casts.can_be_cast(DTYPES[source], DTYPES[name])):
        rounded = raw(values.to(getattr(torch, target)))
        assert check(raw(values), rounded).is_cast and check(rounded, raw(values)).is_cast
        rounded[1].view(f"u{rounded[0].size}")[4000] ^= 1
        assert not check(raw(values), rounded).is_cast


@pytest.mark.parametrize("value", [1e300, 1e-300, 2**60])
def test_what_float64_cannot_square_is_left_to_numpy(value):
    values = raw(torch.from_numpy(np.array([0, value])))
    assert in_c(values, values, Tolerance())[FLAGS] == NEEDS_NUMPY


@pytest.mark.parametrize("pair", [(-1, 0, 1), (0, 9, 0), (0, 5, 1), (0, 0, -1), (0, 0, 2**62)])
def test_a_pair_outside_its_buffers_is_refused(pair):
    formats = buffers._formats("float32", "float32")
    with pytest.raises(ValueError, match="outside"):
        _kernel.distances(bytes(8), bytes(8), array("q", pair), *formats, 0, 0)


@pytest.mark.parametrize("scale", [1, 1e300, 1e-300])
def test_parts_of_any_magnitude_add_up(scale):
    table, types = DifferenceTable(3), (DTYPES["float64"],) * 2
    for number, values in enumerate([(0, 0), (3, 3), (4, 0)]):
        a, b = (np.array([value * scale], float) for value in values)
        table[number] = compare_raw(types, a, b, Tolerance())
    total = table.total()
    assert (total.rel_l2, total.cosine, total.finite) == pytest.approx((0.8, 0.6, 3))
    assert total.differs and total.max_abs == 4 * scale
