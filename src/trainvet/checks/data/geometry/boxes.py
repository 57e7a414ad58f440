"""Boxes that have no area, lie outside their image, or are in another format than the rest.

A worker cannot know the format of a field, so it judges each sample under every one. The check
of the whole pass then takes the format that most boxes fit, and reports what was found under it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple, get_args

from trainvet.checks.data.per_sample import findings_of, one_for_all
from trainvet.conventions.box_formats import (
    LAYOUTS,
    BoxFault,
    BoxFormat,
    Size,
    box_rows,
    boxes_seen,
    columns_of,
    count_boxes,
    fault_of,
    has_class_column,
    layouts_for,
)
from trainvet.conventions.field_roles import TARGET, name_of, words_of
from trainvet.core.dtypes import Array
from trainvet.core.paths import path_text
from trainvet.core.text import rounded
from trainvet.findings import Finding, FindingType, Outcomes, Skipped, check
from trainvet.loaders.sample_pass.observations import ObservationGroup, sorted_unique
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.fields import Field
from trainvet.loaders.samples.kinds import gathered, size_of_image
from trainvet.loaders.samples.leaves import Leaf
from trainvet.loaders.samples.sample import Sample

BOX_GEOMETRY = FindingType(
    "box-geometry",
    "warning",
    cause="A box has no area or swapped corners, lies outside its image, or is in another format "
    "than the other boxes or than its type declares.",
    cure="Convert, clip or drop such boxes. If they were misread, pass --kind FIELD=boxes:xywh.",
    note="many boxes reach past every side, as those of partly hidden objects do, or all fit "
    "another format than their name suggests",
)
_Fault = Literal["no area", "outside", "sticks out", "zeros"]
_HINTS: dict[_Fault, str] = {
    "no area": "torchvision's detectors raise on it, and an IoU loss gives NaN. Drop such boxes "
    "after cropping, as v2.SanitizeBoundingBoxes does.",
    "outside": "Resize and crop the boxes with their image, and clip them to it.",
    "sticks out": "Resize and crop the boxes with their image, and clip them to it.",
    "zeros": "torchvision's detectors raise on it. Give an image without objects 0×4 boxes.",
}
_COMMON = 0.25  # of the samples, from which on a fault is the pipeline's and not a sample's
_BOXES_TO_SETTLE = 24  # after which a worker spares the formats that are far behind
_FAR_BEHIND = 0.7
_PAST_ORIGIN, _NO_IMAGE, _NEGATIVE = "past the origin", "no image", "negative"
_TORCHVISION_KEYS = {"area", "iscrowd", "image_id"}  # beside `boxes` and `labels`


class _Found(NamedTuple):
    """The kind of a deferred finding. Without a fault, it only records the sample's columns."""

    is_batch: bool
    box_format: BoxFormat
    fault: _Fault | None = None


@check
def boxes_of_sample(sample: Sample) -> Outcomes:
    for leaf, values in gathered(sample.leaves, "boxes", sample.is_batch):
        rows, layout = box_rows(values), leaf.reading.box_format
        is_upright = layout in (None, *LAYOUTS) and has_class_column(rows)
        if not (is_upright and values.ndim and values.shape[-1] in (4, 5, 6)):
            reason = f"{path_text(leaf.field)} does not hold upright boxes of four numbers"
            yield BOX_GEOMETRY.skipped(reason)
            continue
        is_padded = values.shape[-1] == 4 and rows.size < values.size
        if is_padded and not (sample.is_batch or values.any(axis=-1).all()):
            finding = BOX_GEOMETRY("has the box (0, 0, 0, 0)", leaf.path, hint=_HINTS["zeros"])
            sample.defer(_Found(False, BoxFormat(), "zeros"), finding)
        if len(rows):
            _judge(sample, leaf, rows)


def _judge(sample: Sample, leaf: Leaf, rows: Array) -> None:
    assert leaf.notes
    counts, columns = leaf.notes.counts, columns_of(rows)
    size = size_of_image(leaf, sample.leaves)
    count_boxes(counts, columns, len(rows))
    counts[_NO_IMAGE] += not (size or columns.is_normalised)
    best = max(counts[columns._replace(layout=name)] for name in LAYOUTS)
    is_settled = best >= _BOXES_TO_SETTLE and 2 * best > boxes_seen(counts)
    # (0, 0, 1, 1) may be in either unit.
    if not (is_settled or (columns.is_normalised and (rows == rows.round()).all())):
        units = "normalised boxes" if columns.is_normalised else "boxes in pixels"
        finding = BOX_GEOMETRY(f"has {units}, unlike the others", leaf.path)
        sample.defer(_Found(sample.is_batch, columns), finding)
    stated = leaf.reading.box_format
    layouts = dict.fromkeys((stated or "xyxy", *layouts_for(columns)))
    formats = [columns._replace(layout=name) for name in layouts]
    leading = [f for f in formats if not is_settled or counts[f] >= _FAR_BEHIND * best]
    known = {box_format: box_format.fits(rows, size) for box_format in leading}
    if stated in (None, leading[0].layout) and all(each.all() for each in known.values()):
        counts.update(dict.fromkeys(leading, len(rows)))
        return
    counts[_NEGATIVE] += int((rows[:, columns.first_column :][:, 2:4] < 0).any(axis=1).sum())
    fits = {f: known[f] if f in known else f.fits(rows, size) for f in formats}
    fitting = next((f for f, each in fits.items() if each.all()), None)
    for box_format, each in fits.items():
        counts[box_format] += int(each.sum())
        if each.all() or not (box_format.layout == stated if stated else box_format in leading):
            continue
        corners = box_format.corners(rows[~each])
        counts[_PAST_ORIGIN, box_format] += int((corners[:, :2] < 0).any())
        if worst := _worst(corners, (1, 1) if columns.is_normalised else size):
            fault, row, what = worst
            start = columns.first_column
            shown = ", ".join(rounded(n, 4) for n in rows[~each][row, start : start + 4].tolist())
            message = f"has the box ({shown}), which as {box_format} {what}"
            message += f"; its boxes would fit as {fitting}" if fitting else ""
            finding = BOX_GEOMETRY(message, leaf.path, hint=_HINTS[fault])
            sample.defer(_Found(sample.is_batch, box_format, fault), finding)


def _worst(corners: Array, size: Size | None) -> tuple[_Fault, int, str] | None:
    """Return the gravest fault of these boxes, the row that has it, and its words."""
    faults = [fault_of(box, size) for box in corners.tolist()]
    fault = next((fault for fault in get_args(BoxFault) if fault in faults), None)
    if fault is None:
        return None
    row = faults.index(fault)
    left, _, right, _ = corners[row]
    if fault == "swapped":
        return "no area", row, f"has a negative {'width' if right < left else 'height'}"
    if fault == "no area" or size is None:
        return "no area", row, f"has no {'width' if right == left else 'height'}"
    image = "the image" if size == (1, 1) else f"the image, {size[1]} wide and {size[0]} high"
    return fault, row, f"{'has its centre' if fault == 'outside' else 'reaches'} outside {image}"


@check
def boxes_of_pass(sample_pass: SamplePass) -> Outcomes:
    own = [field for field in sample_pass.fields.values() if field.kind == "boxes"]
    collated = [field for field in sample_pass.batch_fields.values() if field.kind == "boxes"]
    in_samples = [f for field in own for f in _of_field(field, sample_pass, is_batch=False)]
    in_batches = [f for field in collated for f in _of_field(field, sample_pass, is_batch=True)]
    # A collate function may drop the wrong boxes, or make others of the right ones.
    kept, given = (sum(boxes_seen(f.notes.counts) for f in fields) for fields in (collated, own))
    is_filtered = 0 < kept < given and not in_batches and sample_pass.is_complete
    if not is_filtered or sample_pass.source.drops_last:
        has_faults = any(isinstance(o, Finding) and o.severity != "note" for o in in_samples)
        yield from in_samples if has_faults else in_batches or in_samples
    for field in own or collated:
        if field.notes.counts[_NO_IMAGE]:
            name = path_text(field.path)
            yield BOX_GEOMETRY.skipped(f"whether {name} lies in its image, which was not found")


def _of_field(field: Field, sample_pass: SamplePass, is_batch: bool) -> Iterator[Finding | Skipped]:
    usual = field.box_format or BoxFormat()

    def groups(box_format: BoxFormat, fault: _Fault | None) -> list[ObservationGroup]:
        return sample_pass.groups(_Found(is_batch, box_format, fault), field)

    # Any four positive numbers are a box as xywh, so that is no sign that these are boxes.
    is_yolo = usual.is_normalised and usual.first_column
    is_doubtful = field.reading.evidence == "values" and not (usual.layout == "xyxy" or is_yolo)
    # Offsets from anchors are as often negative as not, and sizes and far corners never are.
    has_offsets = 2 * field.notes.counts[_NEGATIVE] > boxes_seen(field.notes.counts)
    is_target = words_of(field.path) & (TARGET - {"gt"})
    if is_doubtful or (has_offsets and is_target and field.reading.evidence == "name"):
        name = path_text(field.path)
        yield BOX_GEOMETRY.skipped(f"{name} may not hold boxes; --kind {name}=boxes checks it")
        return
    no_area, outside = groups(usual, "no area"), groups(usual, "outside")
    sticking_out = groups(usual, "sticks out")
    samples = sorted_unique([s for g in (*no_area, *outside, *sticking_out) for s in g.samples])
    if samples and (finding := _wrong_format(field, usual)):
        yield replace(finding, samples=samples)
        return
    if _is_common(no_area, sample_pass):
        yield one_for_all(no_area, sample_pass)
    else:
        yield from findings_of(no_area, sample_pass)
    if _has_no_padding(field) and usual.layout == "xyxy":
        yield from findings_of(groups(BoxFormat(), "zeros"), sample_pass)
    units = usual._replace(layout="xyxy", is_normalised=not usual.is_normalised)
    yield from findings_of(groups(units, None), sample_pass)
    if not _is_common([*outside, *sticking_out], sample_pass):
        yield from findings_of([*outside, *sticking_out], sample_pass)
    elif outside or not field.notes.counts[_PAST_ORIGIN, usual]:  # as if they had missed a resize
        yield one_for_all([*outside, *sticking_out], sample_pass)
    else:
        hint = "That is right for boxes that include hidden parts. Otherwise clip them."
        yield replace(one_for_all(sticking_out, sample_pass), severity="note", hint=hint)
    if not (samples or is_batch or field.reading.box_format):
        yield from _unexpected_format(field, usual, sample_pass)


def _is_common(groups: list[ObservationGroup], sample_pass: SamplePass) -> bool:
    return sum(group.total for group in groups) > _COMMON * sample_pass.checked


def _unexpected_format(
    field: Field, usual: BoxFormat, sample_pass: SamplePass
) -> Iterator[Finding]:
    """Report valid boxes that are yxyx, or named `boxes` and not xyxy."""
    if usual.layout == "yxyx":
        hint = "That is right for EfficientDet and TensorFlow's models. Otherwise x and y are "
        hint += "swapped, or the image's width and height are: cv2.resize takes the width first."
        yield BOX_GEOMETRY("fits its images only as yxyx", field.path, severity="note", hint=hint)
    elif name_of(field.path) == "boxes" and usual == BoxFormat(usual.layout) != BoxFormat():
        keys = {name_of(path) for path in sample_pass.fields if path[:-1] == field.path[:-1]}
        is_sure = "labels" in keys and keys & _TORCHVISION_KEYS
        message = f"fits {usual} and not xyxy, which torchvision's detectors take under this name"
        hint = "If it is for one of them, convert it with torchvision.ops.box_convert."
        yield BOX_GEOMETRY(message, field.path, severity=None if is_sure else "note", hint=hint)


def _wrong_format(field: Field, stated: BoxFormat) -> Finding | None:
    """Return a finding if the boxes as a whole are in another format than the stated one."""
    counts, total = field.notes.counts, boxes_seen(field.notes.counts)
    best = max((stated._replace(layout=name) for name in LAYOUTS), key=counts.__getitem__)
    wrong, still_wrong = total - counts[stated], total - counts[best]
    if not field.reading.box_format or wrong < max(3, 0.1 * total, 10 * still_wrong):
        return None
    who = "its type declares" if field.reading.evidence == "type" else "--kind states"
    message = (
        f"{who} {stated.layout}, which {wrong:,} of {total:,} boxes do not fit; "
        f"{f'{counts[best]:,}' if still_wrong else 'all'} would fit as {best.layout}"
    )
    hint = f"Declare them as {best.layout}, or convert them with torchvision.ops.box_convert."
    if best.layout == "yxyx":
        hint = "Exchange their x and y, or the size's width and height: canvas_size is (H, W)."
    return BOX_GEOMETRY(message, field.path, hint=hint)


def _has_no_padding(field: Field) -> bool:
    """Whether it is ragged and for torchvision, so that a row of zeros cannot be padding."""
    is_for_torchvision = field.reading.evidence == "type" or name_of(field.path) == "boxes"
    return is_for_torchvision and len(field.shapes) > 1
