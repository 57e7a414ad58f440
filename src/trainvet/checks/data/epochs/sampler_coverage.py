"""Samplers that never draw most of their dataset."""

from dataclasses import replace

from trainvet.core.text import count
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.probed_loader import ProbedLoader, SplitPair
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samplers import has_own_batching, index_sampler, is_stock, sampled_source
from trainvet.loaders.wrappers import length

SAMPLER_COVERAGE = FindingType(
    "sampler-coverage",
    "warning",
    cause="The sampler was built for fewer samples than the dataset has, as with a weight for each "
    "class, so the rest are never drawn. Or it draws evaluation samples with replacement.",
    cure="Build the sampler from the loader's own dataset.",
    note="it was given a range, it draws evaluation samples without weights, or "
    "a sampler of the user's own draws a few samples many times",
)
_WEIGHT_PER_SAMPLE = "Give one weight for each sample, as in class_weights[labels]."
_POSITIONS = (
    "It draws positions in what it was given, and not the items. Build it from the loader's own "
    "dataset, or give a list of indices to SubsetRandomSampler."
)


@check
def sampler_coverage(probed: ProbedLoader) -> Outcomes:
    return filter(None, [_coverage_gap(probed.sample_pass)])


@check
def sampler_coverage_in_other_split(pair: SplitPair) -> Outcomes:
    if found := _coverage_gap(pair.other):
        yield replace(found, message=f"in {pair.other_name}, {found.message}")


def _coverage_gap(sample_pass: SamplePass) -> Finding | None:
    source = sample_pass.source
    if not (source.is_indexed and (size := source.dataset_len)):
        return None
    sampler = index_sampler(source.original)
    name, given = type(sampler).__name__, sampled_source(sampler)
    # A batch sampler of the user's may use its sampler to draw groups, and not samples.
    if given is None or has_own_batching(source.original):
        return _few_drawn_often(sample_pass, name, size)
    is_weighted = is_stock(sampler, "WeightedRandomSampler")
    if (covered := length(given)) is not None and covered < size:
        never = f"{size - covered:,} of {count(size, 'sample')} are never drawn"
        if is_weighted:
            message = f"{name} has {count(covered, 'weight')}, so {never}"
            return SAMPLER_COVERAGE(message, hint=_WEIGHT_PER_SAMPLE)
        message = f"{name} was given a {type(given).__name__} of {covered:,}, so {never}"
        is_meant = isinstance(given, range) and not given.start
        return SAMPLER_COVERAGE(message, severity="note" if is_meant else None, hint=_POSITIONS)
    draws = length(sampler) or size
    if is_weighted and draws <= (source.batch_size or 1) and draws < size / 10:
        message = f"{name} draws only {draws:,} of {count(size, 'sample')} in an epoch"
        return SAMPLER_COVERAGE(message, hint="Its num_samples is the length of a whole epoch.")
    if source.is_evaluation and getattr(sampler, "replacement", False):
        message = f"{name} draws with replacement, so each score leaves out other samples"
        hint = "Unless an estimate is meant, evaluate on each sample once, without a sampler."
        return SAMPLER_COVERAGE(message, severity="warning" if is_weighted else "note", hint=hint)
    return None


def _few_drawn_often(sample_pass: SamplePass, name: str, size: int) -> Finding | None:
    """Report a sampler that draws at most a quarter of the samples, each several times."""
    drawn = sample_pass.drawn_of_dataset
    if drawn is None or drawn > min(size, sample_pass.checked) / 4:
        return None
    draws, hint = sample_pass.checked, "Check that it yields indices of samples."
    message = f"{name} made {draws:,} draws, of only {drawn:,} of {count(size, 'sample')}"
    return SAMPLER_COVERAGE(message, severity="note", hint=hint)
