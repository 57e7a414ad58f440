"""Splits that give one class different numbers."""

from collections.abc import Iterable

from trainvet.core.text import listing
from trainvet.findings import Finding, FindingType, Outcomes, Skipped, check
from trainvet.loaders.inspection.class_maps import ClassMap, class_maps, vocabularies
from trainvet.loaders.probed_loader import SplitPair
from trainvet.loaders.sample_pass.totals import SamplePass

CLASS_MAP = FindingType(
    "class-map",
    "warning",
    cause="Two splits give one class or word different numbers, as when a folder is missing from "
    "one, or each builds its own vocabulary.",
    cure="The score then counts right answers as wrong. Build every split from the training set's "
    "map of names to numbers.",
    note="the splits have no name in common",
)


@check
def class_map(pair: SplitPair) -> Outcomes:
    passes = pair.audited.sample_pass, pair.other
    yield from _other_vocabulary(pair)
    own, other = (class_maps(each.source.dataset) for each in passes)
    if bool(own) != bool(other):
        name = pair.other_name if own else pair.name
        yield CLASS_MAP.skipped(f"{name} does not say which name each label stands for")
    if not (own and other) or any(map(_is_renumbered, passes, (own, other))):
        return
    # The parts of one split may be meant to differ, so it is enough that one of them agrees.
    for theirs in other:
        if all(_conflicts(mine, theirs) for mine in own):
            yield _outcome(pair, own[0], theirs)
            return


def _other_vocabulary(pair: SplitPair) -> Outcomes:
    own, other = (vocabularies(each.source.dataset) for each in (pair.audited, pair.other))
    for name, mine in own.items():
        theirs = other.get(name, {})
        word = next((w for w, n in mine.items() if theirs.get(w, n) != n), None)
        if word is not None:
            message = f"the word {word!r} is {mine[word]:,} in {pair.name} and {theirs[word]:,} in "
            hint = "Build the vocabulary once, from the training set, and give it to every split."
            yield CLASS_MAP(f"{message}{pair.other_name}: each has its own `{name}`", hint=hint)
            return


def _conflicts(mine: ClassMap, theirs: ClassMap) -> bool:
    return bool(_shifted(mine, theirs)) or not _folded(mine).keys() & _folded(theirs).keys()


def _folded(found: ClassMap) -> dict[str, int]:
    return {name.casefold(): number for name, number in found.numbers.items()}


def _shifted(mine: ClassMap, theirs: ClassMap) -> list[tuple[str, int, int]]:
    """Return each name that has two numbers, with both."""
    folded = _folded(theirs)
    both = (
        (name, number, theirs.numbers.get(name, folded.get(name.casefold(), number)))
        for name, number in mine.numbers.items()
    )
    return [(name, own, other) for name, own, other in both if own != other]


def _is_renumbered(sample_pass: SamplePass, maps: Iterable[ClassMap]) -> bool:
    """Whether its labels are evidently not the numbers of its map."""
    numbers = {number for found in maps for number in found.numbers.values()}
    seen = [set(f.classes) for f in sample_pass.all_fields if f.classes and 0 in f.shape_ranges]
    ignored = sample_pass.settings.options.classes.ignored
    return bool(seen) and not any(labels - ignored <= numbers for labels in seen)


def _outcome(pair: SplitPair, mine: ClassMap, theirs: ClassMap) -> Finding | Skipped:
    own, other = pair.name, pair.other_name
    if repr(mine.label_transform) != repr(theirs.label_transform):
        return CLASS_MAP.skipped(f"{own} and {other} differ, but a target_transform may mend that")
    if not (shifted := _shifted(mine, theirs)):
        first, second = (_names(found.numbers) for found in (mine, theirs))
        hint = "That is right for retrieval or few-shot learning. For a classifier, check that "
        hint += "equal numbers mean the same class."
        message = f"{own} has the classes {first}, and {other} has {second}"
        return CLASS_MAP(message, severity="note", hint=hint)
    name, number, other_number = shifted[0]
    message = f"{name!r} is {number:,} in {own} and {other_number:,} in {other}"
    if shifted[1:]:
        message += f", and {len(shifted) - 1:,} more of {len(mine.numbers):,} classes differ too"
    lacking = [
        f"{split} lacks {_names(absent)}"
        for split, has, wants in ((other, theirs, mine), (own, mine, theirs))
        if (absent := [name for name in wants.numbers if name not in has.numbers])
    ]
    cause = ", and ".join(lacking) or "they are in another order"
    hint = "The score counts right answers as wrong. Give every split the training set's "
    return CLASS_MAP(
        f"{message}: {cause}", hint=f"{hint}`{mine.attribute}`, and number its labels by that."
    )


def _names(names: Iterable[str]) -> str:
    return listing(list(map(repr, names)), 3)
