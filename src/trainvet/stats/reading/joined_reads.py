"""Reading many small byte ranges, with one read for those that are neighbours in a file.

A range that a joined read does not deliver is read alone, so it fails as it would have alone.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple

from trainvet.core.errors import TrainvetError
from trainvet.core.storage import ByteSource

MAX_SIZE = 512 << 10  # a larger range gains little from company
_MAX_RANGES_PER_BATCH = 2048
_MAX_GAP = 4 << 10
_ROOM_FOR_HEADER = 1 << 10
_ALIGNMENT = 64


class Block(NamedTuple):
    """Range k starts at `data[offsets[k]]`, unless it is among the `failures`."""

    data: memoryview
    offsets: list[int]
    failures: dict[int, TrainvetError]


class _Run(NamedTuple):
    members: list[int]
    start: int  # in the file
    size: int


class Ranges(NamedTuple):
    """Byte ranges, as parallel sequences. Make them with `of`."""

    sources: Sequence[ByteSource]
    starts: Sequence[int]
    sizes: list[int]
    # The three parts of each range's `Place`.
    files: Sequence[ByteSource]
    positions: Sequence[int]
    header_skips: Sequence[Callable[[memoryview, int], int] | None]

    @classmethod
    def of(
        cls, sources: Sequence[ByteSource], starts: Sequence[int], sizes: Sequence[int]
    ) -> Ranges:
        files, positions, header_skips = [], [], []
        for source, start, size in zip(sources, starts, sizes, strict=True):
            file, position, skip = source.place(start, size)
            files.append(file)
            positions.append(position)
            header_skips.append(skip)
        return cls(sources, starts, list(sizes), files, positions, header_skips)

    def batches(self, max_bytes: int = 1 << 20) -> Iterator[list[int]]:
        """Yield the numbers of the ranges in the order of their files, some at a time."""
        order, start = array("I", self._order()), 0
        totals = array("q", accumulate(map(self.sizes.__getitem__, order), initial=0))
        while start < len(order):
            end = bisect_right(totals, totals[start] + max_bytes) - 1
            end = min(max(end, start + 1), start + _MAX_RANGES_PER_BATCH)
            yield order[start:end].tolist()
            start = end

    def take(self, numbers: Sequence[int]) -> Ranges:
        return Ranges._make([column[k] for k in numbers] for column in self)

    def read(self, buffer: memoryview) -> Block:
        """Read them all into `buffer`, or into a new one if that is too small."""
        runs = list(self._runs())
        if (needed := sum(run.size + _ALIGNMENT for run in runs)) > len(buffer):
            buffer = memoryview(bytearray(needed))
        _, _, sizes, files, positions, header_skips = self
        offsets, missed, used = [0] * len(sizes), [], 0
        for members, start, size in runs:
            used += (start - used) % _ALIGNMENT  # what is aligned in the file stays so
            part = buffer[used : used + size]
            if _failure(files[members[0]], part, start):
                missed += members
                continue
            for k in members:
                at = positions[k] - start
                if skip := header_skips[k]:
                    at = skip(part, at)
                if 0 <= at <= size - sizes[k]:
                    offsets[k] = used + at
                else:
                    missed.append(k)
            used += size
        block = Block(buffer[:used], offsets, {})
        return self._read_alone(missed, block) if missed else block

    def _read_alone(self, numbers: list[int], block: Block) -> Block:
        used = len(block.data)
        data = memoryview(bytearray(used + sum(self.sizes[k] for k in numbers)))
        data[:used] = block.data
        for k in numbers:
            block.offsets[k], used = used, used + self.sizes[k]
            if error := _failure(self.sources[k], data[block.offsets[k] : used], self.starts[k]):
                block.failures[k] = error
        return block._replace(data=data)

    def _order(self) -> list[int]:
        keys, files = self.positions, dict.fromkeys(self.files)
        if len(files) > 1:
            spacing = max(keys) + 1
            bases = {file: number * spacing for number, file in enumerate(files)}
            keys = list(map(add, map(bases.__getitem__, self.files), keys))
        return sorted(range(len(keys)), key=keys.__getitem__)

    def _runs(self) -> Iterator[_Run]:
        _, _, sizes, files, positions, _ = self
        members: list[int] = []
        file, end = None, 0
        for k in self._order():
            position = positions[k]
            if files[k] is not file or position > end + _MAX_GAP:
                if members:
                    yield self._run(members, end)
                members, file, end = [], files[k], 0
            members.append(k)
            if (own_end := position + sizes[k]) > end:
                end = own_end
        if members:
            yield self._run(members, end)

    def _run(self, members: list[int], end: int) -> _Run:
        start = self.positions[members[0]]
        if any(map(self.header_skips.__getitem__, members)):
            end += _ROOM_FOR_HEADER
        return _Run(members, start, max(0, min(end, self.files[members[0]].size) - start))


def _failure(source: ByteSource, buffer: memoryview, offset: int) -> TrainvetError | None:
    try:
        source.read_into(buffer, offset)
    except TrainvetError as error:
        if error.is_fatal:
            raise
        return error
    return None
