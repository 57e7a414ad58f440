"""Guessing the kind of a field by its name, or as an image, sound, text or a table."""

from trainvet.conventions import field_roles as names
from trainvet.conventions.field_facts import FieldFacts, Kind, pil_mode
from trainvet.conventions.image_axes import MIN_PLAIN_SIDE, MIN_SIDE, channel_axis
from trainvet.conventions.kinds.sample_fields import SampleFields
from trainvet.conventions.name_words import path_words

_MIN_TOKENS = 4  # in a sequence whose name does not say what it is
_MIN_WAVEFORM = 4000


def by_name(field: FieldFacts, sample: SampleFields) -> Kind | None:
    """Return the kind if the name leaves no doubt and the shape fits."""
    words, shape, is_int = field.words, field.shape, field.number == "int"
    is_empty = 0 in shape
    if words & names.LENGTHS and not words & names.NOT_LENGTHS:
        return "lengths" if not field.item_shape or field.is_one_integer else None
    if words & names.BOXES and not words & names.NOT_COORDINATES and field.number != "bool":
        if any(f.shape == shape[:-1] and _names_token_ids(f.words) for f in sample.fields):
            return None  # a box for each token, on LayoutLM's own grid
        return "boxes" if is_empty or (shape and shape[-1] in (4, 5, 6)) else None
    if words & names.KEYPOINTS and not words & names.NOT_COORDINATES and field.number != "bool":
        if shape[-1:] == (3,) and _is_3d(field):
            return None
        is_flat = len(field.item_shape) == 1 and shape[-1] > 3
        return "keypoints" if is_empty or is_flat or (shape and shape[-1] in (2, 3)) else None
    if words & names.EDGES and words & names.EDGE_LISTS and (is_int or is_empty):
        is_row = len(shape) == 1 and field.path[-1] == names.ANY_ITEM  # of nested lists
        return "graph-edges" if is_empty or is_row or (shape[1:] and 2 in shape[-2:]) else None
    if not shape:
        return None
    if words & names.ATTENTION and words & {"mask", "masks"}:
        return "attention-mask"
    if is_int and _names_token_ids(words) and field.item_shape:
        is_target = words & (names.LABEL | names.TARGET_SEQUENCE) and "input" not in words
        is_transcript = sample.has_sound and not words & (names.INPUT | {"decoder", "prompt"})
        return "token-labels" if is_target or is_transcript else "token-ids"
    is_audio = path_words(field.path[-2:]) & names.AUDIO or words == {"input", "values"}
    if is_audio and not words & names.NOT_WAVEFORM and field.has_waveform_shape(64):
        return "audio"
    return None


def _is_3d(field: FieldFacts) -> bool:
    """Whether x, y and z lie around an origin, unlike pixels with a visibility or a depth."""
    values = field.read()
    if values is None or not values.size:
        return False
    is_negative = (values < 0) & (values != -1)  # -1 marks a missing point
    return bool(is_negative[..., 2].any() and is_negative[..., :2].mean() > 0.2)


def _names_token_ids(words: frozenset[str]) -> bool:
    if words & names.NOT_TOKENS:
        return False
    return bool(words & {"token", "tokens"} or ("ids" in words and words & names.TEXT))


def as_input(field: FieldFacts, sample: SampleFields) -> Kind | None:
    words, shape = field.words, field.item_shape
    is_plain = words <= names.INPUT  # no name, or one such as `x`
    is_first = is_plain and (bool(words) or sample.is_first(field))
    if picture := _as_picture(field, sample, is_first):
        return picture
    if field.number == "int" and len(shape) == 1:
        is_target = words & (names.LABEL | names.TARGET_SEQUENCE) and not words & {"in", "input"}
        is_text = words & names.TEXT and not (is_target or words & names.NOT_TOKENS)
        if is_text and sample.has_sound and not words & names.INPUT:
            return "token-labels"
        if words in ({"idx"}, {"ids"}, {"seq"}) and sample.is_first(field):  # nanoGPT's is `idx`
            is_first = sum(other.shape == field.shape for other in sample.fields) > 1
        if is_text or (is_first and shape[0] >= _MIN_TOKENS and _has_ids(field)):
            return "token-ids"
    if field.number != "float" or not shape:
        return None
    if is_first and field.has_waveform_shape(_MIN_WAVEFORM) and _is_centred(field):
        return "audio"
    is_features = is_first or (words & names.FEATURES and not words & names.LABEL)
    is_row = len(shape) == 1 and shape[0] > 1 and not sample.of_kind("graph-edges")
    return "table" if is_features and is_row else None


def _as_picture(field: FieldFacts, sample: SampleFields, is_first: bool) -> Kind | None:
    words, shape = field.words, field.item_shape
    if words & (names.CLASS_MASK | names.MAP | names.NOT_PICTURES) or len(shape) < 2:
        return None
    is_named = bool(words & names.IMAGE) and not words & {"label", "labels"}
    if pil_mode(field.node):
        is_colour = len(shape) == 3 and not words & names.ANY_MASK
        return "image" if is_first or is_named or is_colour else None
    axis = channel_axis(shape, is_sample=True)
    if len(shape) == 4 and words & names.VIDEO and min(shape[1:3]) > 0:
        return "video"
    if axis is None:
        is_square = len(shape) == 2 and shape[0] == shape[1] >= MIN_PLAIN_SIDE
        is_grid = is_named and sorted(shape)[-2] >= MIN_SIDE
        is_square &= not sample.of_kind("graph-edges")
        return "image" if is_grid or (is_first and is_square) else None
    is_colour = shape[axis] == 3 and not words & names.ANY_MASK
    if not (is_first or is_named or is_colour):
        return None
    return "video" if len(shape) == 4 and is_colour and not is_named else "image"


def _has_ids(field: FieldFacts) -> bool:
    values = field.read()
    return values is not None and bool(values.size) and values.min() >= 0 and values.max() > 1


def _is_centred(field: FieldFacts) -> bool:
    values = field.read()
    return values is not None and bool(-1.5 <= values.min() < 0 < values.max() <= 1.5)
