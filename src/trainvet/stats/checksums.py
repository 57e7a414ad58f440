"""Verifying CRC-32s from the bytes that the statistics read anyway."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from zlib_ng import zlib_ng

from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent
from trainvet.stats.pieces import ByteRange, ReadPlan, TaskResult


class Checksums:
    """Tiles each storage with tensors that fill a run of it, and with `gaps` for the rest."""

    def __init__(self, storages: Iterable[Storage], plans: Collection[ReadPlan]) -> None:
        self._parts: dict[Storage, list[tuple[int, int, int]]] = {
            storage: [] for storage in storages if storage.crc is not None
        }
        self.failures: dict[Storage, Absent] = {}
        self.gaps: list[ByteRange] = []
        covered = dict.fromkeys(self._parts, 0)
        plans = [*plans, *(part for plan in plans for _, part in plan.parts)]
        byte_ranges = [
            (plan.byte_range, plan)
            for plan in plans
            if plan.byte_range and plan.byte_range.storage in covered
        ]
        for byte_range, plan in sorted(
            byte_ranges, key=lambda pair: (pair[0].start, -pair[0].size)
        ):
            if byte_range.start >= covered[byte_range.storage]:
                self._add_gap(byte_range.storage, covered[byte_range.storage], byte_range.start)
                covered[byte_range.storage] = byte_range.start + byte_range.size
                plan.computes_checksum = True
        for storage, end in covered.items():
            self._add_gap(storage, end, storage.source.size)

    def _add_gap(self, storage: Storage, start: int, end: int) -> None:
        if start < end:
            self.gaps.append(ByteRange(storage, start, end - start))

    def record(self, byte_range: ByteRange, result: TaskResult) -> None:
        if result.failure:
            self.failures.setdefault(byte_range.storage, result.failure)
        elif result.crc is not None:
            self._parts[byte_range.storage].append((byte_range.start, byte_range.size, result.crc))

    def matches(self) -> dict[Storage, bool]:
        """For each storage with a checksum, whether all its bytes were read and agree with it."""
        matches = {}
        for storage, parts in self._parts.items():
            crc = 0
            for start, size, part in sorted(parts):
                crc = zlib_ng.crc32_combine(crc, part, size) if start else part
            matches[storage] = crc == storage.crc and storage not in self.failures
        return matches
