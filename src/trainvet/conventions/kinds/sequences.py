"""Guessing the labels, masks and lengths of sequences."""

from trainvet.conventions import field_roles as names
from trainvet.conventions.field_facts import MAX_TAGS, FieldFacts, Kind
from trainvet.conventions.kinds.sample_fields import SampleFields


def as_sequence(field: FieldFacts, sample: SampleFields, has_images: bool) -> Kind | None:
    words, shape = field.words, field.item_shape
    if field.is_batched and _is_concatenated(field, sample):
        return "token-labels"
    if not shape or words & names.NOT_TOKENS - {"mask", "masks"}:
        return None
    is_aligned = any(ids.shape == field.shape for ids in sample.of_kind("token-ids"))
    if words & {"mask", "masks"}:
        is_plain = words <= {"mask", "masks"} | names.INPUT | names.TEXT - names.NOT_ATTENDED
        return "attention-mask" if is_aligned and is_plain else None
    is_label = words & (names.LABEL | names.TARGET_SEQUENCE)
    if field.number == "float" or (words and not is_label):
        return None
    if is_aligned and not words and field.is_binary():
        # Of (ids, mask, types, tags), the first is the mask. Of (ids, tags), none is.
        is_last = field is sample.fields[-1] and not _is_one_run(field)
        if not (is_last or sample.of_kind("attention-mask")):
            return "attention-mask"
        return "token-labels" if is_last else None
    if field.number != "int":
        return None
    if is_aligned:
        return "token-labels"
    if field.is_one_integer and sample.of_kind("token-labels"):
        return None  # their length
    if len(shape) != 1 or sample.of_kind("boxes", "class-mask", "keypoints", "graph-edges"):
        return None
    values = field.read()
    if values is None or sample.is_first(field) or (values.size and values.max() <= 1):
        return None  # such as the flags of a multi-label task
    is_transcript = bool(words & names.TARGET_SEQUENCE or sample.words & names.LENGTHS)
    is_transcript |= not words and any(_is_length_of(field, other) for other in sample.fields)
    is_transcript |= _ctc_lengths(field, sample) != []
    # A label for each row of a matrix, as of a cloud of points, is no transcript.
    frames = sample.first.item_shape if sample.first and not has_images else ()
    has_frames = len(frames) == 2 and shape[0] not in frames
    # A caption has higher numbers than a list of the classes in an image.
    is_transcript |= has_images and words == {"labels"} and values.max(initial=0) > MAX_TAGS
    has_source = has_frames or bool(sample.of_kind("token-ids", "audio"))
    return "token-labels" if is_transcript or has_source else None


def _is_length_of(sequence: FieldFacts, field: FieldFacts) -> bool:
    values = field.read() if field.is_one_integer and field is not sequence else None
    return values is not None and bool(values.size and values.max() == sequence.shape[-1])


def _is_concatenated(field: FieldFacts, sample: SampleFields) -> bool:
    """Whether it holds a batch's transcripts end to end, whose lengths another field has."""
    if len(field.shape) != 1 or field.number != "int":
        return False
    if field.words and not field.words & (names.TRANSCRIPT | names.TARGET_SEQUENCE):
        return False
    size = field.shape[0]
    vectors = (f for f in sample.fields if f.number == "int" and len(f.shape) == 1)
    lengths = (f.read() for f in vectors if f.shape < field.shape)
    return any(n is not None and (n > 0).all() and n.sum() == size for n in lengths)


def _is_one_run(field: FieldFacts) -> bool:
    """Whether each row has ones at one end, and then only zeros."""
    values = field.read()
    if values is None:
        return False
    changes = (values[..., 1:] != values[..., :-1]).sum(axis=-1)
    return bool((changes <= 1).all() and values.any(axis=-1).all())


def as_lengths(field: FieldFacts, sample: SampleFields) -> Kind | None:
    """Guess lengths for an unnamed integer that fits a sequence and is not the only label."""
    if field.words or not field.is_one_integer:
        return None
    texts = sample.of_kind("token-labels")
    scalars = [f for f in sample.fields if f.is_one_integer and all(f is not t for t in texts)]
    values = field.read()
    if values is None or not values.size or values.min() < 1:
        return None
    if len(scalars) < 2 and not texts:
        return None
    pictures = [f.path for f in sample.of_kind("image", "class-mask", "table")]
    axes = {n for f in sample.fields if f.path not in pictures for n in f.item_shape}
    longest = int(values.max())
    if longest in axes - {1, 2, 3}:
        return "lengths"
    is_ctc = any(field is f for text in texts for f in _ctc_lengths(text, sample))
    return "lengths" if is_ctc else None


def _ctc_lengths(text: FieldFacts, sample: SampleFields) -> list[FieldFacts]:
    """Return the lengths of an unnamed (frames, transcript, input length, transcript length).

    Both may be padded, and the first may be divided by the model's stride already.
    """
    frames = sample.first
    scalars = [f for f in sample.fields if f.is_one_integer and f is not text]
    if sample.words or len(scalars) != 2 or frames is None or frames.number != "float":
        return []
    first, second = (f.read() for f in scalars)
    if first is None or second is None or not (first.size and second.size and text.shape):
        return []
    fits = first.max() <= max(frames.shape) and second.max() <= text.shape[-1]
    return scalars if fits and min(first.min(), second.min()) > 0 else []
