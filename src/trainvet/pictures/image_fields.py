"""Which columns can be drawn, and what their axes are.

A layout has a letter for each axis: B item, T frame, C channel, H row, W column.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trainvet.contents.preview import FirstItems
from trainvet.conventions import field_roles
from trainvet.conventions.image_axes import MIN_SIDE, guess_layout
from trainvet.core.errors import UsageError
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path
from trainvet.pictures.batch_fields import BatchField

_MAX_TABLE_WIDTH, _MIN_TABLE_RATIO = 16, 32  # so long and thin, it is rows of numbers
_MAX_COMPARED = 64  # fields that are asked what a field's first axis is
_AXIS_ALIASES = str.maketrans("NDFS", "BTTT")
Part = tuple[Tensor, str]  # with its own layout


@dataclass(frozen=True, slots=True)
class ImageField:
    """The tiles of one column, by item and frame."""

    path: Path
    layout: str
    length: int
    listed: Mapping[int, Sequence[Part]]  # by item, where a list holds them
    stacked: Part | None = None  # where one tensor holds them all

    @property
    def words(self) -> frozenset[str]:
        return field_roles.words_of(self.path)

    @property
    def parts(self) -> list[Part]:
        return [self.stacked] if self.stacked else [p for ps in self.listed.values() for p in ps]

    @property
    def tensor(self) -> Tensor:
        return (self.stacked or next(iter(self.listed.values()))[0])[0]

    @property
    def items(self) -> Sequence[int]:
        """Those that have something to draw."""
        return range(readable_length(*self.stacked, "B")) if self.stacked else list(self.listed)

    @property
    def is_named_mask(self) -> bool:
        return bool(self.words & field_roles.ANY_MASK) or self.tensor.layout in ("PIL P", "PIL 1")

    def of_item(self, item: int) -> Sequence[Part]:
        return [self.stacked] if self.stacked else self.listed[item]

    def frame_count(self, item: int) -> int:
        return sum(axis_length(*part, "T") for part in self.of_item(item))


def axis_length(tensor: Tensor, layout: str, axis: str) -> int:
    return tensor.shape[layout.index(axis)] if axis in layout else 1


def readable_length(tensor: Tensor, layout: str, axis: str) -> int:
    """As much of an axis as can be read, which is less than all in the copy of a live batch."""
    if isinstance(tensor.data, FirstItems) and layout[0] == axis:
        return tensor.data.length
    return axis_length(tensor, layout, axis)


def parse_layout(text: str) -> str:
    layout = text.upper().translate(_AXIS_ALIASES)
    if not ({*"HW"} <= {*layout} <= {*"BTCHW"}) or len({*layout}) < len(layout):
        hint = "Give a letter for each axis: B item, T frame, C channel, H and W, as in BTCHW."
        raise UsageError(f"{text!r} is no layout", hint)
    return layout


def image_fields(
    fields: Sequence[BatchField], given: str | None, is_batch: bool
) -> Iterator[ImageField]:
    lengths = Counter(field.length for field in fields)
    by_length: dict[int | None, list[tuple[Tensor, frozenset[str]]]] = {}
    for field in fields:
        if not field.depth and isinstance(field.first, Tensor):
            by_length.setdefault(field.length, []).append((field.first, field.words))
    for field in fields:
        tensors = {p: node for p, node in field.members.items() if isinstance(node, Tensor)}
        if not (field.is_selected and tensors) or field.depth > 2:
            continue
        if field.depth:
            yield from _of_list(field, tensors, given)
            continue
        tensor, alike = tensors[()], by_length[field.length]
        others = [pair for pair in alike[:_MAX_COMPARED] if pair[0] is not tensor]
        # A mask and an image of 3 channels may agree on their first axis by chance.
        has_items = is_batch or lengths[field.length] > len(alike)
        has_items |= any(len(other.shape) not in (2, 3) for other, _ in others)
        is_guessed = len(tensor.shape) == 2 and len(given or "") != 2
        if is_guessed and _is_vectors(tensor, field.words, others, is_batch):
            continue
        if layout := _layout(tensor, given, field.words, has_items):
            yield ImageField(
                field.path, layout, axis_length(tensor, layout, "B"), {}, (tensor, layout)
            )


def _is_vectors(
    tensor: Tensor,
    found: frozenset[str],
    others: Sequence[tuple[Tensor, frozenset[str]]],
    is_batch: bool,
) -> bool:
    """Whether a matrix is a row for each item, by the fields that are as long as it is."""
    if found & (field_roles.IMAGE | field_roles.MAP) or tensor.layout.startswith("PIL"):
        return False
    return is_batch or any(
        (len(other.shape) > 2 and tensor.shape not in (other.shape[-2:], other.shape[-3:-1]))
        or (len(other.shape) == 1 and (not said or said & field_roles.LABEL))
        or (other.shape == tensor.shape and said & field_roles.TOKENS)
        for other, said in others
    )


def _of_list(
    field: BatchField, tensors: dict[tuple[int, ...], Tensor], given: str | None
) -> Iterator[ImageField]:
    found = field.words
    lists_frames = field.depth == 1 and bool(given and "T" in given and "B" not in given)
    own = given and given.replace("B", "")
    own = own.replace("T", "") if own and (lists_frames or field.depth == 2) else own
    items: dict[int, list[Part]] = {}
    for place, tensor in tensors.items():
        # An item's masks, one for each object, may number three.
        is_stack = len(tensor.shape) == 3 and "masks" in found and tensor.shape[2] > MIN_SIDE
        if len(tensor.shape) < 5 and (layout := _layout(tensor, own, found, is_stack)):
            # The list counts the items, so a tensor's leading axes are frames and then channels.
            layout = "TCHW" if layout == "BTHW" else layout.replace("B", "T")
            items.setdefault(place[0], []).append((tensor, layout))
    if not items:
        return
    layout = max((parts[0][1] for parts in items.values()), key=len)
    has_frames = any(len(ps) > 1 or axis_length(*ps[0], "T") > 1 for ps in items.values())
    if has_frames:
        layout = layout if "T" in layout else f"T{layout}"
        yield ImageField(field.path, f"B{layout}", field.length or 0, items)
    elif (found & field_roles.VIDEO or lists_frames) and not (given and "B" in given):
        frames = [parts[0] for parts in items.values()]
        yield ImageField(field.path, f"T{layout.replace('T', '')}", 1, {0: frames})
    else:
        yield ImageField(field.path, f"B{layout.replace('T', '')}", field.length or 0, items)


def _layout(
    tensor: Tensor, given: str | None, found: frozenset[str], has_items: bool
) -> str | None:
    shape, element = tensor.shape, tensor.element
    if not (tensor.has_data and tensor.size and element.is_numeric):
        return None
    if element.values_per_element > 1:
        return None
    if given and len(given) == len(shape):
        return given
    if tensor.layout.startswith("PIL"):
        return "HWC"[: len(shape)]
    is_integer = element.kind in ("int", "bool")
    if (is_integer and found & field_roles.TOKENS) or (len(shape) < 4 and found & field_roles.ROWS):
        return None
    layout: str | None
    if len(shape) == 2:
        is_mask = (
            found & (field_roles.ANY_MASK | field_roles.TARGET | field_roles.IMAGE)
            and not found & field_roles.PADDING_MASK
        )
        is_map = not is_integer or (not has_items and (is_mask or element.size == 1 or not found))
        layout = "HW" if is_map else None
    else:
        are_labels = len(shape) == 3 and is_integer and element.size > 2 and shape[0] != 3
        layout = guess_layout(shape, found, has_items or are_labels)
    if layout:
        short, long = sorted(axis_length(tensor, layout, side) for side in "HW")
        if short < MIN_SIDE or (short < _MAX_TABLE_WIDTH and long > _MIN_TABLE_RATIO * short):
            return None
    return layout
