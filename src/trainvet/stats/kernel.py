"""The interface to the C kernel, which falls back on NumPy if the C was not built."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from zlib_ng import zlib_ng

from trainvet.core.dtypes import DTYPES, Array, DType, byte_table, widen
from trainvet.stats.summary import Summary

if TYPE_CHECKING:
    from typing_extensions import Buffer

try:
    _backend = importlib.import_module("trainvet.stats._kernel")
    DESCRIPTION = f"C kernel, {_backend.instruction_sets()[-1]}"
except ImportError:
    _backend = importlib.import_module("trainvet.stats.numpy_kernel")
    DESCRIPTION = "NumPy kernel: the faster C kernel was not built"

# Compares many pairs in two buffers; see pairs/buffers.py. It is None if the C was not built.
distances: Callable[..., bytes] | None = getattr(_backend, "distances", None)

_fold_crc = getattr(_backend, "fold_crc", None)  # only on processors where it is faster
_MIN_FOLDED_SIZE = 16 << 10
_DIRECT_DTYPES = frozenset(
    name
    for name, dtype in DTYPES.items()
    if dtype.kind in ("float", "int", "bool") and dtype.values_per_element == 1
)


def reads_directly(dtype: DType) -> bool:
    """Whether the kernel takes this dtype's stored bytes as they are."""
    return dtype.name in _DIRECT_DTYPES


def crc32(block: memoryview, crc: int = 0) -> int:
    """Continue a CRC-32 over a block of bytes."""
    if len(block) >= _MIN_FOLDED_SIZE and _fold_crc:
        return zlib_ng.crc32(_fold_crc(block, crc), 0xFFFFFFFF)
    return zlib_ng.crc32(block, crc)


class Accumulator:
    """Summarises values of one dtype, which may be added in any number of parts."""

    __slots__ = ("_dtype", "_inner")

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        kind = dtype.name if reads_directly(dtype) else "float64"
        self._inner = _backend.Accumulator(kind, byte_table(kind))

    def add_bytes(self, buffer: Buffer) -> None:
        self._inner.update(buffer)

    def add_array(self, raw: Array) -> None:
        flat = raw.ravel("K")
        if not reads_directly(self._dtype):
            flat = magnitudes(widen(self._dtype, flat)).reshape(-1)
        self._inner.update(flat.view("u1"))

    def summary(self) -> Summary:
        return Summary(*self._inner.result())

    def firsts(self) -> tuple[int, int]:
        """Return how many values came before the first NaN and the first Inf, if there is one."""
        firsts: tuple[int, int] = self._inner.firsts()
        return firsts


def summarize_spans(
    block: Buffer,
    offsets: list[int],
    sizes: list[int],
    dtypes: Sequence[str],
    samples: list[bytes] | None = None,
) -> bytes:
    """Return a row for each of `dtypes`, whose values lie in that span of the block's bytes.

    Their samples are appended to `samples`, if that is given.
    """
    known = {name: code for code, name in enumerate(dict.fromkeys(dtypes))}
    codes, tables = [*map(known.get, dtypes)], [(name, byte_table(name)) for name in known]
    rows: bytes = _backend.summarize_spans(block, offsets, sizes, codes, tables, samples)
    return rows


def merge_rows(rows: Buffer, numbers: list[int]) -> Summary:
    return Summary(*_backend.merge_rows(rows, numbers))


def spread_rows(rows: Buffer, numbers: list[int], low: float, width: float) -> list[float]:
    """Return `rows.spread_bins` of the rows with these numbers."""
    heights: list[float] = _backend.spread_rows(rows, numbers, low, width)
    return heights


def magnitudes(values: Array) -> Array:
    """Return real values unchanged. A complex magnitude is NaN or Inf only if a part is."""
    import numpy as np

    if values.dtype.kind != "c":
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        finite = np.minimum(np.abs(values), sys.float_info.max)
    return np.where(np.isnan(values), np.nan, np.where(np.isinf(values), np.inf, finite))


def histogram(summary: Summary, bins: int) -> tuple[int, ...] | None:
    """Count the sample in equal bins from min to max. Return None if all values are equal."""
    if not summary.min < summary.max:
        return None
    counts: tuple[int, ...] = _backend.histogram(summary.sample, summary.min, summary.max, bins)
    return counts
