"""The kernel in NumPy. It runs where the C was not built, and the C is tested against it."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from trainvet.core.dtypes import DTYPES, Array, widen
from trainvet.stats.rows import BINS, ROW, histogram_in, spread_bins, summary_in
from trainvet.stats.summary import SAMPLE_SIZE, Summary, exponent_of

if TYPE_CHECKING:
    from typing_extensions import Buffer

_BLOCK_SIZE = 1 << 15  # elements; their float64 copies stay in the cache


class Accumulator:
    def __init__(self, kind: str, table: bytes = b"") -> None:
        self._dtype = DTYPES[kind]
        self._summary, self._first_nan, self._first_inf = Summary(), 0, 0

    def update(self, buffer: Buffer) -> None:
        is_bool = self._dtype.kind == "bool"
        raw = np.frombuffer(memoryview(buffer), "u1" if is_bool else self._dtype.raw_dtype)
        for start in range(0, len(raw), _BLOCK_SIZE):
            block = raw[start : start + _BLOCK_SIZE]
            values = widen(self._dtype, block != 0 if is_bool else block)
            before, part = self._summary, _summarize(values)
            if part.nan and not before.nan:
                self._first_nan = before.total + int(np.isnan(values).argmax())
            if part.inf and not before.inf:
                self._first_inf = before.total + int(np.isinf(values).argmax())
            self._summary = before.merge(part)

    def firsts(self) -> tuple[int, int]:
        return self._first_nan, self._first_inf

    def result(self) -> Summary:
        return self._summary


def _summarize(values: Array) -> Summary:
    is_finite = np.isfinite(values)
    nan = inf = negative = 0
    if not is_finite.all():
        nan = int(np.count_nonzero(np.isnan(values)))
        inf = len(values) - int(np.count_nonzero(is_finite)) - nan
        negative = int(np.count_nonzero(values == -np.inf))
        values = values[is_finite]
    count = len(values)
    if count == 0:
        return Summary(nan=nan, inf=inf, negative_inf=negative)
    low, high = float(values.min()), float(values.max())
    unit = 2.0 ** -exponent_of(low, high)
    with np.errstate(under="ignore"):
        deviations = values * unit - low * unit
        offset = float(deviations.mean())
        deviations -= offset
        m2 = float(np.square(deviations, out=deviations).sum())
    level = (count // SAMPLE_SIZE).bit_length()
    slots = np.arange(count >> level)
    sample = values[(slots << level) + (slots * 0.6180339887 % 1 * (1 << level)).astype(int)]
    zeros = count - int(np.count_nonzero(values))
    counts = (count, nan, inf, negative, zeros)
    return Summary(*counts, low, high, low, offset, m2, sample=sample.tobytes(), level=level)


def histogram(sample: bytes, low: float, high: float, bins: int) -> tuple[int, ...]:
    unit = 2.0 ** -exponent_of(low, high)
    positions = (np.frombuffer(sample) * unit - low * unit) / (high * unit - low * unit) * bins
    return tuple(np.bincount(positions.astype(int).clip(0, bins - 1), minlength=bins).tolist())


def summarize_spans(
    block: Buffer,
    offsets: list[int],
    sizes: list[int],
    codes: list[int],
    dtypes: list[tuple[str, bytes]],
    samples: list[bytes] | None,
) -> bytes:
    data, rows = memoryview(block), []
    for offset, size, code in zip(offsets, sizes, codes, strict=False):
        accumulator = Accumulator(*dtypes[code])
        accumulator.update(data[offset : offset + size])
        summary = accumulator.result()
        counts: tuple[int, ...] = (0,) * BINS
        if summary.min < summary.max:
            counts = histogram(summary.sample, summary.min, summary.max, BINS)
        fields = (*summary[:5], summary.level, *accumulator.firsts(), *summary[5:10])
        rows.append(ROW.pack(*fields, *counts))
        if samples is not None:
            samples.append(summary.sample)
    return b"".join(rows)


def merge_rows(rows: Buffer, numbers: list[int]) -> tuple[object, ...]:
    return reduce(Summary.merge, (summary_in(rows, number) for number in numbers), Summary())[:10]


def spread_rows(rows: Buffer, numbers: list[int], low: float, width: float) -> list[float]:
    return spread_bins(((summary_in(rows, n), histogram_in(rows, n)) for n in numbers), low, width)
