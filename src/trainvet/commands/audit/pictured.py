"""Choosing the samples that the page shows, and loading them again."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from trainvet.checks.data import load_failures
from trainvet.checks.data.dropped_samples import DROPPED_SAMPLES
from trainvet.checks.data.duplicates import DUPLICATES, MAX_EXAMPLES
from trainvet.checks.data.leaks import LEAK
from trainvet.conventions.dataset_attributes import class_names_of, sample_rate_of
from trainvet.findings import Finding
from trainvet.loaders.probed_loader import ProbedLoader, SplitPair
from trainvet.loaders.probes.named_samples import Arrays, load_again
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.pictures.sheets import DrawOptions, plain_path
from trainvet.user_code.dataset_wrappers import inner_dataset

_MAX_SINGLES, _MAX_PER_FINDING = 12, 4
_NOT_PICTURED = {entry.code for entry in (*load_failures.BY_CAUSE.values(), DROPPED_SAMPLES)}
_IN_PAIRS = {DUPLICATES.code, LEAK.code}


class PicturedSample(NamedTuple):
    sample: Any
    split: str | None  # None for the audited split
    file: str | None
    arrays: Arrays  # empty if it has no image, or is in a stream
    known: DrawOptions  # what its pass found the fields to be


Group = tuple[PicturedSample, ...]  # one sample, or a sample and its copy


def leaked_pairs(pair: SplitPair) -> list[Group]:
    """Return the first few leaks: a sample of the audited split, then its twin in the other."""
    pairs = pair.overlap.pairs[:MAX_EXAMPLES]
    own = _load(pair.audited.sample_pass, [mine for _, mine in pairs], None)
    other = _load(pair.other, [theirs for theirs, _ in pairs], pair.other_name)
    return list(zip(own, other, strict=True))


def count_flagged(findings: Sequence[Finding]) -> int:
    return len({repr(s) for f in findings if f.code not in _NOT_PICTURED for s in f.samples or ()})


def pictured_groups(
    probed: ProbedLoader, findings: Sequence[Finding], leaks: Sequence[Group]
) -> Iterator[Group]:
    sample_pass, codes = probed.sample_pass, {finding.code for finding in findings}
    singles = [
        sample
        for finding in findings
        if finding.code not in _NOT_PICTURED | _IN_PAIRS
        for sample in (finding.samples or ())[:_MAX_PER_FINDING]
    ]
    groups = [(sample,) for sample in dict.fromkeys(singles)][:_MAX_SINGLES]
    if not (_has_images(sample_pass) and probed.source.is_indexed):
        groups = []  # their findings already name their files
    if DUPLICATES.code in codes:
        groups += [group[:2] for group in probed.duplicates.groups[:MAX_EXAMPLES]]
    loaded = iter(_load(sample_pass, list(chain(*groups)), None))
    yield from (tuple(next(loaded) for _ in group) for group in groups)
    if LEAK.code in codes:
        yield from leaks


def _has_images(sample_pass: SamplePass) -> bool:
    fields = sample_pass.fields.values()
    return any(max(field.shape_ranges) > 1 or field.kind == "audio" for field in fields)


def _load(sample_pass: SamplePass, samples: list[Any], split: str | None) -> list[PicturedSample]:
    can_load = samples and sample_pass.source.is_indexed
    loaded = load_again(sample_pass.settings, samples) if can_load else {}
    known = _known(sample_pass) if loaded else DrawOptions()
    return [PicturedSample(each, split, *loaded.get(each, (None, {})), known) for each in samples]


def _known(sample_pass: SamplePass) -> DrawOptions:
    """Return the kinds and box formats of the whole pass: one sample's own would hide its fault."""
    fields = {plain_path(path): field for path, field in sample_pass.fields.items() if field.kind}
    dataset = inner_dataset(sample_pass.source.dataset)
    return DrawOptions(
        readings={path: field.reading for path, field in fields.items()},
        box_formats={path: found for path, field in fields.items() if (found := field.box_format)},
        class_names=class_names_of(dataset),
        dataset_sample_rate=sample_rate_of(dataset),
    )
