"""Verifying CRC-32s from the bytes that the statistics read anyway."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from zlib_ng import zlib_ng

from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent
from trainvet.stats.reading.read_tasks import ByteRange

BAD_CHECKSUM = Absent("its storage fails its checksum", "checksum")
# For each storage with a checksum: None if it matches, or else why it does not or was not read.
ChecksumProblems = dict[Storage, Absent | None]


class Checksums:
    """Covers each storage with the byte ranges of its tensors, and with gaps for the rest."""

    def __init__(self, storages: Iterable[Storage]) -> None:
        # A storage fails until its checksum is seen to match. That of no bytes is 0.
        self._problems: ChecksumProblems = {
            s: BAD_CHECKSUM if s.crc or s.source.size else None
            for s in storages
            if s.crc is not None
        }
        self._parts: dict[Storage, list[tuple[int, int, int]]] = defaultdict(list)
        self._failures: dict[Storage, Absent] = {}

    def cover(
        self, storages: Sequence[Storage], starts: Sequence[int], sizes: Sequence[int]
    ) -> tuple[list[bool], list[ByteRange]]:
        """Return whether the checksum of each of these ranges is needed, and the gaps."""
        is_needed, partial = [False] * len(storages), []
        covered = dict.fromkeys(self._problems, 0)
        for k, storage in enumerate(storages if covered else ()):
            if sizes[k] != storage.source.size:
                partial.append(k)
            elif covered.pop(storage, None) is not None:
                is_needed[k] = True
        partial = [k for k in partial if storages[k] in covered]
        gaps: list[ByteRange] = []
        for k in sorted(partial, key=lambda k: (starts[k], -sizes[k])):
            storage, start = storages[k], starts[k]
            if start >= covered[storage]:
                gaps += _gap(storage, covered[storage], start)
                is_needed[k], covered[storage] = True, start + sizes[k]
        for storage, end in covered.items():
            gaps += _gap(storage, end, storage.source.size)
        return is_needed, gaps

    def add(self, ranges: Iterable[tuple[Storage, int, int]], crcs: Iterable[int]) -> None:
        for (storage, start, size), crc in zip(ranges, crcs, strict=True):
            if size != storage.source.size:
                self._parts[storage].append((start, size, crc))
            elif crc == storage.crc:
                self._problems[storage] = None

    def add_failure(self, storage: Storage, failure: Absent) -> None:
        if storage in self._problems:
            self._failures[storage] = failure if failure.cause else BAD_CHECKSUM

    def problems(self) -> ChecksumProblems:
        for storage, parts in self._parts.items():
            crc = 0
            for start, size, part in sorted(parts):
                crc = zlib_ng.crc32_combine(crc, part, size) if start else part
            if crc == storage.crc:
                self._problems[storage] = None
        self._problems.update(self._failures)
        return self._problems


def _gap(storage: Storage, start: int, end: int) -> Iterator[ByteRange]:
    if start < end:
        yield ByteRange(storage, start, end - start)
