"""Verifying CRC-32s from the bytes that the statistics read anyway."""

from collections.abc import Collection, Iterable

from zlib_ng import zlib_ng

from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent
from trainvet.stats.read_tasks import ByteRange, ReadPlan, Results

BAD_CHECKSUM = Absent("its storage fails its checksum", "checksum")
# For each storage with a checksum: None if it matches, or else why it does not or was not read.
ChecksumProblems = dict[Storage, Absent | None]


class Checksums:
    """Covers each storage with the byte ranges of its tensors, and with `gaps` for the rest."""

    def __init__(self, storages: Iterable[Storage], plans: Collection[ReadPlan]) -> None:
        covered = {storage: 0 for storage in storages if storage.crc is not None}
        self._parts: dict[Storage, list[tuple[int, int, int]]] = {s: [] for s in covered}
        self._failures: dict[Storage, Absent] = {}
        self.gaps: list[ByteRange] = []
        plans = [*plans, *(part for plan in plans for _, part in plan.parts)]
        ranges = [(p.byte_range, p) for p in plans if p.byte_range]
        ranges.sort(key=lambda pair: (pair[0].start, -pair[0].size))
        for (storage, start, size), plan in ranges:
            if storage in covered and start >= covered[storage]:
                self._add_gap(storage, covered[storage], start)
                covered[storage] = start + size
                plan.computes_checksum = True
        for storage, end in covered.items():
            self._add_gap(storage, end, storage.source.size)

    def _add_gap(self, storage: Storage, start: int, end: int) -> None:
        if start < end:
            self.gaps.append(ByteRange(storage, start, end - start))

    def record(self, results: Results) -> Results:
        """Pass the results through, and keep their checksums."""
        for task, result in results:
            if task.byte_range:
                storage, start, size = task.byte_range
                if failure := result.failure:
                    self._failures[storage] = failure if failure.cause else BAD_CHECKSUM
                elif result.crc is not None:
                    self._parts[storage].append((start, size, result.crc))
            yield task, result

    def problems(self) -> ChecksumProblems:
        problems = {}
        for storage, parts in self._parts.items():
            crc = 0
            for start, size, part in sorted(parts):
                crc = zlib_ng.crc32_combine(crc, part, size) if start else part
            mismatch = None if crc == storage.crc else BAD_CHECKSUM
            problems[storage] = self._failures.get(storage, mismatch)
        return problems
