"""A run that goes wrong for good, and values that are not finite although it goes on."""

import math
from collections.abc import Iterator

from trainvet.checkpoints.course import Course
from trainvet.checkpoints.curves import index_at, place_text, step_at, title_of
from trainvet.checkpoints.divergence import Divergence, SeriesValue
from trainvet.checks.files.non_finite import NON_FINITE
from trainvet.core.text import listing, rounded
from trainvet.findings import Finding, FindingType, Outcomes, Severity, check
from trainvet.stats.curves.curve_shapes import broken_from

DIVERGED = FindingType(
    "diverged",
    "warning",
    cause="The loss or the gradient norm becomes NaN or Inf for good, or the loss rises far and "
    "stays there.",
    cure="Resume from the last checkpoint before it, with a lower learning rate or with clipped "
    "gradients.",
    error="the training loss or the weights are not finite",
    note="a harder task would explain the rise too, or the run was resumed from before it",
)
_IF_MEANT = (
    "That is sound if the data or the loss changed there, as in a curriculum or in RL. If not, "
    "resume from a checkpoint before it, with a lower learning rate."
)
_WATCH = "`trainvet watch` names the operation and the sample, if it happens again."


@check
def diverged(course: Course) -> Outcomes:
    curves = course.curves
    if curves.losses and not curves.should_fall:
        reason = f"{curves.losses[0].name} is a running sum"
        reason = "the loss of a GAN or of RL need not fall" if curves.is_gan_or_rl else reason
        yield DIVERGED.skipped(f"{reason}, so only NaN and Inf were looked for")
    if found := course.divergence or course.doubt:
        yield DIVERGED(
            _what_happened(found, course),
            severity=_severity(found, course),
            hint=_IF_MEANT if found.is_doubtful else _advice(found, course),
            step=step_at(*found.start),
        )


def _severity(found: Divergence, course: Course) -> Severity:
    if found.is_doubtful or (course.is_superseded and not course.spoilt):
        return "note"
    is_certain = found.is_certain and not course.is_superseded
    return "error" if is_certain or any(row.non_finite for row in course.spoilt) else "warning"


def _what_happened(found: Divergence, course: Course) -> str:
    """Tell it in order, the cause first."""
    text, (series, index) = "", found.start
    if found.blank:
        text = f"{title_of(found.blank)} has no value from {place_text(series, index)} on, "
        return f"{text}although the log goes on. That is how pandas writes NaN"
    if leap := found.rate_leap:
        before, after = rounded(leap.series.values[leap.at - 1]), rounded(leap.value)
        text = f"the learning rate leaps from {before} to {after} {_when(leap)}. Then "
    if rise := found.rise:
        before, value = rounded(rise.before), found.start.value
        is_leap = value - rise.before > abs(rise.before) / 2
        how = (
            f"leaps from {before} to {rounded(value)}"
            if is_leap
            else f"starts to climb from {before}"
        )
        text += f"{title_of(series)} {how} {_when(found.start)}, and "
    if not (broken := found.broken):
        return f"{text}never recovers: it ends at {rounded(series.values[-1])}"
    text += "" if rise and broken.series is series else f"{title_of(broken.series)} "
    text += f"is {rounded(broken.value)} from {place_text(*broken)} on"
    if _has_gap(broken) and course.file and not rise:
        text += f" (the last good value is at {place_text(broken.series, broken.at - 1)})"
    losses = course.curves.losses
    if course.curves.format == "Trainer" and losses and losses[0].values[-1] == 0:
        text += ". The Trainer logs a loss of 0 for NaN"
    return text


def _has_gap(place: SeriesValue) -> bool:
    steps = place.series.steps
    return place.at > 0 and steps[place.at] - steps[place.at - 1] > 1


def _when(place: SeriesValue) -> str:
    here = place_text(*place)
    if _has_gap(place):
        return f"between {place_text(place.series, place.at - 1)} and {here}"
    return f"at {here}"


def _advice(found: Divergence, course: Course) -> str:
    if course.is_superseded and course.resume_from:
        later = f"A later run goes on without it, up to {course.label(course.resume_from)}."
        left = listing(list(map(course.label, course.spoilt)))
        return f"{later} Left from the diverged one: {left}." if left else later
    if not course.has_all_checkpoints:
        start = "This was saved after that. " if course.spoilt else ""
        start += "Resume from a checkpoint before it"
    elif row := course.resume_from:
        start = f"Resume from {course.label(row)}"
    else:
        start = "No checkpoint is known to be from before it. Start again"
    if found.rate_leap:
        return f"{start}, and check the scheduler and whatever else sets the learning rate."
    advice = f"{start}, with a lower learning rate or with clipped gradients."
    return advice if found.rise or course.curves.format == "watch" else f"{advice} {_WATCH}"


@check
def validation_breaks_alone(course: Course) -> Iterator[Finding]:
    """The checkpoints' own metrics have a finding each already."""
    if course.divergence or not course.file or not course.curves.losses:
        return
    loss = course.curves.losses[0]
    for series in course.curves.validation_losses[:1]:
        if (index := broken_from(series.values)) is None:
            continue
        if math.isfinite(loss.values[max(index_at(loss, series, len(series) - 1), 0)]):
            value = series.values[index]
            message = f"{series.name} is {rounded(value)} from {place_text(series, index)} on, "
            yield NON_FINITE["nan" if math.isnan(value) else "inf"](
                f"{message}while the training loss stays finite",
                hint="Look for float16 in the evaluation, a batch without labels, or running "
                "statistics that `trainvet show` finds not finite.",
                step=step_at(series, index),
            )
