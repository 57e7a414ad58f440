"""Datasets that change what they store, or what they have already returned, as they are read."""

from dataclasses import replace

from trainvet.checks.data.workers import STREAM_READS_ONCE
from trainvet.core.text import rounded
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.probed_loader import ProbedLoader, SplitPair
from trainvet.loaders.probes.rereads import Mutation

MUTATED_SAMPLE = FindingType(
    "mutated-sample",
    "warning",
    cause="Reading a sample changes what the dataset stores, so each epoch sees other values, or "
    "every sample is written into one buffer.",
    cure="Copy what is stored, with clone(), copy() or deepcopy, before changing it.",
    error="the next sample overwrites the last, so that a batch holds one sample many times",
)
_HIDDEN = (
    " Workers that restart for each epoch hide this, until persistent_workers or none are used."
)
_OWN_BUFFER = "Make a new array or dict for each sample, or return a copy."


@check
def mutated_sample(probed: ProbedLoader) -> Outcomes:
    source, rereads = probed.source, probed.rereads
    if source.is_stream:  # Only a reused buffer shows there.
        yield MUTATED_SAMPLE.skipped(STREAM_READS_ONCE)
    elif source.is_indexed and rereads is None:
        yield MUTATED_SAMPLE.skipped("no sample could be read again")
    if rereads is None:
        return
    if rereads.overwritten and (source.batch_size or 1) > 1:
        message = "reading the next sample overwrites it, so a whole batch gets that of its last"
        path = rereads.overwritten[0]
        yield MUTATED_SAMPLE(message, path, severity="error", hint=_OWN_BUFFER)
    is_hidden = source.workers and not source.loader.persistent_workers
    for path, mutation in rereads.mutated.items():
        stored = (
            f"dataset.{mutation.attribute}" if mutation.attribute else "what the dataset stores"
        )
        message = f"{_change(mutation)}, since it changes {stored} in place"
        hint = MUTATED_SAMPLE.cure + (_HIDDEN if is_hidden else "")
        yield MUTATED_SAMPLE(message, path or None, hint=hint)


@check
def mutated_sample_in_other_split(pair: SplitPair) -> Outcomes:
    """Report only the fields that were not reported for the audited split."""
    reported = {found.path for found in mutated_sample(pair.audited) if isinstance(found, Finding)}
    for found in mutated_sample(pair.probed_other):
        if isinstance(found, Finding) and found.path not in reported:
            yield replace(found, message=f"in {pair.other_name}, {found.message}")


def _change(mutation: Mutation) -> str:
    amount = mutation.amount
    match mutation.change:
        case "raises":
            return f"the second read of a sample raises {amount}"
        case "removed":
            return "the first read of a sample removes it"
        case "factor" if abs(amount - 0.5) < 1e-6:
            effect = "halves it"
        case "factor":
            effect = f"multiplies it by {rounded(amount)}"
        case "offset":
            effect = f"adds {rounded(amount)} to it"
        case "length":
            effect = f"makes it {'longer' if amount > 0 else 'shorter'} by {abs(amount):,}"
        case _:
            effect = "alters it further"
    return f"each read of a sample {effect}"
