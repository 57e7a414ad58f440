"""Reading tensors for their statistics, each distinct one once."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain

from trainvet.core import limits
from trainvet.core.storage import Storage, allowed_work
from trainvet.core.tensor import Absent, Tensor
from trainvet.parallel.tasks import Progress
from trainvet.stats.reading import batches
from trainvet.stats.reading.checksums import Checksums
from trainvet.stats.reading.measurements import Measurement, Measurements
from trainvet.stats.reading.planned_tensors import PlannedTensors
from trainvet.stats.reading.small_tensors import SmallTensors

_TOO_MUCH_WORK = Absent(f"views that repeat their storage too often; raise {limits.WORK.variable}")


def measure(
    tensors: Sequence[Tensor],
    records: Iterable[Storage] = (),
    progress: Progress | None = None,
    *,
    verifies: bool = True,
    sketches: bool = False,
) -> Measurements:
    """Compute the statistics of `tensors`, and verify their storages and `records`.

    With `sketches`, each one that is not sparse gets a sketch, and may get no histogram.
    """
    results = Measurements(len(tensors))
    small = SmallTensors(tensors, results)
    planned = PlannedTensors(tensors, small.others, results)
    storages = list(dict.fromkeys(chain(records, small.storages, planned.storages)))
    if dropped := _beyond_limit(small, planned, allowed_work(storages)):
        small.drop(dropped)
        planned.drop(dropped)
        for position in dropped:
            results.set(position, Measurement(absent=_TOO_MUCH_WORK))

    checksums = Checksums(storages if verifies else ())
    is_verified = _share_checksums(checksums, small, planned)
    before = sum(small.sizes)
    total = before + planned.cost
    small.read(checksums, is_verified, sketches, _part_of(progress, 0, total))
    planned.read(checksums, sketches, _part_of(progress, before, total))
    results.checksum_problems = checksums.problems()
    results.finish()
    return results


def unmeasured(tensors: Sequence[Tensor]) -> Measurements:
    """Return what is known of the tensors without reading any."""
    results, unread = Measurements(len(tensors)), Measurement()
    firsts: dict[Hashable, int] = {}
    for position, tensor in enumerate(tensors):
        data = tensor.data
        results.set(position, Measurement(absent=data) if isinstance(data, Absent) else unread)
        if (first := firsts.setdefault(tensor.identity, position)) != position:
            results.same_as[position] = first
    results.finish()
    return results


def _beyond_limit(small: SmallTensors, planned: PlannedTensors, allowed: int) -> set[int]:
    """Return the positions that are left once the cheapest tensors have used up the limit."""
    work, dropped = planned.work(), set[int]()
    if sum(small.sizes) + sum(own for own, _ in work) > allowed:
        for own, position in sorted([*zip(small.sizes, small.positions, strict=True), *work]):
            allowed -= own
            if allowed < 0:
                dropped.add(position)
    return dropped


def _share_checksums(
    checksums: Checksums, small: SmallTensors, planned: PlannedTensors
) -> list[bool]:
    """Have each byte of a storage verified once. Return which of the small ranges take part."""
    ranges, count = planned.byte_ranges(), len(small.sizes)
    is_needed, gaps = checksums.cover(
        small.storages + [each.storage for each in ranges.values()],
        small.starts + [each.start for each in ranges.values()],
        small.sizes + [each.size for each in ranges.values()],
    )
    for plan, flag in zip(ranges, is_needed[count:], strict=True):
        plan.computes_checksum = flag
    small.add_gaps(gap for gap in gaps if gap.size <= batches.MAX_SIZE)
    planned.add_gaps(gap for gap in gaps if gap.size > batches.MAX_SIZE)
    return is_needed[:count] + [True] * (len(small.sizes) - count)


def _part_of(progress: Progress | None, before: int, total: int) -> Progress | None:
    return progress and (lambda done, _: progress(before + done, total))
