"""The ranks compare what each has seen of a fault, and all come to the same verdict."""

import os
import socket
from collections import Counter
from typing import NamedTuple

from trainvet.launch.environment import SESSION
from trainvet.loop.incidents.incident import Kind
from trainvet.loop.watching.faults import Fault
from trainvet.loop.watching.response.ranks import Ranks

# A fault of one kind shows on the other ranks as one of the kinds after it.
_CAUSES_FIRST: tuple[Kind, ...] = ("update", "loss", "buffer", "gradient", "overflow", "spike")
_OF_ONE_BATCH = ("loss", "buffer")  # The other kinds may have come from another rank.
# How long a rank waits for the others. They are expected if they have the same gradients.
_SECONDS = {"expected": 30.0, "unexpected": 2.0}
_OUTLIER_RATIO = 2


class Seen(NamedTuple):
    """What one rank has seen. It is sent as JSON."""

    kind: Kind | None  # None if it is a scaler's routine overflow
    step: int
    position: int  # of the bad micro-step
    loss: float | None
    report: str  # a name for the report that covers this rank
    # These are shared because a rank may have had faults alone, and all must decide alike.
    bad_in_a_row: int
    written: dict[Kind, int]


class Verdict(NamedTuple):
    seen: Seen  # by the writer, with the highest counts of any rank
    writer: int  # the rank that is nearest to the cause, which writes the weights
    rank: int | None  # whose batch it was, if that is known
    topic: str | None  # under which all ranks have met, or None if this rank acts alone
    is_reporter: bool  # This rank is the lowest in its report, and tells the user of the fault.


def agree(
    ranks: Ranks, fault: Fault, is_expected: bool, bad_in_a_row: int, written: Counter[Kind]
) -> Verdict:
    """Return the first cause among those that the ranks have seen."""
    kind = None if fault.is_routine else fault.kind
    # Each machine, or under `srun` each rank, may have a `trainvet watch` of its own.
    report = f"{socket.gethostname()}:{os.environ.get(SESSION)}"
    own = Seen(kind, fault.step, fault.position, fault.bad.loss, report, bad_in_a_row, written)
    topic, answers = "expected" if is_expected else "unexpected", None
    if is_expected or ranks.world_size == 1 or kind not in (None, "spike"):
        answers = ranks.gather(topic, own, _SECONDS[topic])
    if answers is None:
        is_own = kind in (*_OF_ONE_BATCH, "spike")
        return Verdict(own, ranks.rank, ranks.rank if is_own else None, None, is_reporter=True)
    all_seen = [Seen(*answer) for answer in answers]
    first = _nearest_to_cause(all_seen)
    written = Counter()
    for seen in all_seen:
        written |= Counter(seen.written)
    bad_in_a_row = max(seen.bad_in_a_row for seen in all_seen)
    seen = all_seen[first[0]]._replace(bad_in_a_row=bad_in_a_row, written=written)
    is_telling = seen.kind in _OF_ONE_BATCH or len({other.kind for other in all_seen}) == 1
    rank = first[0] if is_telling and len(first) < len(all_seen) else None
    is_reporter = [other.report for other in all_seen].index(report) == ranks.rank
    return Verdict(seen, first[0], rank, topic, is_reporter)


def _nearest_to_cause(all_seen: list[Seen]) -> list[int]:
    """Return the ranks that have seen the fault first, or in a spike have the highest losses."""
    highest = max(abs(seen.loss or 0) for seen in all_seen)

    def place(seen: Seen) -> tuple[int, int]:
        is_ordinary = abs(seen.loss or 0) * _OUTLIER_RATIO < highest
        order = (*_CAUSES_FIRST, None).index(seen.kind)
        return order, is_ordinary if seen.kind == "spike" else seen.position

    first = min(map(place, all_seen))
    return [rank for rank, seen in enumerate(all_seen) if place(seen) == first]
