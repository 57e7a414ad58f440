"""Reading a strided view into a buffer of any other order, with few reads and in the cache.

_gather.c has the two inner loops. Where it was not built, Python and NumPy do the same.
"""

import importlib
import math
import mmap
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from operator import attrgetter
from types import ModuleType
from typing import NamedTuple

from trainvet.core.boxes import inner_first, row_major
from trainvet.core.dtypes import Array
from trainvet.core.storage import ByteSource

_backend: ModuleType | None = None
with suppress(ImportError):
    _backend = importlib.import_module("trainvet.core.tensor_data._gather")

_BYTES_PER_PIECE = 1 << 20  # is rearranged while it is still in the cache
_MAX_LOCAL_GAP = 2 << 10  # reading this much more costs as much as another call
_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20


class Axis(NamedTuple):
    """Its length, and its strides in bytes."""

    length: int
    source: int
    target: int


class _Buffer(threading.local):
    """Memory that each thread reuses, since touching new pages costs more than filling them."""

    _memory = memoryview(b"")

    def of(self, size: int) -> memoryview:
        if len(self._memory) < size:
            pages = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # transposing writes to many pages in turn
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._memory = memoryview(pages)
        return self._memory[:size]


TILE_BUFFER, _PIECE_BUFFER = _Buffer(), _Buffer()


def locate(source: ByteSource, start: int, size: int) -> tuple[ByteSource, int]:
    """Return the outermost source of a range, and where the range starts in it."""
    # The place of the first byte may be that of a header.
    file, last, skip_header = source.place(start + size - 1, 1)
    return (source, start) if skip_header else (file, last - size + 1)


def gather(
    target: memoryview, source: ByteSource, start: int, item: int, axes: Iterable[Axis]
) -> None:
    """Read the items of `item` bytes that lie along these axes from `start`."""
    item, kept = _simplified(item, axes)
    if not kept:
        source.read_into(target[:item], start)
        return
    source.require(start, extent := item + sum((a.length - 1) * a.source for a in kept))
    file, start = locate(source, start, extent)
    is_local = file.descriptor is not None
    if is_local and item > _MAX_LOCAL_GAP:
        _read_runs(target, file, start, item, kept[::-1])
        return
    stack = [(start, 0, kept)]
    while stack:
        start, end, kept = stack.pop()
        run, inner = _run(item, kept, _MAX_LOCAL_GAP if is_local else _BYTES_PER_PIECE)
        if not inner:
            _read_runs(target[end:], file, start, item, kept[::-1])
        elif run * math.prod(a.length for a in kept[inner:]) > max(item, _BYTES_PER_PIECE):
            first, second, cut = _halves(kept, is_local)
            stack.append((start + cut.length * cut.source, end + cut.length * cut.target, second))
            stack.append((start, end, first))
        else:
            # Runs that are a power of two apart would compete for the same sets of the cache.
            size = run if run % 512 else run + _CACHE_LINE
            reads, moves = [], kept[:inner]
            for axis in kept[inner:]:
                reads.append(Axis(axis.length, axis.source, size))
                moves.append(Axis(axis.length, size, axis.target))
                size *= axis.length
            scratch = _PIECE_BUFFER.of(size)
            _read_runs(scratch, file, start, run, reads[::-1])
            _rearrange(target[end:], scratch, item, moves)


def packed(
    source: memoryview, item: int, shape: Sequence[int], strides: Sequence[int]
) -> memoryview:
    """Return a row-major copy of a view."""
    target = memoryview(bytearray(math.prod(shape) * item))
    _rearrange(target, source, item, map(Axis, shape, strides, row_major(shape, item)))
    return target


def row_major_bytes(values: Array) -> memoryview:
    if not values.flags.c_contiguous:
        as_stored = values.transpose(inner_first(values.strides)[::-1])
        if as_stored.flags.c_contiguous:  # NumPy is slow to transpose
            raw = as_stored.reshape(-1).view("u1").data
            return packed(raw, values.itemsize, values.shape, values.strides)
    return values.ravel().view("u1").data


def _rearrange(target: memoryview, source: memoryview, item: int, axes: Iterable[Axis]) -> None:
    """Copy the items of `item` bytes that lie along these axes."""
    item, kept = _simplified(item, axes)
    kept.sort(key=attrgetter("target"), reverse=True)
    # The last two axes are copied in blocks: the source's innermost, and the target's.
    kept[:-1] = sorted(kept[:-1], key=lambda axis: axis.source or math.inf, reverse=True)
    if _backend:
        _backend.copy(target, source, item, kept)
        return
    import numpy as np

    shape, sources, targets = zip(*kept, strict=True) if kept else ((), (), ())
    dtype = f"u{item}" if item in (1, 2, 4, 8) else f"V{item}"
    np.ndarray(shape, dtype, target, 0, targets)[...] = np.ndarray(shape, dtype, source, 0, sources)


def _simplified(item: int, axes: Iterable[Axis]) -> tuple[int, list[Axis]]:
    """Join what is contiguous on both sides. Return the axes with the source's innermost first."""
    kept: list[Axis] = []
    for axis in sorted(axes, key=attrgetter("source")):
        if axis.length == 1:
            continue
        if axis.source == axis.target == item:
            item *= axis.length
        elif kept and axis[1:] == tuple(kept[-1].length * stride for stride in kept[-1][1:]):
            kept[-1] = kept[-1]._replace(length=kept[-1].length * axis.length)
        else:
            kept.append(axis)
    return item, kept


def _run(item: int, axes: list[Axis], max_gap: int) -> tuple[int, int]:
    """Return the size of one read, and how many of the axes it spans, gaps included."""
    size = item
    for number, axis in enumerate(axes):
        if axis.source > size + max_gap:
            return size, number
        size += (axis.length - 1) * axis.source
    return size, len(axes)


def _halves(axes: list[Axis], is_local: bool) -> tuple[list[Axis], list[Axis], Axis]:
    """Return the axes of both halves, and the first half of the axis that was cut."""
    number = len(axes) - 1
    if is_local:  # then order is free, and each half should still fill the target's cache lines
        wide = (n for n, a in enumerate(axes) if a.source and a.length * a.target > 4 * _CACHE_LINE)
        number = max(wide, default=number)
    axis = axes[number]
    cuts = [axis._replace(length=n) for n in (axis.length // 2, axis.length - axis.length // 2)]
    first, second = ([*axes[:number], cut, *axes[number + 1 :]] for cut in cuts)
    return [a for a in first if a.length > 1], [a for a in second if a.length > 1], cuts[0]


def _read_runs(
    target: memoryview, file: ByteSource, start: int, size: int, axes: list[Axis]
) -> None:
    descriptor = file.descriptor
    can_use_c = axes and descriptor is not None
    if _backend and can_use_c and _backend.read_runs(target, descriptor, start, size, axes):
        return
    # After a failure in C, this finds the reason.
    for source, end in _offsets(axes):
        file.read_into(target[end : end + size], start + source)


def _offsets(axes: list[Axis]) -> Iterator[tuple[int, int]]:
    *outer, (length, source, target) = axes or [Axis(1, 0, 0)]
    for indices in product(*(range(axis.length) for axis in outer)):
        start = sum(index * axis.source for index, axis in zip(indices, outer, strict=True))
        end = sum(index * axis.target for index, axis in zip(indices, outer, strict=True))
        yield from ((start + n * source, end + n * target) for n in range(length))
