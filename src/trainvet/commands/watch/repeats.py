"""Folding the findings of a fault that comes back in a long run."""

from collections.abc import Iterable
from dataclasses import replace

from trainvet.checks.loop.curve import SPIKE
from trainvet.checks.loop.incidents.symptoms import NON_FINITE_STEP
from trainvet.checks.loop.updates.non_finite import SKIPPED_STEPS
from trainvet.core.text import listing
from trainvet.findings import Finding
from trainvet.loop.watching.late.facts import SkippedRun

_MIN_BATCHES = 3  # Two often share a sample by chance.


def fold_spikes(findings: list[Finding]) -> list[Finding]:
    """Fold the notes on spikes under the first, which names a sample that all batches have."""
    notes = [f for f in findings if (f.code, f.severity) == (SPIKE.code, "note") and f.samples]
    if len(notes) < 2:
        return findings
    first, *later = sorted(notes, key=lambda found: found.step or 0)
    told = first
    common = tuple(s for s in first.samples or () if all(s in (f.samples or ()) for f in later))
    if common == first.samples or (common and len(notes) >= _MIN_BATCHES):
        samples = f"{'samples' if common[1:] else 'sample'} {listing(list(map(str, common)))}"
        message = f"{first.message}. Each later spike's batch has {samples} too"
        told = replace(first, message=message, samples=common)
    return [told if f is first else f.under(first) if f in later else f for f in findings]


def fold_overflows(findings: list[Finding], facts: Iterable[object]) -> list[Finding]:
    """Fold the incidents of steps that were skipped in a row under the finding on those steps."""
    for skips in (fact for fact in facts if isinstance(fact, SkippedRun)):
        within = [f for f in findings if f.step in range(skips.step, skips.last_step + 1)]
        overflows = [f for f in within if f.code == NON_FINITE_STEP.code]
        if (run := next((f for f in within if f.code == SKIPPED_STEPS.code), None)) is None:
            continue
        told = run
        if cause := next((f for f in overflows if f.severity == "error"), None):  # from a replay
            message = f"{run.message}: {cause.message}"
            told = replace(
                run, message=message, hint=cause.hint, origin=cause.origin, samples=cause.samples
            )
        rest = (f for f in findings if f is not cause)
        findings = [told if f is run else f.under(run) if f in overflows else f for f in rest]
    return findings
