"""Transcripts that did not fit into the model's output frames."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from trainvet.checks.data.targets.ctc_lengths import LENGTH_MISMATCH, too_long
from trainvet.core.text import count
from trainvet.findings import Finding, Outcomes, Skipped, check
from trainvet.loaders.sample_pass.observations import sorted_unique

if TYPE_CHECKING:
    from trainvet.loop.observers.losses.ctc import CtcLosses


@check
def ctc_lengths(losses: CtcLosses) -> Outcomes:
    if losses.first is None:
        return
    (step, site), first = losses.first, losses.too_long[0]
    who = "a sample" if first.sample is None else f"sample {first.sample}"
    message = f"in step {step}, {who} {too_long(*first[:3], ' of the output')}"
    if losses.is_zeroed:
        message += ", and zero_infinity makes it 0"
    if losses.too_long[1:]:
        message += f"; {len(losses.too_long):,} of {count(losses.seen, 'transcript')} were too long"
    samples = sorted_unique([x.sample for x in losses.too_long if x.sample is not None])
    yield LENGTH_MISMATCH(
        message,
        severity="warning" if losses.is_zeroed else "error",
        samples=samples or None,
        step=step,
        origin=losses.recorder.origin(site, "forward", "ctc_loss"),
    )


def under_long_transcript(outcomes: Sequence[Finding | Skipped]) -> Iterator[Finding | Skipped]:
    """Fold the infinite loss, and the same fault in the loader, under the step's finding."""
    findings = (outcome for outcome in outcomes if isinstance(outcome, Finding))
    cause = next((f for f in findings if f.code == LENGTH_MISMATCH.code and f.origin), None)
    for outcome in outcomes:
        if cause and isinstance(outcome, Finding) and outcome is not cause:
            is_its_loss = outcome.code == "non-finite-step" and outcome.step == cause.step
            outcome = outcome.under(cause) if is_its_loss or outcome.code == cause.code else outcome
        yield outcome
