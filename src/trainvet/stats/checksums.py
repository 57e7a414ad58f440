"""Verifying CRC-32s from the bytes that the statistics read anyway."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from zlib_ng import zlib_ng

from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent
from trainvet.stats.pieces import ByteRange, Outcome, Plan


class Checksums:
    """Tiles each storage with tensors that fill a run of it, and with `gaps` for the rest."""

    def __init__(self, storages: Iterable[Storage], plans: Collection[Plan]) -> None:
        self._parts: dict[Storage, list[tuple[int, int, int]]] = {
            storage: [] for storage in storages if storage.crc is not None
        }
        self.failures: dict[Storage, Absent] = {}
        self.gaps: list[ByteRange] = []
        covered = dict.fromkeys(self._parts, 0)
        plans = [*plans, *(part for plan in plans for _, part in plan.parts)]
        runs = [(plan.run, plan) for plan in plans if plan.run and plan.run.storage in covered]
        for run, plan in sorted(runs, key=lambda pair: (pair[0].start, -pair[0].size)):
            if run.start >= covered[run.storage]:
                self._leave_gap(run.storage, covered[run.storage], run.start)
                covered[run.storage] = run.start + run.size
                plan.takes_checksum = True
        for storage, end in covered.items():
            self._leave_gap(storage, end, storage.source.size)

    def _leave_gap(self, storage: Storage, start: int, end: int) -> None:
        if start < end:
            self.gaps.append(ByteRange(storage, start, end - start))

    def record(self, run: ByteRange, outcome: Outcome) -> None:
        if outcome.failure:
            self.failures.setdefault(run.storage, outcome.failure)
        elif outcome.crc is not None:
            self._parts[run.storage].append((run.start, run.size, outcome.crc))

    def verdicts(self) -> dict[Storage, bool]:
        """For each storage with a checksum, whether all its bytes were read and agree with it."""
        verdicts = {}
        for storage, parts in self._parts.items():
            crc = 0
            for start, size, part in sorted(parts):
                crc = zlib_ng.crc32_combine(crc, part, size) if start else part
            verdicts[storage] = crc == storage.crc and storage not in self.failures
        return verdicts
