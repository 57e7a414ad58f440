"""The findings of an incident that is not finite."""

import math
from collections.abc import Sequence
from dataclasses import replace

from trainvet.checks.loop.incidents import symptoms
from trainvet.checks.loop.incidents.causes import BAD_INPUT_CURE, Explanation, held, told
from trainvet.checks.loop.incidents.lead_up import lead_up
from trainvet.checks.loop.incidents.symptoms import NON_FINITE_STEP
from trainvet.checks.loop.wording import on_batch
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.text import listing, rounded
from trainvet.findings import Finding, Outcomes, Skipped, check
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.replaying.outcome import Diagnosis, Guilty, Replayed

_HOW_TO_REPLAY = "`trainvet replay INCIDENT -- COMMAND` names the operation and the sample."
_LOWER_THE_RATE = "Lower the learning rate, warm it up, or clip the gradients."
_GO_BACK = (
    "The incident's weights have already diverged, so go on from an earlier checkpoint: a replay "
    "cannot show that a lower rate helps."
)
_SAMPLE_CURE = "Look at the values of the sample, and normalise or drop it."
_PREPROCESSING_CURE = (
    "Look at how the data is prepared. Standardising gives NaN for a whole column if that is "
    "constant, or if one of its values is missing."
)
_CLEAN_NOW = (
    "Loaded again, the sample has no such value. If you have fixed it, run the training again, "
    "since a replay uses the batch as it was. Otherwise look at the random transforms."
)
_LR_LEAP_CURE = "Check the scheduler, and whatever else sets the learning rate."


@check
def non_finite_incident(diagnosis: Diagnosis) -> Outcomes:
    """A step that does not go wrong again gives no finding: that is how a fix shows."""
    incident, replayed = diagnosis
    if incident.kind == "spike" or (replayed and replayed.reproduced is False):
        return
    if replayed and replayed.untried:
        yield Skipped(f"the cause at step {incident.step:,}", replayed.untried)
    elif replayed and replayed.untold:
        yield Skipped(f"the samples to blame at step {incident.step:,}", replayed.untold)
    cause = replayed.cause if replayed else None
    rank = incident.rank if replayed is None or replayed.rank is None else replayed.rank
    if cause and cause.is_routine:
        cause = None
    elif replayed and (cause or (replayed.reproduced and incident.kind != "buffer")):
        yield replace(_explained(incident, replayed), rank=rank)
    elif incident.kind != "buffer":
        yield replace(_unexplained(incident, can_replay=replayed is None), rank=rank)
    # A scaler hides the cause from the loss curve, so then the buffers are a harm of their own.
    has_scaler = incident.scale != 1
    is_only_sign = incident.kind in ("buffer", "overflow") and cause is None
    are_restored = incident.kind != "overflow" and incident.action == "skipped"
    if incident.spoilt_buffers and (is_only_sign or (has_scaler and not are_restored)):
        goes_on = incident.action in ("skipped", "continued")
        yield symptoms.bad_buffers(
            incident.step,
            incident.spoilt_buffers,
            has_nan=math.isnan(incident.loss or 0) or math.isnan(cause.value if cause else 0),
            is_skipped=has_scaler and goes_on and incident.kind != "buffer",
            are_restored=are_restored,
            origin=cause.origin if cause else incident.origin,
            samples=replayed.samples if replayed else None,
            rank=rank,
        )


def with_the_curve(incident: Incident, replayed: Replayed) -> Replayed:
    """Blame the divergence, and not ordinary samples, if the curve had already diverged."""
    cause, before = replayed.cause, lead_up(incident.curve)
    is_unusual = (cause and cause.kind == "input") or any(g.outlier for g in replayed.guilty)
    if incident.kind == "spike" or is_unusual or not replayed.guilty:
        return replayed
    overflows = cause is not None and cause.kind in ("overflow", "large")
    if before.has_diverged or (before.events and overflows):
        return replace(replayed, blame="divergence", guilty=(), untold=None)
    return replayed


def guilty_text(guilty: Sequence[Guilty]) -> str:
    """Return text such as "sample 77 (77.png)", or "rows 1, 4 of the batch"."""
    has_samples = all(found.sample is not None for found in guilty)
    names = [
        f"{found.sample if has_samples else found.row}"
        + (f" ({whereabouts(found)})" if whereabouts(found) else "")
        for found in guilty
    ]
    names = list(dict.fromkeys(names))  # A sampler may draw a sample twice.
    text = f"{'s' if names[1:] else ''} {listing(names)}"
    return f"sample{text}" if has_samples else f"row{text} of the batch"


def whereabouts(guilty: Guilty) -> str:
    """Return where to look a sample up, apart from its index in the loader's dataset."""
    index = None if guilty.full_index is None else f"index {guilty.full_index} of the full dataset"
    return ", ".join(filter(None, (index, guilty.file)))


def _symptom(incident: Incident) -> Explanation:
    step, names = incident.step, summarize_names(incident.names)
    if incident.kind == "update":
        return Explanation(symptoms.bad_update(step, names), symptoms.UPDATE_CURE)
    if incident.kind == "loss":
        return Explanation(symptoms.bad_loss(step, incident.loss), NON_FINITE_STEP.cure)
    scale = f", under a scale of {rounded(incident.scale)}" if incident.kind == "overflow" else ""
    what = symptoms.bad_gradients(step, names, has_loss=incident.loss is not None)
    return Explanation(what + scale, NON_FINITE_STEP.cure)


def _unexplained(incident: Incident, can_replay: bool) -> Finding:
    message, hint = _symptom(incident)
    samples = None
    if incident.samples and incident.kind != "update":
        message += f", {on_batch(incident.samples)}"
        if bad := incident.bad_input:
            guilty = [Guilty(n, s) for n, s in enumerate(incident.samples) if n in bad.rows]
            message += f". The input holds {held(bad.value, bad.field)}, for {guilty_text(guilty)}"
            hint, samples = BAD_INPUT_CURE, tuple(found.sample for found in guilty)
    if events := lead_up(incident.curve).events:
        message += f". Before it, {', and '.join(events)}"
    return NON_FINITE_STEP(
        message,
        severity="note" if incident.kind == "overflow" else "error",
        hint=f"{hint} {_HOW_TO_REPLAY}" if can_replay and incident.folder else hint,
        step=incident.step,
        origin=incident.origin,
        samples=samples,
    )


def _explained(incident: Incident, replayed: Replayed) -> Finding:
    cause = replayed.cause
    message, hint = told(cause) if cause else _symptom(incident)
    if cause:
        message = f"at step {incident.step:,}{_whose(replayed)}, {message}"
    else:
        message += _whose(replayed)
    if incident.kind == "buffer":
        message += f". The loss is finite, but not {summarize_names(incident.spoilt_buffers)}"
    is_in_update = cause is not None and cause.origin.phase == "update"
    if replayed.blame == "weights" and cause and cause.kind == "input" and not incident.step:
        message += ". Other samples fail too"
        hint = hint if cause.is_discarded else _PREPROCESSING_CURE
    elif replayed.blame == "weights" and not is_in_update:
        others = "the last good batch fails" if incident.step else "other samples fail"
        message += f". No sample is to blame, since {others} too"
    elif replayed.blame == "divergence":
        message += ". No sample is to blame, since those that fail hold ordinary values"
    elif replayed.blame == "chance":
        others = "with this step's random numbers, a good batch fails"
        message += f". No sample is to blame: {others} too"
    if replayed.is_data_clean_now:
        hint = _CLEAN_NOW
    outlier = next(filter(None, (found.outlier for found in replayed.guilty)), None)
    if outlier and cause and cause.kind in ("overflow", "large"):
        message += (
            f". The sample holds {held(outlier.value, outlier.field)}, while the others stay "
            f"within {rounded(outlier.usual)}"
        )
        hint = f"{_SAMPLE_CURE} If they are right: {hint[0].lower()}{hint[1:]}" if hint else ""
    events, has_lr_leap, _ = lead_up(incident.curve)
    if events and (not replayed.guilty or (cause and cause.kind == "overflow")):
        message += f". Before it, {', and '.join(events)}"
        advice = _LR_LEAP_CURE if has_lr_leap else _LOWER_THE_RATE
        hint = f"{advice} {hint}" if cause and hint else advice
        if replayed.blame in ("weights", "divergence") and not is_in_update:
            hint += f" {_GO_BACK}"
    return NON_FINITE_STEP(
        message,
        hint=hint or (_SAMPLE_CURE if replayed.guilty else _LOWER_THE_RATE),
        step=incident.step,
        origin=cause.origin if cause else incident.origin,
        samples=replayed.samples,
    )


def _whose(replayed: Replayed) -> str:
    if replayed.blame == "size":
        return f", for any batch of {replayed.batch_size}"
    if not replayed.guilty:
        return ""
    text = guilty_text(replayed.guilty)
    if replayed.blame == "all":
        return f", for the whole batch ({text})"
    return f", for {text}" + (" together" if replayed.blame == "together" else "")
