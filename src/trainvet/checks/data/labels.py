"""Labels outside the range of the classes, and the entry for samples without a label."""

from enum import Enum

from trainvet.checks.data.per_sample import findings_of
from trainvet.core.paths import path_text
from trainvet.core.text import listing
from trainvet.core.tree import Path
from trainvet.findings import FindingType, Outcomes, Severity, check
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.fields import Field
from trainvet.loaders.samples.leaves import Leaf
from trainvet.loaders.samples.sample import Sample

LABEL_RANGE = FindingType(
    "label-range",
    "error",
    cause="A label is negative or not below the number of classes, or a binary loss gets a target "
    "outside 0 to 1.",
    cure="Fix the label, or pass --ignore-index if the loss ignores it, or --label if it is "
    "not a label.",
    warning="the label is -1, the number of classes came from the dataset, or no loss was seen "
    "to take it",
)
NO_LABELS = FindingType(
    "no-labels",
    "warning",
    cause="Every label of a sample is ignored: truncation left only -100, or a mask is all void. "
    "Or the classes of masks were divided by 255.",
    cure="Drop such samples, or cut and crop so that some labels are left.",
    note="all masks are 0, and the number of classes is not known",
)
VOID = 255  # by convention, the pixels of a segmentation mask that belong to no class
# In a binary mask without a 1, 255 may be either void or the second class.
OutOfRange = Enum("OutOfRange", "LABEL VOID VOID_OR_CLASS")


@check
def labels_of_sample(sample: Sample) -> Outcomes:
    """Defer a finding for each label out of range, since only the whole pass can judge it."""
    if (number := sample.options.classes.number) is not None:
        for leaf in sample.leaves:
            if leaf.class_counts:
                _defer_out_of_range(sample, leaf, sorted(leaf.class_counts), number)
    return ()


def _defer_out_of_range(sample: Sample, leaf: Leaf, labels: list[int], number: int) -> None:
    classes = sample.options.classes
    wrong = [n for n in labels if not 0 <= n < number and n not in classes.ignored]
    if not wrong:
        return
    shown = listing(list(map(str, labels if len(labels) <= 4 else wrong)), 8)
    held = f"has {{{shown}}}" if leaf.shape else f"is {shown}"
    origin = f" (from {classes.source})" if classes.source else ""
    message = f"{held}; {number:,} classes expected{origin}, 0 to {number - 1:,}"
    kind = OutOfRange.LABEL
    advice = "Cross-entropy fails on it, on a GPU with a device-side assert."
    if wrong == [VOID] and len(leaf.shape) > 1:
        kind = OutOfRange.VOID if number > 2 or 1 in labels else OutOfRange.VOID_OR_CLASS
        advice = "A mask saved as 0 and 255 must be divided by 255."
    elif wrong == [number]:
        advice += " Do the labels count from 1?"
    severity: Severity = "warning" if classes.source or wrong == [-1] else "error"
    hint = f"{advice} {LABEL_RANGE.cure}"
    sample.defer(kind, LABEL_RANGE(message, leaf.path, severity=severity, hint=hint))


@check
def labels_of_pass(sample_pass: SamplePass) -> Outcomes:
    fields, misfits = _label_fields(sample_pass), false_labels(sample_pass)
    for field in fields:
        name, groups = path_text(field.path), sample_pass.groups(OutOfRange.VOID_OR_CLASS, field)
        if sample_pass.groups(OutOfRange.VOID, field):
            groups = []
            yield LABEL_RANGE.skipped(f"{VOID} in {name} was treated as an ignore_index")
        if field.path in misfits:
            yield LABEL_RANGE.skipped(f"{name} does not seem to hold labels; --label checks it")
        elif _count_wrong(field, sample_pass):
            groups += sample_pass.groups(OutOfRange.LABEL, field)
        yield from findings_of(groups, sample_pass)
    if not fields:
        yield LABEL_RANGE.skipped("no field looks like a label; name one with --label")
    elif sample_pass.settings.options.classes.number is None:
        if {field.path for field in fields} - sample_pass.tokens.own_labels:
            yield LABEL_RANGE.skipped("the number of classes is not known; pass --classes")
    elif all(field.classes is None or field.path in misfits for field in fields):
        yield LABEL_RANGE.skipped("the labels are not integers, or are too many to count")


def _label_fields(sample_pass: SamplePass) -> list[Field]:
    """Return the label fields of the samples, and those that only collating makes."""
    own = [field for field in sample_pass.fields.values() if field.role == "label"]
    collated = [field for field in sample_pass.batch_fields.values() if field.role == "label"]
    return own + [field for field in collated if all(field.path != f.path for f in own)]


def false_labels(sample_pass: SamplePass) -> set[Path]:
    """Return the guessed label fields that are mostly out of range, if another one is not."""
    own = list(sample_pass.fields.values())  # The classes of a collated field may not be counted.
    fields = [f for f in _label_fields(sample_pass) if f in own or f.classes is not None]
    paths = {field.path for field in fields if _count_wrong(field, sample_pass) > field.count / 2}
    return set() if sample_pass.settings.options.labels or len(paths) == len(fields) else paths


def _count_wrong(field: Field, sample_pass: SamplePass) -> int:
    """Return the number of samples in which this field has a label out of range."""
    classes, seen = sample_pass.settings.options.classes, list(field.classes or ())
    # Detection counts from 1, and keeps 0 for the background.
    counts_from_one = classes.source and 0 not in field.shape_ranges and min(seen, default=0) > 0
    if counts_from_one and max(seen) == classes.number:
        return 0
    return sum(group.total for group in sample_pass.groups(OutOfRange.LABEL, field))
