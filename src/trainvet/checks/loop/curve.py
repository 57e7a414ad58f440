"""What a run's curve shows as it goes on: spikes, and a learning rate that dies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from trainvet.checks.loop.incidents.diagnosis import guilty_text
from trainvet.checks.loop.updates.no_update import NO_UPDATE
from trainvet.checks.loop.wording import on_batch
from trainvet.checks.setup.schedule_length import SCHEDULE_LENGTH
from trainvet.core.curves import COLUMN_TITLES, Point
from trainvet.core.text import count, rounded
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.stats.curves.curve_events import CurveEvents
from trainvet.stats.curves.dead_rates import Rate
from trainvet.stats.curves.spikes import Spike

if TYPE_CHECKING:
    from trainvet.loop.rehearsal import Rehearsal
    from trainvet.loop.replaying.outcome import Diagnosis

SPIKE = FindingType(
    "spike",
    "warning",
    cause="The loss or the gradient norm leaps far beyond the run's own noise, and stays finite.",
    cure="Look at the batch for a wrong scale or wrong labels. If it is sound, lower the learning "
    "rate or clip the gradients.",
    note="the run recovers within 50 steps, or it is in another program's log",
)
_SOON = 50  # steps. A sound run takes some after a new task, or a new target network in RL.
_MAX_TOLD = 3
_REPLAY_HINT = "`trainvet replay` on its incident looks for the sample that is to blame."


def _has_passed(spike: Spike) -> bool:
    return spike.recovered_at is not None and spike.recovered_at - spike.step <= _SOON


def _is_of_batch(spike: Spike) -> bool:
    return not (spike.is_gradual or spike.lr_factor)


def spike_finding(
    spike: Spike, blame: str = "", title: str = "", place: Callable[[int], str] = "step {:,}".format
) -> Finding:
    """Describe a spike. Another program's log gives its own `title`, and `place` for a step."""
    verb, when = ("grows", "by") if spike.is_gradual else ("leaps", "at")
    owner = f" of optimizer {spike.optimizer}" if spike.optimizer else ""
    message = f"{title or f'the {COLUMN_TITLES[spike.name]}'}{owner} {verb} from "
    message += f"{rounded(spike.level)} to {rounded(spike.value)} {when} {place(spike.step)}"
    if spike.level > 0:
        message += f" ({rounded(spike.value / spike.level, 2)}×)"
    if spike.peak > 2 * spike.value:
        message += f", then to {rounded(spike.peak)}"
    hint = None if _is_of_batch(spike) else "Lower the learning rate, or clip the gradients."
    if spike.lr_factor:
        message += f", after the learning rate rose {rounded(spike.lr_factor, 2)}×"
        hint = "Check the scheduler, and whatever else sets the learning rate."
    message += blame
    if spike.recovered_at is not None:
        message += f"; the run recovers at {place(spike.recovered_at)}"
    elif spike.followed_to is not None:
        message += f"; the run has not recovered by {place(spike.followed_to)}"
    severity = "note" if _has_passed(spike) else SPIKE.severity
    return SPIKE(message, severity=severity, hint=hint, step=spike.step)


def _in_batch(spike: Spike, samples: tuple[object, ...] | None) -> Finding:
    if not (samples and _is_of_batch(spike)):
        return spike_finding(spike)
    return replace(spike_finding(spike, f", {on_batch(samples)}"), samples=samples)


@check
def spike_of_incident(diagnosis: Diagnosis) -> Outcomes:
    incident, replayed = diagnosis
    if incident.spike is None:
        return
    if replayed and replayed.guilty:
        blame = f", because of {guilty_text(replayed.guilty)}"
        finding = replace(spike_finding(incident.spike, blame), samples=replayed.samples)
    elif replayed and replayed.blame in ("weights", "chance") and replayed.reproduced:
        blame = ", also on the batch before, so no sample is to blame"
        finding = spike_finding(incident.spike, blame)
    elif replayed and replayed.reproduced is False:
        return
    else:
        finding = _in_batch(incident.spike, incident.samples)
        if finding.samples and incident.folder and not replayed:
            finding = replace(finding, hint=_REPLAY_HINT)
    yield replace(finding, rank=incident.rank, origin=incident.origin)


@check
def spikes_of_rehearsal(rehearsal: Rehearsal) -> Outcomes:
    events, numbers = CurveEvents(), dict[int, int]()
    found = []
    for update in rehearsal.recorder.updates:
        batches = dict.fromkeys(batch for backward in update.applied for batch in backward.batches)
        point = Point(
            update.step,
            update.loss,
            update.gradient_norm,
            update.lr or None,
            optimizer=numbers.setdefault(id(update.optimizer), len(numbers)),
            is_skipped=update.is_skipped,
            batch_size=sum(batch.size or 0 for batch in batches) or None,
        )
        if spike := events.add(point):
            found.append((spike, tuple(s for batch in batches for s in batch.samples or ())))
    yield from (_in_batch(spike, samples) for spike, samples in found[:_MAX_TOLD])


@check
def spikes(events: CurveEvents) -> Outcomes:
    untold = [spike for spike in events.spikes if not spike.has_incident]
    untold.sort(key=_has_passed)
    # Those with an incident have used up the room, except for spikes that have done harm.
    room = _MAX_TOLD - (len(events.spikes) - len(untold))
    told = max(room, sum(not _has_passed(spike) for spike in untold[:_MAX_TOLD]))
    yield from map(spike_finding, untold[:told])
    if rest := sorted(untold[told:], key=lambda spike: spike.step):
        more = count(len(rest) + events.spike_count - len(events.spikes), "more spike")
        yield SPIKE(f"{more}, from step {rest[0].step:,} on", severity="note", step=rest[0].step)


@check
def dead_rate(rate: Rate) -> Outcomes:
    if not rate.is_dead:  # It has come back since `watch` told of it.
        return
    since = f"from step {rate.dead_from:,} on"
    if rate.is_invalid:
        message = f"the learning rate is {'negative' if rate.lr < 0 else 'NaN'} {since}"
        yield SCHEDULE_LENGTH(message, severity="error", step=rate.dead_from)
    elif rate.peak:
        message = f"the learning rate has fallen from {rounded(rate.peak)} to "
        message += f"{rounded(rate.lr)}, and is too small to move the weights {since}"
        yield SCHEDULE_LENGTH(message, step=rate.dead_from)
    else:
        message = f"the learning rate is 0 in all {count(rate.steps, 'update')}"
        hint = "Check what the scheduler gives, and that it is stepped."
        yield NO_UPDATE(message, severity="warning", hint=hint, step=rate.dead_from)
