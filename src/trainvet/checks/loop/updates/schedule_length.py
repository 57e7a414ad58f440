"""Whether the script steps each scheduler as often as it expects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from trainvet.checks.loop.updates.schedule_cures import cure_for, is_short_trial, step_in
from trainvet.checks.loop.wording import unless_crashed
from trainvet.checks.setup.learning_rates import LR_MISMATCH, REBUILD_SCHEDULER, rate_as_factor
from trainvet.checks.setup.schedule_length import (
    SCHEDULE_LENGTH,
    changing_lrs,
    ends_too_early,
    ends_too_late,
)
from trainvet.core.text import count, rounded
from trainvet.findings import Finding, Outcomes, Severity, check

if TYPE_CHECKING:
    from trainvet.loop.observers.schedules import Schedules
    from trainvet.loop.schedules.schedule import Schedule
    from trainvet.setups.lr_curve import LRCurve

_MAX_OVERRUN = 1.05  # such as rounding gives, under accumulation
_MIN_RATE_HALF_WAY = 0.01  # of the peak
_MIN_STEPS_OF_WARM_UP = 20  # a longer one does not count epochs
_MIN_PATIENCE_IN_STEPS = 20  # the noise of the batches would end a shorter one


@check
def schedule_length(schedules: Schedules) -> Outcomes:
    recorder = schedules.recorder
    if not recorder.updates and any(map(recorder.parts.schedulers_of, recorder.parts.optimizers)):
        yield SCHEDULE_LENGTH.skipped(unless_crashed(recorder, "no update was seen"))
    for schedule in schedules.schedules:
        lines, name = schedule.lines, type(schedule.scheduler).__name__
        sites = (*lines.stepped, *lines.may_be_stepped, *lines.built, schedule.first_update.site)
        origin = recorder.origin(sites[0], "update", "step")
        for outcome in _judge(schedule, name):
            if isinstance(outcome, Finding):
                yield replace(outcome, origin=origin)
            elif schedule.pace is None:
                yield SCHEDULE_LENGTH.skipped(unless_crashed(recorder, outcome.reason))
            else:
                yield outcome


@check
def scheduler_of_another_optimizer(schedules: Schedules) -> Outcomes:
    recorder = schedules.recorder
    for orphan in schedules.orphans:
        if orphan.is_stepped_in_vain(recorder.updates):
            message = f"`{orphan.name}` belongs to an optimizer that has been replaced, so the "
            message += "learning rate of the one that is stepped here never changes"
            origin = recorder.origin(orphan.first_update.site, "update", "step")
            yield LR_MISMATCH(message, severity="error", hint=REBUILD_SCHEDULER, origin=origin)


def _judge(schedule: Schedule, name: str) -> Outcomes:
    if _is_never_stepped(schedule):
        yield _never_stepped(schedule, name)
        return
    if reason := _why_unknown(schedule):
        yield SCHEDULE_LENGTH.skipped(f"{name} {reason}")
        return
    is_by_step = schedule.setup.stepping.unit == "step"
    at_least = schedule.min_updates if is_by_step else None
    unknown = SCHEDULE_LENGTH.skipped("the length of the run could not be told from its loops")
    if not (units := schedule.run_length or at_least):
        yield unknown
    elif problem := next(_counts_epochs(schedule, name), None):
        yield problem
    elif (curve := schedule.curve(units)).needs_argument or (curve.is_periodic and is_by_step):
        return  # it suits a run of any length
    elif not schedule.explains_rates(curve):
        yield SCHEDULE_LENGTH.skipped(f"{name} is not all that sets the learning rate")
    elif problem := next(_problems(schedule, curve), None):
        message = f"{name} {_expects_and_gets(schedule, curve)}: {problem.message}"
        yield replace(problem, message=message, hint=cure_for(schedule, curve))
    elif schedule.run_length is None:
        yield unknown
    else:
        yield from rate_as_factor(curve)


def _is_never_stepped(schedule: Schedule) -> bool:
    """Whether it has stood still, and the source has no call of `step` that could still come."""
    lines = schedule.lines
    may_come = {*lines.stepped, *lines.may_be_stepped} - set(schedule.after_training)
    is_own_loop = "step(" in schedule.first_update.site.source  # or a library may step it
    return schedule.stands_still and is_own_loop and not (may_come or schedule.has_rates_by_hand)


def _never_stepped(schedule: Schedule, name: str) -> Finding:
    when = "stepped only after training" if schedule.after_training else "never stepped"
    rate = rounded(schedule.first_update.lr or 0.0)
    hint = "Call scheduler.step() after each update or after each epoch, as its length counts."
    return SCHEDULE_LENGTH(f"{name} is {when}, so the learning rate stays at {rate}", hint=hint)


def _why_unknown(schedule: Schedule) -> str | None:
    if schedule.setup.stepping.go_to or schedule.setup.stepping.needs_metric:
        return "is given the epoch or a metric by the script, so its rates cannot be foreseen"
    if not schedule.is_alone:
        return "shares its optimizer with another scheduler"
    if schedule.pace is None:
        how = "was not stepped" if schedule.stands_still else "showed no regular pace"
        return f"{how} in the steps that ran"
    return "is resumed part of the way" if schedule.is_resumed else None


def _problems(schedule: Schedule, curve: LRCurve) -> Iterator[Finding]:
    run, length = curve.run_length or 0, curve.schedule_length
    is_about_right = length is not None and run <= _MAX_OVERRUN * length + 1
    if not curve.is_periodic:
        yield from _decays_at_once(schedule, curve)
        yield from (f for f in ends_too_early(curve) if f.severity == "error" or not is_about_right)
    if schedule.run_length:
        yield from () if curve.is_periodic else _ends_too_late(schedule, curve)
        yield from _endless_warm_up(schedule, curve)
    if curve.raises_after_end and length and run <= length < run + schedule.extra_steps:
        message = "with one more after each epoch, the run would crash near its end"
        yield SCHEDULE_LENGTH(message, severity="error")


def _counts_epochs(schedule: Schedule, name: str) -> Iterator[Finding]:
    """A schedule that suits a run of any length, but goes through its cycle within an epoch."""
    (_, epochs, per_epoch), patience = schedule.run, schedule.patience
    if schedule.setup.stepping.unit != "step" or not per_epoch:
        return
    stepped, hint = f"{name} is stepped for each update", step_in(schedule, "epoch")
    if patience is not None and patience < min(per_epoch - 1, _MIN_PATIENCE_IN_STEPS):
        message = f"so the rate falls whenever {count(patience + 1, 'batch')} bring no new best"
        yield SCHEDULE_LENGTH(f"{stepped}, {message}", hint=hint)
    elif (cycle := schedule.first_cycle) and cycle < per_epoch:
        message = f"so it restarts every {count(cycle, 'update')}, in epochs of {per_epoch:,}"
        severity: Severity = "warning" if cycle == epochs else "note"
        yield SCHEDULE_LENGTH(f"{stepped}, {message}", severity=severity, hint=hint)


def _ends_too_late(schedule: Schedule, curve: LRCurve) -> Iterator[Finding]:
    """Yield `plan`'s finding without the two lengths, which the caller's message gives."""
    for finding in ends_too_late(curve):
        last = rounded((changing_lrs(curve) or curve.lrs)[0][-1])
        how = f"with the learning rate still at {last}" if curve.is_whole else "before the schedule"
        severity = "note" if is_short_trial(schedule, curve) else finding.severity
        yield replace(finding, message=f"the run ends {how}", severity=severity)


def _decays_at_once(schedule: Schedule, curve: LRCurve) -> Iterator[Finding]:
    """A schedule without a length that counts epochs, and is stepped for each batch."""
    run, (_, epochs, per_epoch) = curve.run_length or 0, schedule.run
    if curve.unit != "step" or curve.schedule_length or not per_epoch or per_epoch < 2:
        return
    soon, last = max(epochs or 0, per_epoch - 1), schedule.last_milestone
    is_over = last is not None and last <= min(soon, run / 4)
    for lrs in changing_lrs(curve):
        peak = lrs.index(max(lrs))
        floor = lrs[-1] if is_over else _MIN_RATE_HALF_WAY * lrs[peak]
        low = next((n for n in range(peak, len(lrs)) if lrs[n] <= floor), None)
        has_halved = min(lrs[peak : soon + 1], default=lrs[peak]) <= lrs[peak] / 2
        if has_halved and low is not None and 2 * low <= run and max(lrs[low:]) <= floor:
            yield SCHEDULE_LENGTH(
                f"the learning rate falls from {rounded(lrs[peak])} to {rounded(lrs[low])} by "
                f"step {low:,}, in epoch {low // per_epoch + 1:,}"
            )


def _endless_warm_up(schedule: Schedule, curve: LRCurve) -> Iterator[Finding]:
    """A warm-up that counts steps, and is stepped for each epoch."""
    if curve.unit != "epoch" or not (epochs := curve.run_length):
        return
    if schedule.run.steps_per_epoch == 1:
        return
    for lrs in changing_lrs(schedule.curve(max(epochs + 1, _MIN_STEPS_OF_WARM_UP))):
        if len(lrs) > epochs and lrs == sorted(lrs) and lrs[-2] < lrs[-1]:
            rate = rounded(lrs[epochs - 1])
            yield SCHEDULE_LENGTH(f"the run ends in its warm-up, at a learning rate of {rate}")


def _expects_and_gets(schedule: Schedule, curve: LRCurve) -> str:
    pace, units = int(curve.setup.stepping.pace), curve.run_length or 0
    noun = "update" if curve.unit == "step" else "epoch"
    how = f"{'one' if pace == 1 else pace} for each {noun}"
    start = schedule.first_position  # above 0 if it is stepped before the update
    steps = count(pace * (units + bool(start and schedule.run_length)), "step")
    gets = f"gets {'' if schedule.run_length else 'at least '}{steps}, {how}"
    length = curve.own_length
    return f"expects {count(length + start, 'step')} and {gets}" if length else gets
