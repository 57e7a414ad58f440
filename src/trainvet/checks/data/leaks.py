"""Samples that are in two splits."""

from collections.abc import Iterator
from typing import NamedTuple

from trainvet.checks.data import duplicates
from trainvet.checks.data.duplicates import MAX_EXAMPLES
from trainvet.core.text import count, listing, percent
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.leaks import overlap
from trainvet.loaders.leaks.overlap import Overlap, Way
from trainvet.loaders.probed_loader import SplitPair
from trainvet.loaders.probes.named_samples import file_or_folder_of
from trainvet.loaders.sample_pass.observations import MAX_SAMPLES_LISTED

LEAK = FindingType(
    "leak",
    "warning",
    cause="Another split has a sample with the same input, file content, video or prompt, draws "
    "the same rows of one dataset, or has overlapping windows of one series.",
    cure="The score is then too good. Split by source or by group.",
    note="`check` sees inputs that are about as often equal within the training set",
)


class _Wording(NamedTuple):
    verb: str
    ending: str = ""
    cure: str = LEAK.cure


_TOO_GOOD = "The score is then too good."
_WORDINGS: dict[Way, _Wording] = {
    "input": _Wording("equals"),
    "file": _Wording("equals", ", by their files"),
    "frames": _Wording("is the same video as", ", by all of their frames"),
    "prompt": _Wording("has the prompt of", cure=f"{_TOO_GOOD} Split by prompt, and not by row."),
    "row": _Wording(
        "is the same row as",
        ", since both splits draw from one dataset",
        f"{_TOO_GOOD} Give the samplers or subsets indices that do not overlap.",
    ),
    "window": _Wording(
        "overlaps",
        " lie wholly within windows of the other split",
        f"{_TOO_GOOD} Split the series by time, and then cut each part into windows.",
    ),
}


@check
def leak(pair: SplitPair) -> Outcomes:
    if pair.overlap.pairs:
        yield _describe(pair, pair.overlap)
    yield from map(LEAK.skipped, _reasons_for_misses(pair))


def _reasons_for_misses(pair: SplitPair) -> Iterator[str]:
    """Yield each reason why a sample that is in both splits could have been missed."""
    own, other, name = pair.audited.sample_pass, pair.other, pair.other_name
    reason = None if pair.compares_files else _why_inputs_hide_copies(pair)
    if reason:
        yield reason
    for sample_pass, split in ((own, own.source.split or "the data"), (other, name)):
        if pair.compares_files and sample_pass.has_random_files:
            yield f"a sample of {split} opens other files each time, and only one was compared"
        if not reason and (left := overlap.count_uncompared(sample_pass, pair.compares_files)):
            yield f"{count(left, 'sample')} of {split} failed or had nothing to compare"
        if not reason and (sample_pass.has_unsplit_batches or sample_pass.source.may_hide_batches):
            yield f"what {split} yields was compared whole, and may be batches"
        if sample_pass.drawn_of_dataset is not None:
            yield f"only the samples that the sampler of {split} drew were compared"
        if sample_pass.source.unread_loaders:
            yield f"only the first loader of {split} was compared"
    if own.settings.has_options and not (own.is_complete and other.is_complete):
        yield f"only the samples read were compared, {other.checked:,} of them from {name}"


def _why_inputs_hide_copies(pair: SplitPair) -> str | None:
    own, other, name = pair.audited.sample_pass, pair.other, pair.other_name
    if reason := overlap.why_incomparable(own):
        return reason
    if other.has_indices_as_samples or not any(other.inputs):
        return f"no input of {name} could be read"
    if pair.audited.is_random or pair.probed_other.is_random:
        return duplicates.is_random("the data" if pair.audited.is_random else name, own)
    if overlap.have_unlike_inputs(own, other):
        return f"the inputs of {name} have other fields, shapes or dtypes, which hides copies"
    sources = (own.source, other.source)
    if any(s.loader is None and not isinstance(s.batches, list | tuple) for s in sources):
        return "without a DataLoader it is not known whether augmentation hides copies"
    return None


def _describe(pair: SplitPair, found: Overlap) -> Finding:
    own, name, wording = pair.name, pair.other_name, _WORDINGS[found.way]
    examples = found.pairs[: MAX_EXAMPLES if found.way in ("input", "file") else 2]
    message = listing([f"{name}[{b}] {wording.verb} {own}[{a}]" for b, a in examples])
    if (more := max(len(found.pairs), found.shared) - len(examples)) > 0:
        message += f", and {more:,} more"
    share = percent(found.shared, found.compared)
    taken = "drawn" if found.way == "row" else "read"
    message += f": {found.shared:,} of the {found.compared:,} {taken} from {name} ({share})"
    hint = _files_of_first(pair, found) + wording.cure
    if found.way == "input":
        hint += duplicates.compared_fields(pair.audited.sample_pass, by_file=False)
    return LEAK(message + wording.ending, hint=hint, samples=found.samples[:MAX_SAMPLES_LISTED])


def _files_of_first(pair: SplitPair, found: Overlap) -> str:
    sides = (pair.other_name, pair.other), (pair.name, pair.audited.sample_pass)
    places = []
    for (name, sample_pass), sample in zip(sides, found.pairs[0], strict=True):
        if not (place := file_or_folder_of(sample_pass.settings, sample)):
            return ""
        places.append(f"{name}[{sample}] is from {place}")
    return f"{', and '.join(places)}. "
