"""What a rehearsal did not come to."""

from __future__ import annotations

import multiprocessing
from typing import TYPE_CHECKING

from trainvet.checks.loop.wording import CRASHED
from trainvet.core.text import count
from trainvet.findings import Outcomes, Skipped, check

if TYPE_CHECKING:
    from trainvet.loop.rehearsal import Rehearsal

_STAGES = {"validation": "validation", "save": "saving"}


@check
def not_reached(rehearsal: Rehearsal) -> Outcomes:
    recorder, reached = rehearsal.recorder, rehearsal.reached
    for stage in (stage for stage in _STAGES if stage not in reached):
        yield Skipped(_STAGES[stage], _reason(rehearsal, stage))
    if not recorder.has_ended:
        rest = "the rest of the script" if recorder.has_crashed else "the end of the script"
        yield Skipped(rest, _reason(rehearsal, None))
    if recorder.has_missed_ops:
        yield Skipped("losses and operations", "the script trains outside its main thread")
    if not recorder.loaders:
        yield Skipped("the data", "the script has no torch DataLoader")


def _reason(rehearsal: Rehearsal, stage: str | None) -> str:
    recorder = rehearsal.recorder
    if recorder.has_ended:
        ended = "the process that trains" if multiprocessing.parent_process() else "the script"
        return f"{ended} ended without it"
    if recorder.has_crashed:
        return CRASHED
    reason = f"not reached in {count(recorder.step, 'update')}"
    if (interval := rehearsal.intervals.get(stage or "", 0)) >= recorder.step > 0:
        return f"{reason}; it comes every {count(interval, 'step')}, so try --steps {interval + 1}"
    may_miss_more = rehearsal.stop_reason == "steps" and not {*_STAGES} <= {*rehearsal.reached}
    return f"{reason}; --steps runs more" if may_miss_more else reason
