"""What `audit` finds in a loader, cut down to what belongs in the report on a whole script."""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainvet.checks.data.index_limits import TOKEN_RANGE
from trainvet.checks.data.labels import LABEL_RANGE
from trainvet.core.text import listing
from trainvet.findings import Finding, Outcomes, Skipped
from trainvet.loaders.probed_loader import ProbedLoader, SplitPair
from trainvet.loaders.sample_pass.observations import sorted_unique
from trainvet.loaders.samples.fields import Field
from trainvet.loop.observers.index_ranges import BadIndices, IndexRanges

_MAX_SHARE_OF_OTHER_CLASSES = 0.4
_MAX_SHARE_OF_SLIPS = 0.1
_MAX_DISCRETE_VALUES = 32
_BY_CHANCE = "Inputs like these can be equal by chance, so they need not be copies."


def one_per_field(outcomes: Outcomes) -> list[Finding | Skipped]:
    """Merge the findings on samples that have the same fault in the same field."""
    groups: dict[object, list[Finding]] = {}
    others = list[Finding | Skipped]()
    for outcome in outcomes:
        if isinstance(outcome, Finding) and outcome.samples and outcome.path is not None:
            groups.setdefault((outcome.code, outcome.severity, outcome.path), []).append(outcome)
        else:
            others.append(outcome)
    found = [_merged(*group) for group in groups.values()]
    # In a language model, each token is a label too.
    tokens = {(f.path, f.samples) for f in found if f.code == TOKEN_RANGE.code}
    once = (f for f in found if f.code != LABEL_RANGE.code or (f.path, f.samples) not in tokens)
    return [*once, *others]


def _merged(first: Finding, *rest: Finding) -> Finding:
    more = sorted_unique([sample for finding in rest for sample in finding.samples or ()])
    if not more:
        return first
    also = f"; likewise sample{'s' if len(more) > 1 else ''} {listing(list(map(str, more)))}"
    samples = sorted_unique([*(first.samples or ()), *more])
    return replace(first, message=first.message + also, samples=samples)


def is_all_of_a_fault(
    outcome: Finding | Skipped, faults: Iterable[BadIndices], checked: int
) -> bool:
    """Whether it only adds that a field which has failed in a step is wrong throughout."""
    if not (isinstance(outcome, Finding) and outcome.code in IndexRanges.codes):
        return False
    is_throughout = len(outcome.samples or ()) > max(checked * _MAX_SHARE_OF_SLIPS, 1)
    return is_throughout and any(fault.limit.path == outcome.path for fault in faults)


def by_head_of_training(outcomes: Outcomes, checked: int) -> Outcomes:
    """Soften label-range for labels that reach no loss: retrieval validates on other classes."""
    for outcome in outcomes:
        if not (isinstance(outcome, Finding) and outcome.code == LABEL_RANGE.code):
            yield outcome
        elif len(outcome.samples or ()) > checked * _MAX_SHARE_OF_OTHER_CLASSES:
            yield LABEL_RANGE.skipped("its classes seem to be others than those of training")
        else:
            yield replace(outcome, severity="warning")


def as_chance(outcomes: Outcomes, code: str) -> Outcomes:
    for outcome in outcomes:
        if isinstance(outcome, Finding) and outcome.code == code:
            outcome = replace(outcome, severity="note", hint=_BY_CHANCE)
        yield outcome


def chance_of_equal_input(probed: ProbedLoader) -> float:
    """Return how likely a new sample is to equal one of these, without being a copy of it.

    By Good and Turing, that is the share of samples that have an equal. But real values are equal
    only if they are copies, unless all rows are drawn from a few.
    """
    (by_file, groups), read = probed.duplicates, probed.sample_pass
    if by_file or not groups:
        return 0.0
    repeated = sum(map(len, groups))
    is_discrete = all(_is_discrete(f) for f in read.fields.values() if f.role == "input")
    has_few_rows = repeated - len(groups) > read.checked * 2 / 3
    return repeated / read.checked if is_discrete or has_few_rows else 0.0


def _is_discrete(field: Field) -> bool:
    """Whether it holds a few whole numbers, such as categories or a short run of tokens."""
    is_short = any(math.prod(shape) <= _MAX_DISCRETE_VALUES for shape, _ in field.shapes)
    values = array("d", field.summary.sample) if field.summary else ()
    return is_short and all(value.is_integer() for value in values)


def overlaps_by_chance(pair: SplitPair) -> bool:
    expected = chance_of_equal_input(pair.audited) * pair.other.checked
    return expected > 0 and pair.overlap.way == "input" and pair.overlap.shared <= 2 * expected + 2


def skipped_once(skips: Iterable[tuple[str, Skipped]]) -> Iterator[Skipped]:
    """Merge equal skips of several loaders, each of which is given with its loader's name."""
    names: dict[Skipped, list[str]] = {}
    for name, skip in skips:
        names.setdefault(skip, []).append(name)
    for skip, loaders in names.items():
        yield replace(skip, check=f"{skip.check} of {listing(list(dict.fromkeys(loaders)))}")
