"""Samples of one split that have the same input."""

from trainvet.checks.data.workers import RESAMPLES, evidence_of_no_sharding
from trainvet.checks.scans.copies import DUPLICATES as DUPLICATES
from trainvet.conventions.frameworks import webdataset
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, percent
from trainvet.findings import Outcomes, check
from trainvet.loaders.leaks import overlap
from trainvet.loaders.probed_loader import ProbedLoader
from trainvet.loaders.sample_pass.observations import MAX_SAMPLES_LISTED, sorted_unique
from trainvet.loaders.sample_pass.totals import SamplePass

MAX_EXAMPLES = 3


def is_random(name: str, sample_pass: SamplePass) -> str:
    advice = sample_pass.settings.advice("; turn augmentation off, as --debug may")
    return f"{name} is random, which hides copies{advice}"


@check
def duplicates(probed: ProbedLoader) -> Outcomes:
    sample_pass = probed.sample_pass
    if not probed.pass_with_workers and evidence_of_no_sharding(probed):
        return  # `worker-duplicates` explains them
    if webdataset.resamples(probed.source.dataset):
        yield DUPLICATES.skipped(RESAMPLES)
        return
    if reason := overlap.why_incomparable(sample_pass):
        yield DUPLICATES.skipped(reason)
        return
    by_file, groups = probed.duplicates
    if probed.is_random and not by_file:
        yield DUPLICATES.skipped(is_random("the data", sample_pass))
    elif sample_pass.has_unsplit_batches:
        reason = "some batches cannot be taken apart into samples"
        if not probed.source.is_indexed:
            reason += ", so this report counts each of them as one sample"
        yield DUPLICATES.skipped(reason)
    if not groups:
        return
    examples = [" = ".join(map(str, g if len(g) <= 4 else (*g[:4], "…"))) for g in groups]
    if len(groups) > MAX_EXAMPLES:
        examples[MAX_EXAMPLES:] = ["…"]
    copies, checked = sum(len(group) - 1 for group in groups), sample_pass.checked
    message = (
        f"{copies:,} of {count(checked, 'sample')} ({percent(copies, checked)}) "
        f"{'has' if copies == 1 else 'have'} the same {'file content' if by_file else 'input'} "
        f"as another: {'; '.join(examples)}"
    )
    samples = sorted_unique([sample for group in groups for sample in group])[:MAX_SAMPLES_LISTED]
    if not (probed.source.is_indexed or sample_pass.is_complete) and len(samples) > checked / 2:
        hint = "It may be a stream that starts over."
        yield DUPLICATES(message, severity="note", hint=hint, samples=samples)
    else:
        hint = DUPLICATES.cure + compared_fields(sample_pass, by_file)
        yield DUPLICATES(message, hint=hint, samples=samples)


def compared_fields(sample_pass: SamplePass, by_file: bool) -> str:
    names = [path_text(f.path) for f in sample_pass.input_fields if f.path]
    advice = sample_pass.settings.advice(f" Compared: {listing(names)}; --input names others.")
    return advice if names and not by_file else ""
