"""All that a log shows: the events of its steps, and the course of the whole run."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from trainvet.checkpoints.course import Course
from trainvet.checkpoints.curves import Curves, index_at, place_text, step_at, title_of
from trainvet.checkpoints.log_spikes import LoggedSpike, spikes_in
from trainvet.checkpoints.logged_run import LoggedRun, WatchedUpdates, first_non_finite
from trainvet.checks import runs
from trainvet.checks.loop.curve import SPIKE, dead_rate, spike_finding, spikes
from trainvet.checks.loop.incidents.symptoms import NON_FINITE_STEP
from trainvet.checks.loop.updates.no_update import NO_UPDATE
from trainvet.checks.runs.diverged import DIVERGED
from trainvet.checks.runs.stalled import STALLED
from trainvet.core.curves import COLUMN_TITLES
from trainvet.core.text import count
from trainvet.findings import Finding, Outcomes, Severity, Skipped
from trainvet.stats.curves.curve_shapes import is_finite, is_flat
from trainvet.stats.curves.dead_rates import whole_rate

_REPLAY_HINT = "`trainvet replay` on its incident names the line and the sample."
_WATCH_HINT = "Nothing is lost if it is rare. `trainvet watch` names the samples that cause it."


def outcomes_of_log(run: LoggedRun, course: Course | None = None) -> list[Finding | Skipped]:
    """Return the findings of a log. Without a course, it is judged without checkpoints."""
    course = course or Course(run.curves, run.divergence, run.file)
    outcomes = list(runs.CHECKS.run(course))
    causes = {found.code: found for found in outcomes if isinstance(found, Finding)}
    diverged, stalled = causes.get(DIVERGED.code), causes.get(STALLED.code)
    for found in _of_watch(run, run.watched) if run.watched else _of_another_program(course):
        if not isinstance(found, Finding):
            continue
        if diverged and run.watched and _lasts_until(found, diverged):
            found = found.under(diverged)
        elif stalled and found.code == NO_UPDATE.code:
            found = found.under(stalled)
        outcomes.append(found)
    if not len(run.log):
        outcomes.append(Skipped("curves", f"{run.file} has no numbers yet"))
    elif not (run.curves.losses or run.curves.validation_losses):
        outcomes.append(Skipped("curves", f"nothing in {run.file} is named like a loss"))
    return [replace(f, file=run.file) if isinstance(f, Finding) else f for f in outcomes]


def _lasts_until(finding: Finding, diverged: Finding) -> bool:
    is_later = (finding.step or 0) >= (diverged.step or 0)
    return finding.code in (SPIKE.code, NON_FINITE_STEP.code) and is_later


def _of_watch(run: LoggedRun, watched: WatchedUpdates) -> Outcomes:
    for point in dict.fromkeys(filter(None, (watched.spoilt_from, watched.first_bad))):
        name = first_non_finite(point)
        message = f"the {COLUMN_TITLES[name]} is {getattr(point, name)} at step {point.step:,}"
        if point == watched.spoilt_from:
            message += ", and no later step is finite"
        elif point.is_skipped:
            message += ", whose update was not applied"
        else:
            message += ", and the weights survive"
        is_last = point.is_skipped and point.step == run.last_step
        severity: Severity = "error" if point == watched.spoilt_from or is_last else "warning"
        yield NON_FINITE_STEP(message, severity=severity, hint=_REPLAY_HINT, step=point.step)
    yield from spikes(watched)
    for rate in watched.rates:
        yield from dead_rate(rate)


def _of_another_program(course: Course) -> Outcomes:
    """Return the findings of a log that is not `watch`'s, with all spikes under the largest."""
    found = [each for each in spikes_in(course.curves) if _is_before_divergence(each, course)]
    found.sort(key=lambda each: (each.spike.name != "loss", -_size(each)))
    notes = [*map(_spike_note, found), *_passing_nan(course)]
    yield from (note if note is notes[0] else note.under(notes[0]) for note in notes)
    if not course.divergence:
        yield from _dead_rates(course.curves)


def _size(found: LoggedSpike) -> float:
    return (found.spike.peak - found.spike.level) / (abs(found.spike.level) or 1)


def _is_before_divergence(found: LoggedSpike, course: Course) -> bool:
    if not (divergence := course.divergence or course.doubt):
        return True
    end = index_at(found.series, *divergence.start)
    return found.spike.recovered_at is not None and found.spike.recovered_at <= end


def _spike_note(found: LoggedSpike) -> Finding:
    series, spike = found
    note = spike_finding(spike, title=title_of(series), place=partial(place_text, series))
    hint = note.hint if spike.lr_factor or spike.recovered_at is None else _WATCH_HINT
    return replace(note, severity="note", hint=hint, step=step_at(series, spike.step))


def _passing_nan(course: Course) -> Iterator[Finding]:
    for loss in [] if course.divergence else course.curves.losses[:1]:
        if is_finite(loss.values):
            continue
        flags = bytes(map(math.isfinite, loss.values))
        index, number = flags.index(0), flags.count(0)
        if 2 * number < len(loss):  # More often, NaN stands for "not measured in this row".
            more = f", and in {count(number - 1, 'later value')}" if number > 1 else ""
            message = f"{title_of(loss)} is {loss.values[index]} at {place_text(loss, index)}"
            message += f"{more}; the run goes on"
            yield SPIKE(message, severity="note", hint=_WATCH_HINT, step=step_at(loss, index))


def _dead_rates(curves: Curves) -> Outcomes:
    """Tell of a rate of 0 only if the loss is flat too, since a logger may round a small one."""
    if not (curves.rates and curves.losses and curves.rates[0].axis == "step"):
        return
    rates = [whole_rate(series.values, series.steps) for series in curves.rates]
    if all(rate.has_died for rate in rates):
        series, loss = curves.rates[0], curves.losses[0]
        start = max(index_at(loss, series, len(series) - rates[0].dead_steps), 0)
        if is_flat(loss.values, start):
            yield from dead_rate(rates[0])
