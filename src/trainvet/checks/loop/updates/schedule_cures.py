"""What a schedule's length seems to count, and so how the script should step it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.setup.schedule_length import SCHEDULE_LENGTH, changing_lrs

if TYPE_CHECKING:
    from trainvet.loop.schedules.schedule import Schedule
    from trainvet.setups.lr_curve import LRCurve

_MAX_EPOCHS = 500  # a longer schedule hardly counts epochs
_WHERE = {
    "step": "Call scheduler.step() after each optimizer.step()",
    "epoch": "Call scheduler.step() once, after the loop over the batches",
}


def cure_for(schedule: Schedule, curve: LRCurve) -> str:
    (_, epochs, per_epoch), updates = schedule.run, schedule.run.total_steps
    pace, accumulation = curve.setup.stepping.pace, schedule.accumulation or 1
    lrs = (changing_lrs(curve) or curve.lrs)[0]
    length = curve.own_length or _steps_until_zero(lrs)
    if curve.unit == "epoch":
        if pace > 1 and _is_about(length, epochs):
            return "Step it once in each epoch, and not for each phase or loader."
        is_warming_up = not length and lrs == sorted(lrs)
        is_too_long = curve.raises_after_end and (length or 0) > 2 * (epochs or 0)
        if _is_about(length, updates) or is_warming_up or is_too_long or curve.is_periodic:
            return step_in(schedule, "step")
        if is_short_trial(schedule, curve):
            return "That does no harm in a short trial. For a real run, give it the run's epochs."
        if not length:
            return "Let the rate decay more slowly, or train for fewer epochs."
    elif pace == accumulation > 1 and (_is_about(length, updates) or not length):
        return "It is stepped for each micro-batch. Step it only when the optimizer steps."
    elif length == per_epoch != epochs and length:
        return "Its length is that of one epoch. Multiply it by the number of epochs."
    elif _is_about(length, epochs) or (per_epoch and not length):
        return step_in(schedule, "epoch")
    elif schedule.extra_steps:
        return "It counts steps. Remove the scheduler.step() that follows each epoch."
    elif accumulation > 1 and _is_about(length, accumulation * (updates or 0)):
        return f"Its length counts batches. Divide it by the {accumulation} that make an update."
    return SCHEDULE_LENGTH.cure


def step_in(schedule: Schedule, unit: str) -> str:
    is_lightning = hasattr(schedule.start.model, "configure_optimizers")
    if schedule.is_under_trainer and is_lightning:
        return f'It counts {unit}s. Set "interval": "{unit}" in its lr_scheduler config.'
    return f"It counts {unit}s. {_WHERE[unit]}."


def is_short_trial(schedule: Schedule, curve: LRCurve) -> bool:
    """Whether a schedule in epochs is rightly stepped, by a run that has fewer than it."""
    length, run = curve.own_length or 0, schedule.run
    if curve.unit != "epoch" or curve.raises_after_end or not curve.run_length:
        return False
    counts_steps = _is_about(length, run.total_steps) or length == run.steps_per_epoch
    return curve.run_length < length <= _MAX_EPOCHS and not counts_steps


def _steps_until_zero(lrs: list[float]) -> int | None:
    """Return the step at which the rate reaches 0, or None if it never does or only underflows."""
    peak = max(lrs)
    end = next((n for n in range(lrs.index(peak) + 1, len(lrs)) if lrs[n] <= 0), None)
    return end if end and lrs[end - 1] > 1e-12 * peak else None


def _is_about(length: int | None, number: int | None) -> bool:
    return bool(length and number and 0.75 <= length / number <= 1.34)
