"""A crash of the script."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.loop.wording import on_batch
from trainvet.core.text import count
from trainvet.findings import FindingType, Outcomes, check

if TYPE_CHECKING:
    from trainvet.loop.crashes.crash import Crash

SCRIPT_ERROR = FindingType(
    "script-error",
    "error",
    cause="The script raises, exits with an error status, or is killed.",
    cure="A real run would crash at the same place.",
    note="its message shows that it needs all batches of a pass that `check` has cut",
)
_STAGES = {
    "start": "before training",
    "loading": "while loading a batch",
    "training": "in a training step",
    "validation": "in validation",
    "testing": "in its test",
    "saving": "while saving",
    "loading for validation": "while loading a validation batch",
    "after an epoch": "at the end of an epoch",
    "after validation": "at the end of validation",
}
_FROM_THE_CUT = (
    "trainvet had cut a pass over a loader short, which may be the cause: if this code needs every "
    "batch, check it with --full-epochs."
)
_NEEDS_ALL = (
    "Those are the sizes of a pass that trainvet had cut short, and of the whole. A real run has "
    "every batch. To check the rest of the script, pass --full-epochs."
)
_ON_A_SHORT_BATCH = (
    "This batch is as short as the loader's last, which a real run comes to at the end of the "
    "pass. If its size is the cause, take the size from the batch, or pass drop_last=True."
)


@check
def script_error(crash: Crash) -> Outcomes:
    when = [_STAGES[crash.stage]] if crash.stage else []
    if crash.step:
        when.append(f"after {count(crash.step, 'update')}")
    if crash.samples:
        when.append(on_batch(crash.samples, 8))
    advice = _ON_A_SHORT_BATCH if crash.is_on_short_batch else SCRIPT_ERROR.cure
    if crash.may_be_from_cut:
        advice = _NEEDS_ALL if crash.is_from_cut else _FROM_THE_CUT
    yield SCRIPT_ERROR(
        f"the script crashes {', '.join(when)}".rstrip() + f": {crash.failure.text}",
        severity="note" if crash.is_from_cut else "error",
        hint=crash.failure.hint(advice),
        step=crash.step,
        origin=crash.origin,
        samples=crash.samples,
    )
