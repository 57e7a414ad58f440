"""Samples that never reach a batch."""

from dataclasses import replace

from trainvet.checks.data.per_sample import findings_of
from trainvet.core.text import count
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.probed_loader import ProbedLoader, SplitPair
from trainvet.loaders.sample_pass.observations import NoneSample
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samplers import index_sampler, is_shuffled
from trainvet.loaders.wrappers import length

DROPPED_SAMPLES = FindingType(
    "dropped-samples",
    "warning",
    cause="`drop_last` leaves samples out of evaluation, the collate function accepts a sample "
    "that is `None`, or the loader skips one that raises.",
    cure="Set drop_last=False for evaluation, or the score changes with the batch size.",
    note="`drop_last` leaves the same samples out of every epoch of unshuffled training",
)


@check
def none_samples(sample_pass: SamplePass) -> Outcomes:
    hint = "If None replaces a sample that failed to load, that sample is never used."
    finding = DROPPED_SAMPLES("is None, and the collate function accepts it", hint=hint)
    return findings_of(sample_pass.groups(NoneSample), sample_pass, lambda _: finding)


@check
def drop_last(probed: ProbedLoader) -> Outcomes:
    return filter(None, [_dropped(probed.sample_pass)])


@check
def drop_last_in_other_split(pair: SplitPair) -> Outcomes:
    if pair.other.source.is_evaluation and (finding := _dropped(pair.other)):
        yield replace(finding, samples=None)


def _dropped(sample_pass: SamplePass) -> Finding | None:
    source = sample_pass.source
    if not source.drops_last:
        return None
    total, dropped, samples = sample_pass.checked, sample_pass.dropped, None
    if source.is_indexed:
        total = length(index_sampler(source.loader)) or 0
        size = source.batch_size
        dropped = total % size if size else 0
        if not is_shuffled(index_sampler(source.original)):
            samples = tuple(range(total - dropped, total))
    # In training it is usual, and harmless if each epoch drops other samples.
    if not dropped or not (source.is_evaluation or samples):
        return None
    where = f" of {source.split}" if source.split else ""
    message = f"drop_last leaves out {dropped:,} of the {count(total, 'sample')}{where}"
    if source.split is None or source.is_evaluation:
        return DROPPED_SAMPLES(message, samples=samples)
    hint = "Without shuffling they are the same ones in every epoch."
    return DROPPED_SAMPLES(message, severity="note", hint=hint, samples=samples)
