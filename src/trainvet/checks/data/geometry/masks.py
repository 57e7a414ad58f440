"""Class masks that were resized like photographs, and those that have no labels left."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from math import prod

from trainvet.checks.data.labels import NO_LABELS, VOID
from trainvet.checks.data.per_sample import findings_of, one_for_all
from trainvet.conventions.image_axes import MIN_SIDE
from trainvet.core.dtypes import Array
from trainvet.core.text import listing, rounded
from trainvet.findings import Finding, FindingType, Outcomes, check
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.fields import Field
from trainvet.loaders.samples.kinds import gathered
from trainvet.loaders.samples.leaves import Leaf
from trainvet.loaders.samples.sample import Sample
from trainvet.stats.pictures.mask_borders import borders_of, without_interior

MASK_BLENDED = FindingType(
    "mask-blended",
    "warning",
    cause="A class mask has values that occur only along borders, between those of the two sides, "
    "as after bilinear or bicubic resizing.",
    cure="Resize and rotate masks with nearest-neighbour interpolation, and store them as PNG.",
    error="its values are also outside the classes that were given",
    note="the mask is between 0 and 1, or a single value could be a class for borders",
)
_Seen = Enum("_Seen", "BLENDED IGNORED WITH_BORDERS CLASS_BELOW_VOID")
_MIN_RAMPS, _MIN_SHARE_OF_RAMPS = 3, 0.15
_MIN_SHARE_OF_MASKS = 0.2  # a thin object may lie between two classes by chance
_MAX_NOTED_VALUES = 4
_MIN_MASKS, _MIN_PIXELS, _MAX_DIVIDED_CLASS = 8, 1024, 100


@check
def masks_of_sample(sample: Sample) -> Outcomes:
    for leaf, values in gathered(sample.leaves, "class-mask", sample.is_batch):
        if values.ndim > 2 and values.shape[-1] <= MIN_SIDE:
            values = values[..., 0]  # of channels that come last
        if values.ndim >= 2 and values.dtype.kind != "b":
            _note_ignored(sample, leaf, values)
            _note_blending(sample, leaf, values)
    return ()


def _note_ignored(sample: Sample, leaf: Leaf, values: Array) -> None:
    assert leaf.notes
    options, counts = sample.options, leaf.notes.counts
    of_loss = {limit.ignored for limit in options.limits if limit.path == leaf.path}
    ignored = {VOID, -1, *options.classes.ignored, *of_loss}
    if not counts[_Seen.CLASS_BELOW_VOID]:
        counts[_Seen.CLASS_BELOW_VOID] += int(((values > 0) & (values < VOID)).any())
    is_stacked = sample.is_batch and leaf.path == leaf.field and values.ndim > 2
    for mask in values if is_stacked else [values]:
        if (first := mask.flat[0].item()) in ignored and (mask == first).all():
            message = f"has a mask in which every pixel is {first:g}, which is ignored"
            hint = "It teaches nothing, and a batch of such masks has a loss of NaN. Drop it, or "
            hint += "crop it again."
            is_sure = first != VOID or VOID in options.classes.ignored | of_loss
            finding = NO_LABELS(message, leaf.path, hint=hint)
            sample.defer((_Seen.IGNORED, sample.is_batch, is_sure), finding)


def _note_blending(sample: Sample, leaf: Leaf, values: Array) -> None:
    assert leaf.notes
    counts, borders = leaf.notes.counts, borders_of(values)
    counts[_Seen.WITH_BORDERS] += borders.crossings >= _MIN_RAMPS
    if borders.ramps < max(_MIN_RAMPS, _MIN_SHARE_OF_RAMPS * borders.crossings):
        return
    if not (thin := without_interior(values, borders.between).tolist()):
        return
    counts[_Seen.BLENDED] += 1
    if len(leaf.notes.rows) < _MAX_NOTED_VALUES:
        leaf.notes.rows += set(thin[:_MAX_NOTED_VALUES]) - set(leaf.notes.rows)
    shown = listing(list(dict.fromkeys(rounded(value, 3) for value in thin)), 4)
    message = f"has {shown} only along borders, between the values of the two sides"
    sample.defer((_Seen.BLENDED, sample.is_batch), MASK_BLENDED(message, leaf.path))


@check
def masks_of_pass(sample_pass: SamplePass) -> Outcomes:
    own = [f for field in sample_pass.fields.values() for f in _of_field(field, sample_pass, False)]
    yield from own
    for field in sample_pass.batch_fields.values():
        found = _of_field(field, sample_pass, True)
        yield from (finding for finding in found if all(finding.code != f.code for f in own))


def _of_field(field: Field, sample_pass: SamplePass, is_batch: bool) -> Iterator[Finding]:
    counts, classes = field.notes.counts, sample_pass.settings.options.classes.number
    blended = sample_pass.groups((_Seen.BLENDED, is_batch), field)
    is_blended = counts[_Seen.BLENDED] >= max(1, _MIN_SHARE_OF_MASKS * counts[_Seen.WITH_BORDERS])
    if blended and is_blended:
        yield _blended(field, one_for_all(blended, sample_pass))
    if field.kind == "class-mask" and field.count >= _MIN_MASKS:
        yield from _divided(field, classes)
    ignored = sample_pass.groups((_Seen.IGNORED, is_batch, True), field)
    has_many = (classes or 0) > 2 or not is_blended
    if counts[_Seen.CLASS_BELOW_VOID] and has_many:  # or 255 is the second of two classes
        ignored += sample_pass.groups((_Seen.IGNORED, is_batch, False), field)
    if not (field.summary and field.summary.min == -1 and field.summary.max == 1):  # normalised
        yield from findings_of(ignored, sample_pass)


def _divided(field: Field, classes: int | None) -> Iterator[Finding]:
    """Report masks that ToTensor divided by 255, so that `.long()` makes every class 0.

    Masks of other dtypes may well be empty, as in the training split of anomaly detection.
    """
    if not field.summary or field.summary.min != 0:
        return
    largest = 255 * field.summary.max
    hint = "ToTensor and to_tensor divide by 255. Read masks with torch.as_tensor(np.array(mask))."
    if not largest and field.dtypes == ["int64"] and prod(field.shapes[0][0]) >= _MIN_PIXELS:
        message = f"every pixel of all {field.count:,} masks is 0"
        yield NO_LABELS(message, field.path, severity=None if classes else "note", hint=hint)
    elif 0.5 < largest < _MAX_DIVIDED_CLASS and abs(largest - round(largest)) < 1e-3:
        message = f"its largest value is {round(largest)}/255, so as integers all its classes are 0"
        yield NO_LABELS(message, field.path, hint=hint)


def _blended(field: Field, finding: Finding) -> Finding:
    values = set(field.notes.rows)
    if field.summary and 0.99 < field.summary.max < 1.5 and all(v < 1 for v in values):
        hint = f"A binary loss takes such soft borders, but `.long()` erodes them. {finding.hint}"
        return replace(finding, severity="note", hint=hint)
    if len(values) == 1 and float(values.pop()).is_integer():
        return replace(finding, severity="note", hint=f"Is that a class? If not: {finding.hint}")
    return finding
