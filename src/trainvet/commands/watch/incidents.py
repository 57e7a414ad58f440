"""Which of a run's incidents are replayed, and how they are told so that each cause comes once."""

from collections.abc import Sequence
from dataclasses import replace

from trainvet.checks.loop.incidents.diagnosis import guilty_text
from trainvet.commands.watch.outcomes import findings_in, outcomes_of, shown_path
from trainvet.core.text import shell_quote
from trainvet.findings import Finding, Ignore, Skipped
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.replaying.outcome import Diagnosis

_LARGE_LEAP = 20  # times the usual value
_MAX_STEPS_AFTER_SPIKE = 10


def chief_incident(incidents: Sequence[Incident], rules: Ignore) -> Incident | None:
    """Return the incident that is most worth a replay.

    That is the first that is not finite, or else the largest spike that has a batch to search. A
    spike that the run recovers from must be large, since a replay starts the script again.
    """

    def is_worthy(incident: Incident) -> bool:
        findings = findings_in(outcomes_of(Diagnosis(incident)), rules)
        if incident.spike:
            is_large = incident.leap >= _LARGE_LEAP
            return any(f.samples and (is_large or f.severity != "note") for f in findings)
        return bool(findings)

    def order(incident: Incident) -> tuple[bool, bool, bool, float]:
        is_overflow, lacks_weights = incident.kind == "overflow", bool(incident.lacks_weights)
        return bool(incident.spike), is_overflow, lacks_weights, -incident.leap

    kept = [incident for incident in incidents if incident.folder]
    return min(filter(is_worthy, kept), key=order, default=None)


def spike_to_replay(
    incidents: Sequence[Incident], chief: Diagnosis, rules: Ignore
) -> Incident | None:
    """Return a spike just before, whose outlier may have wrecked the weights in a finite step."""
    first = chief.incident.step - _MAX_STEPS_AFTER_SPIKE
    spikes = [found for found in incidents if _leads_to(found, chief) and found.step >= first]
    return chief_incident(spikes, rules)


def outcomes_of_incidents(
    incidents: Sequence[Incident], diagnoses: Sequence[Diagnosis], command: str | None
) -> list[Finding | Skipped]:
    """Return all their outcomes. `diagnoses` has the chief's, then that of `spike_to_replay`."""
    if not diagnoses:
        return [found for incident in incidents for found in outcomes_of(Diagnosis(incident))]
    chief, *of_spikes = map(_as_evidence, diagnoses)
    diagnosed = [diagnosis.incident for diagnosis in diagnoses]
    outlier = next((d for d in of_spikes if d.replayed and d.replayed.guilty), None)
    if outlier and chief.replayed:  # It must not say that no sample is to blame.
        chief = chief._replace(replayed=replace(chief.replayed, blame="unknown"))
    # Without its folder, the finding leaves it to `_next_steps` to say how to replay.
    outcomes = outcomes_of(chief._replace(incident=replace(chief.incident, folder=None)))
    if first := next((found for found in outcomes if isinstance(found, Finding)), None):
        told = _after_spike(first, outlier) if outlier else first
        hint = "\n".join([told.hint, *_next_steps(outlier or chief, command)])
        outcomes[outcomes.index(first)] = replace(told, hint=hint)
    untold = [diagnosis for diagnosis in of_spikes if diagnosis is not outlier]
    for other in (*untold, *(Diagnosis(each) for each in incidents if each not in diagnosed)):
        for found in outcomes_of(other):
            if first and isinstance(found, Finding):
                is_climb = _leads_to(other.incident, chief) and not found.samples
                if is_climb or _is_repeat(other.incident, chief):
                    found = found.under(first)
            outcomes.append(found)
    if chief.replayed and chief.replayed.files:  # what the guard could not stop
        outcomes += outcomes_of(chief.replayed.files)
    return outcomes


def _as_evidence(diagnosis: Diagnosis) -> Diagnosis:
    """Count a replay that does not fail as not tried, since the step did fail in the run."""
    replayed = diagnosis.replayed
    if replayed and replayed.reproduced is False:
        replayed = replace(replayed, reproduced=None, untried="it was not reproduced in a replay")
    return Diagnosis(diagnosis.incident, replayed)


def _leads_to(incident: Incident, chief: Diagnosis) -> bool:
    """Whether it is a spike that lasts until a non-finite step for which no sample is to blame."""
    if chief.incident.spike or not (chief.replayed and chief.replayed.reproduced):
        return False
    lasts = incident.spike is not None and incident.spike.recovered_at is None
    return lasts and incident.step <= chief.incident.step and not chief.replayed.guilty


def _is_repeat(incident: Incident, chief: Diagnosis) -> bool:
    """Whether its batch holds a sample that is already blamed, as it will in each epoch."""
    guilty = (chief.replayed and chief.replayed.samples) or ()
    has_guilty = any(sample in guilty for sample in incident.samples or ())
    return has_guilty and incident.kind == chief.incident.kind


def _after_spike(finding: Finding, spike: Diagnosis) -> Finding:
    assert spike.replayed
    cause = f"step {spike.incident.step:,} is finite, but wrecks the weights because of "
    return replace(
        finding,
        message=f"{cause}{guilty_text(spike.replayed.guilty)}. Then, {finding.message}",
        hint="Look at the values and the labels of that data. Clipping the gradients limits the "
        "harm that an outlier can do.",
        samples=spike.replayed.samples,
    )


def _next_steps(diagnosis: Diagnosis, command: str | None) -> list[str]:
    """Return the commands to replay and to resume, as lines of a hint that can be pasted."""
    incident, replayed = diagnosis
    folder = shown_path(incident.folder or "")
    lines = []
    if command or incident.world_size > 1:  # A notebook has no command line.
        replay = f"trainvet replay {shell_quote(folder)} -- {command or 'COMMAND'}"
        lines += ["# To replay the step, also to try a fix:", replay]
    are_weights_bad = incident.kind == "update" or (replayed and replayed.blame == "weights")
    has_recovered = incident.spike and incident.spike.recovered_at is not None
    if not (are_weights_bad or has_recovered or incident.lacks_weights):
        lines += [
            "# To go on from just before it:",
            f"trainvet.training.resume({folder!r}, {incident.resume_arguments})",
        ]
    return lines
