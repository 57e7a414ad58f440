"""Guessing class masks, boxes, keypoints and edges, beside their image or graph."""

from trainvet.conventions import field_roles as names
from trainvet.conventions.field_facts import FieldFacts, Kind, pil_mode
from trainvet.conventions.image_axes import MIN_PLAIN_SIDE, MIN_SIDE
from trainvet.conventions.kinds.sample_fields import SampleFields
from trainvet.conventions.kinds.sequences import as_sequence

_MAX_PIXELS, _MAX_LEVELS = 1 << 18, 64


def as_annotation(field: FieldFacts, sample: SampleFields) -> Kind | None:
    has_images = bool(sample.of_kind("image", "video"))
    if _is_class_mask(field, sample):
        return "class-mask"
    if has_images and (kind := _as_coordinates(field)):
        return kind
    if not has_images and _is_edge_index(field, sample):
        return "graph-edges"
    return as_sequence(field, sample, has_images)


def _is_edge_index(field: FieldFacts, sample: SampleFields) -> bool:
    """Whether its two rows of integers index the first field, as in (x, edge_index, y)."""
    nodes = sample.first
    if field.words or field.number != "int" or nodes is None or nodes.number != "float":
        return False
    if len(field.shape) != 2 or len(nodes.shape) != 2 or field.shape[0] != 2 or field.is_batched:
        return False
    values = field.read()
    if values is None or field.shape[1] < 3 or field.shape[1] in nodes.shape[1:]:
        return False
    return bool(values.min() >= 0 and nodes.shape[0] / 2 <= values.max() <= nodes.shape[0] + 1)


def _is_class_mask(field: FieldFacts, sample: SampleFields) -> bool:
    words, shape = field.words, field.item_shape
    if len(shape) < 2 or words & (names.NOT_CLASS_MASK | names.MAP):
        return False
    is_named, is_target = words & names.CLASS_MASK, words <= names.ANY_MASK | names.TARGET
    if pil_mode(field.node):
        return bool(is_named) or (is_target and pil_mode(field.node) != "F")
    if sample.fits_an_image(field):
        return bool(is_named) or (is_target and _has_classes(field))
    has_images = bool(sample.of_kind("image", "video"))
    is_grid = sorted(shape)[-2] >= (MIN_SIDE if is_named else MIN_PLAIN_SIDE)
    if not is_grid or sample.of_kind("token-ids", "audio"):
        return False
    if is_named:
        is_large = field.number == "int" and sorted(shape)[-2] >= MIN_PLAIN_SIDE
        return has_images or is_large or len(sample.fields) == 1
    return has_images and is_target and field.number != "float"


def _has_classes(field: FieldFacts) -> bool:
    """Whether it holds classes, even blended or divided by 255, and not a depth or a photograph."""
    if field.number == "bool" or (values := field.read()) is None:
        return field.number != "float"
    flat = values.ravel()[:_MAX_PIXELS].astype(float)
    is_constant = (flat[1:] == flat[:-1])[flat[1:] != 0]
    if 2 * is_constant.sum() > len(is_constant):
        return True
    is_gradual = len(set(flat.tolist())) > _MAX_LEVELS
    is_gradual = is_gradual and 2 * abs(flat[1:] - flat[:-1]).mean() < flat.std()
    return bool((flat == flat.round()).all() and not is_gradual)


def _as_coordinates(field: FieldFacts) -> Kind | None:
    """Guess boxes or keypoints beside an image. YOLO's boxes have a class in front."""
    words, shape = field.words, field.shape
    if len(shape) < 2 or field.number == "bool":
        return None
    if "points" in words and shape[-1] == 2:
        return "keypoints"
    if not words <= names.LABEL | names.TARGET | names.ANNOTATIONS or shape[-1] not in (4, 5, 6):
        return None
    values = field.read()
    if values is None or not values.size:
        return None
    rows = values.reshape(-1, shape[-1])
    rows = rows[(rows > 0).any(axis=1)]  # without padding
    # Soft labels of four to six classes have such a shape too, and so have one-hot ones.
    if not len(rows) or (abs(rows.sum(axis=1) - 1) < 1e-3).all() or field.is_binary():
        return None
    is_integer = (rows == rows.round()).all(axis=0)
    has_class = is_integer[: shape[-1] - 4].all() or is_integer[4:].all()
    is_one_row_each = field.is_batched and len(shape) == 2 and shape[-1] == 4
    return "boxes" if has_class and (rows >= 0).mean() > 0.9 and not is_one_row_each else None
