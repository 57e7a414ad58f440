"""Samples and loaders that raise, crash their worker or hang."""

from dataclasses import replace
from functools import partial

from trainvet.checks.data.per_sample import findings_of
from trainvet.core.paths import path_text
from trainvet.core.text import count
from trainvet.findings import Finding, FindingType, Outcomes, Skipped, check
from trainvet.loaders.probed_loader import ProbedLoader
from trainvet.loaders.sample_pass.observations import LoadFailure
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.sample import Sample

SAMPLE_ERROR = FindingType(
    "sample-error",
    "error",
    cause="Loading a sample raises, or the loader raises before its first batch.",
    cure="Training stops at this sample. Fix it, or leave it out.",
)
WORKER_CRASH = FindingType(
    "worker-crash",
    "error",
    cause="A sample kills its process, as with a segmentation fault or too much memory.",
    cure="A DataLoader only says that a worker exited. Fix or remove the sample.",
)
TIMEOUT = FindingType(
    "timeout",
    "error",
    cause="A sample takes longer than `--timeout`. The hint shows where it waits.",
    cure="Training would hang there. If it is only slow, raise --timeout.",
)
BY_CAUSE = {"exception": SAMPLE_ERROR, "crash": WORKER_CRASH, "timeout": TIMEOUT}
_BY_STAGE = {
    "sample": "",
    "batch": "begins a batch that ",
    "start": "starting a worker ",
    "fetch": "each load alone, but fetching them together ",
    "collate": "are in a batch whose collate_fn ",
    "collate a stream": "the collate_fn ",
}
_FEW, _MAX_SHARE_OF_BAD_SAMPLES = 4, 0.1
_IN_MANY = "Training stops at the first of them. With so many, look for one cause in common."
_FORKED = (
    "No sample loaded in a forked process, which this loader does not need. If it works in "
    "training, pass --timeout 0 to read it without one."
)


@check
def unreadable_fields(sample: Sample) -> Outcomes:
    for leaf in sample.leaves:
        if leaf.unread and leaf.unread.code:
            yield SAMPLE_ERROR(f"is unreadable: {leaf.unread.reason}", leaf.path)
        elif leaf.unread:
            yield Skipped("values", f"{path_text(leaf.field)}: {leaf.unread.reason}")


@check
def failed_samples(sample_pass: SamplePass) -> Outcomes:
    may_be_the_fork = not sample_pass.inputs and sample_pass.settings.adds_fork

    def describe(error: LoadFailure, are_many: bool) -> Finding:
        if error.cause == "exception" and are_many:
            return _describe(error, advice=_IN_MANY)
        if error.cause == "timeout" and not sample_pass.settings.has_options:
            return _describe(error, advice="Training would hang there.")
        return _describe(
            error, advice=_FORKED if may_be_the_fork and error.cause != "exception" else ""
        )

    for group in sample_pass.groups(LoadFailure):
        are_many = group.total > max(_MAX_SHARE_OF_BAD_SAMPLES * sample_pass.checked, _FEW)
        found = findings_of([group], sample_pass, partial(describe, are_many=are_many))
        # A group has one type of exception, and a hint ends with its frames.
        by_frames: dict[str, list[Finding]] = {}
        for finding in found:
            by_frames.setdefault(finding.hint, []).append(finding)
        fact = group.first.fact
        is_the_code = fact.cause == "exception" and (are_many or fact.failure.cause)
        for findings in by_frames.values():
            yield from fold_under_first(findings, sample_pass) if is_the_code else findings


def fold_under_first(findings: list[Finding], sample_pass: SamplePass) -> list[Finding]:
    """Fold the findings of one cause under the first. Each keeps its own samples."""
    first, *rest = findings
    if not rest:
        return findings
    failed = sum(len(finding.samples or ()) for finding in findings)
    share = f"{failed:,} of {count(sample_pass.checked, 'sample')}"
    first = replace(first, message=f"{first.message}; {share} fail in this way")
    return [first, *(finding.under(first) for finding in rest)]


@check
def failed_loader(probed: ProbedLoader) -> Outcomes:
    if probed.probe and probed.probe.error and not probed.probe.first_batch_seconds:
        lead = "its samples load one by one, but the loader itself "
        advice = "Look at how its workers start, and at what they must pickle."
        yield _describe(probed.probe.error, lead, advice)


def _describe(error: LoadFailure, lead: str = "", advice: str = "") -> Finding:
    entry, verb = BY_CAUSE[error.cause], "raised " if error.cause == "exception" else ""
    message = f"{lead}{_BY_STAGE[error.stage]}{verb}{error.failure.text}"
    return entry(message, hint=error.failure.hint(advice or entry.cure))
