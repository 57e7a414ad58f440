"""Deciding the kinds of the fields of one sample or batch, by the strongest evidence."""

from collections.abc import Mapping, Sequence
from typing import Literal

from trainvet.conventions import field_roles
from trainvet.conventions.field_facts import UNKNOWN, Evidence, FieldFacts, Kind, Reading, pil_mode
from trainvet.conventions.image_axes import MIN_SIDE
from trainvet.conventions.kinds.annotations import as_annotation
from trainvet.conventions.kinds.inputs import as_input, by_name
from trainvet.conventions.kinds.sample_fields import SampleFields
from trainvet.conventions.kinds.sequences import as_lengths
from trainvet.conventions.kinds.stated import StatedKind
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path

ModelUse = Literal["embedding", "class loss"]
_TORCHVISION: dict[str, Kind] = {
    "Image": "image",
    "Video": "video",
    "Mask": "class-mask",
    "BoundingBoxes": "boxes",
    "KeyPoints": "keypoints",
}


def kinds_of(
    fields: Sequence[FieldFacts],
    stated: Sequence[StatedKind] = (),
    uses: Mapping[Path, ModelUse] | None = None,
) -> list[Reading]:
    """Return a reading for each of the fields of one sample or batch.

    `uses` says which fields a model was seen to take, and how.
    """
    readings = [
        _stated(field, fields, stated)
        or _by_type(field, fields)
        or _by_use(field, uses or {})
        or UNKNOWN
        for field in fields
    ]
    sample = SampleFields(fields, readings)
    for rule in (by_name, as_input, as_annotation, as_lengths):
        for number, field in enumerate(fields):
            if readings[number] is UNKNOWN and field.is_real and (kind := rule(field, sample)):
                is_named = rule is by_name or field.words - field_roles.INPUT - field_roles.TARGET
                is_pil = pil_mode(field.node) and kind == "image"
                evidence: Evidence = "type" if is_pil else "name" if is_named else "values"
                readings[number] = Reading(kind, evidence)
    return readings


def _stated(
    field: FieldFacts, fields: Sequence[FieldFacts], stated: Sequence[StatedKind]
) -> Reading | None:
    reading = next((reading for globs, reading in stated[::-1] if globs.covers(field.path)), None)
    is_declared = reading and reading.evidence == "type"
    return None if reading and is_declared and not _fits(reading.kind, field, fields) else reading


def _fits(kind: Kind | None, field: FieldFacts, fields: Sequence[FieldFacts]) -> bool:
    """Whether a column still is what its dataset declares, after any transform or collation."""
    shape = field.item_shape
    if kind == "token-labels":  # and not the classes of objects, or of a multi-label task
        others = (other for other in fields if other is not field and other.number == "int")
        is_aligned = any(o.shape == field.shape and o.words & {"ids", "tokens"} for o in others)
        return field.number == "int" and len(shape) == 1 and is_aligned
    if kind == "audio":
        return field.number == "float" and field.has_waveform_shape(0)
    # Masks and depth maps are stored as images too.
    if field.words & (field_roles.ANY_MASK | field_roles.TARGET | field_roles.MAP):
        return False
    return bool(field.number) and len(shape) > 1 and sorted(shape)[-2] >= MIN_SIDE


def _by_type(field: FieldFacts, fields: Sequence[FieldFacts]) -> Reading | None:
    subclass = field.node.subclass if isinstance(field.node, Tensor) else None
    if subclass and (kind := _TORCHVISION.get(subclass.name)):
        return Reading(kind, "type", subclass.box_format)
    rate = (*field.path[:-1], "sampling_rate")  # as Hugging Face's Audio feature decodes
    if field.path[-1:] == ("array",) and any(other.path == rate for other in fields):
        return Reading("audio", "type")
    return None


def _by_use(field: FieldFacts, uses: Mapping[Path, ModelUse]) -> Reading | None:
    use, axes = uses.get(field.path), len(field.item_shape)
    if use is None or field.number != "int" or not axes or max(field.item_shape) < 2:
        return None
    if use == "embedding":
        return Reading("token-ids", "model")
    if axes == 1:
        return Reading("token-labels", "model") if "embedding" in uses.values() else None
    return None if "embedding" in uses.values() else Reading("class-mask", "model")
