"""Giving each field of a batch its kind, and reading small fields whole."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from trainvet.conventions import field_roles
from trainvet.conventions.field_facts import UNKNOWN, FieldFacts, pil_mode
from trainvet.conventions.image_axes import MIN_SIDE, guess_layout
from trainvet.conventions.kinds.deciding import kinds_of
from trainvet.core.dtypes import Array, decode
from trainvet.core.errors import TrainvetError
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Items, Node
from trainvet.pictures.fields.batch_fields import BatchField, shape_of
from trainvet.pictures.sheets import DrawOptions, plain_path

_MAX_VALUES = 1 << 21
_MAX_GUESSED_FIELDS = 256


def numbers(node: Node, max_values: int = _MAX_VALUES) -> Array | None:
    """Return the values of a tensor, a list or a scalar, if they are real numbers and few."""
    if isinstance(node, Tensor):
        if node.size > max_values or _number_type(node) is None:
            return None
        try:
            return decode(node.element, node.read())
        except TrainvetError:
            return None
    if _number_type(node) is None:
        return None
    try:
        return np.array(node.nodes if isinstance(node, Items) else node, float)
    except OverflowError:
        return None


def _number_type(node: Node) -> str | None:
    if isinstance(node, Tensor):
        is_real = node.element.kind in ("int", "float", "bool")
        is_plain = node.has_data and node.element.values_per_element == 1
        return node.element.kind if is_real and is_plain else None
    types = {*map(type, node.nodes)} if isinstance(node, Items) else {type(node)}
    if not types <= {int, float, bool}:
        return None
    return "float" if float in types else "int" if int in types else "bool"


def assign_kinds(fields: Sequence[BatchField], options: DrawOptions, is_batch: bool) -> None:
    """Set each field's `reading` and `is_batched`."""
    size = None if options.is_sample else _batch_size(fields, is_batch)
    for field in fields:
        field.is_batched = not field.depth and field.length is not None and size is not None
    guessed = fields[:_MAX_GUESSED_FIELDS]
    readings = kinds_of([*map(_facts, guessed)], options.kinds)
    for field, reading in zip(guessed, readings, strict=True):
        if field.reading is UNKNOWN or reading.evidence == "option":
            field.reading = options.readings.get(plain_path(field.path), reading)


def _facts(field: BatchField) -> FieldFacts:
    nodes = (node for node in field.members.values() if node is not None)
    node = next((node for node in nodes if 0 not in shape_of(node)), field.first)
    number, read = _number_type(node) or "", partial(numbers, node)
    return FieldFacts(field.path, shape_of(node), number, read, node, field.is_batched)


def _batch_size(fields: Sequence[BatchField], is_batch: bool) -> int | None:
    """Return the number of items, judging by the largest tensor, or None for a single sample."""
    tensors = [(field.first, field) for field in fields if isinstance(field.first, Tensor)]
    if not tensors:
        return None
    tensor, field = max(tensors, key=lambda pair: (not _is_label(pair[1]), pair[0].size))
    shape = tensor.shape
    if field.depth or is_batch:
        return field.length
    if pil_mode(tensor) or len(shape) < 2:
        return None
    is_sound = field_roles.names_spectrogram(field.words)
    if len(shape) > 2 and (is_sound or sorted(shape)[-2] < MIN_SIDE):
        return field.length  # these are not the colours of one image
    if len(shape) > 2:
        return field.length if "B" in (guess_layout(shape, field.words) or "B") else None
    # One or two rows may be the channels of a recording, and so may two columns.
    has_companion = any(other is not field and other.length == shape[0] for other in fields)
    return field.length if has_companion or min(shape) > 2 else None


def _is_label(field: BatchField) -> bool:
    """Whether it is named like masks or boxes, whose first axis may count objects."""
    return bool(field.words & (field_roles.ANY_MASK | field_roles.ROWS))
