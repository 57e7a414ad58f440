"""Samples that are in two splits."""

from trainvet.checks.data import duplicates
from trainvet.checks.data.duplicates import MAX_EXAMPLES
from trainvet.core.text import listing, percent
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.overlap import Overlap, find_overlap, has_file_per_sample
from trainvet.loaders.probed_loader import SplitPair
from trainvet.loaders.sample_pass.observations import MAX_SAMPLES_LISTED

LEAK = FindingType(
    "leak",
    "warning",
    cause="Another split has a sample with the same input, or the same file content.",
    cure="The score is then too good. Split by source or by group.",
)


@check
def leak(pair: SplitPair) -> Outcomes:
    own, other, name = pair.audited.sample_pass, pair.other, pair.other_name
    reason = duplicates.why_incomparable(own)
    if not (reason or any(other.inputs)):
        reason = f"no input of {name} could be read"
    overlaps = [] if reason else [find_overlap(own, other, by_file=False)]
    if has_file_per_sample(own) and has_file_per_sample(other):
        # The splits may prepare one file in different ways, with or without randomness.
        overlaps.append(find_overlap(own, other, by_file=True))
    elif reason or pair.audited.is_random or other.is_random:
        random_split = "the data" if pair.audited.is_random else name
        yield LEAK.skipped(reason or duplicates.IS_RANDOM.format(random_split))
    if any(found.pairs for found in overlaps):
        yield _describe(pair, max(overlaps, key=lambda found: len(found.samples)))
    if not (own.is_complete and other.is_complete):
        reason = f"only the samples read were compared, {other.checked:,} of them from {name}"
        yield LEAK.skipped(reason)
    yield from (LEAK.skipped(r) for r in other.source.remarks if r not in own.source.remarks)


def _describe(pair: SplitPair, found: Overlap) -> Finding:
    own, name, read = pair.audited.source.split or "train", pair.other_name, pair.other.checked
    message = listing([f"{name}[{b}] equals {own}[{a}]" for b, a in found.pairs[:MAX_EXAMPLES]])
    if len(found.pairs) > MAX_EXAMPLES:
        message += f", and {len(found.pairs) - MAX_EXAMPLES:,} more"
    share = percent(found.shared, read)
    message += f": {found.shared:,} of the {read:,} read from {name} ({share})"
    if found.by_file:
        message += ", by their files"
    hint = LEAK.cure + duplicates.compared_fields(pair.audited.sample_pass, found.by_file)
    return LEAK(message, hint=hint, samples=found.samples[:MAX_SAMPLES_LISTED])
