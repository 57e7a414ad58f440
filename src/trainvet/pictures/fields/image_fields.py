"""Which fields of a batch can be drawn, and the layout of each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainvet.contents.preview import FirstItems
from trainvet.conventions import field_roles
from trainvet.conventions.field_facts import Kind, pil_mode
from trainvet.conventions.field_roles import names_object_masks
from trainvet.conventions.image_axes import MIN_SIDE, NamedTensor, has_row_per_item, layout_of
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path
from trainvet.pictures.fields.batch_fields import BatchField
from trainvet.pictures.sheets import DrawOptions

_MAX_COMPARED_FIELDS = 64
_PICTURE_WORDS: dict[Kind | None, str] = {"image": "image", "video": "video", "class-mask": "mask"}


class ImageTensor(NamedTuple):
    tensor: Tensor
    layout: str

    def length(self, axis: str) -> int:
        return self.tensor.shape[self.layout.index(axis)] if axis in self.layout else 1

    def readable_length(self, axis: str) -> int:
        """Like `length`, but the copy of a live batch holds only part of the first axis."""
        if isinstance(self.tensor.data, FirstItems) and self.layout[0] == axis:
            return self.tensor.data.length
        return self.length(axis)


@dataclass(frozen=True, slots=True)
class ImageField:
    """A field of images, videos, masks or maps."""

    source: BatchField
    layout: str
    length: int  # the number of items
    listed: Mapping[int, Sequence[ImageTensor]]  # by item, if a list holds them
    stacked: ImageTensor | None = None  # if one tensor holds them all

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def words(self) -> frozenset[str]:
        return self.source.words

    @property
    def parts(self) -> list[ImageTensor]:
        return [self.stacked] if self.stacked else [p for ps in self.listed.values() for p in ps]

    @property
    def tensor(self) -> Tensor:
        return (self.stacked or next(iter(self.listed.values()))[0]).tensor

    @property
    def stated_kind(self) -> Kind | None:
        return _stated_kind(self.source)

    @property
    def is_mask(self) -> bool:
        if self.stated_kind:
            return self.stated_kind == "class-mask"
        # Ids of instances, and PIL's palettes, are drawn as classes too.
        is_like_one = self.words & field_roles.ANY_MASK or self.tensor.layout in ("PIL P", "PIL 1")
        return self.source.reading.kind == "class-mask" or bool(is_like_one)

    @property
    def has_mask_per_object(self) -> bool:
        return self.is_mask and not self.stacked and names_object_masks(self.words)

    def parts_of(self, item: int) -> Sequence[ImageTensor]:
        return [self.stacked] if self.stacked else self.listed[item]

    def frame_count(self, item: int) -> int:
        return sum(part.length("T") for part in self.parts_of(item))


def _stated_kind(field: BatchField) -> Kind | None:
    """Return the kind if the user or torchvision states it. PIL's images may be masks."""
    kind, evidence, _ = field.reading
    is_typed = evidence == "type" and not pil_mode(field.first)
    return kind if evidence == "option" or is_typed else None


def _words_for(field: BatchField) -> frozenset[str]:
    """Return the words by which its axes are told. A stated kind takes the place of its name."""
    stated = _PICTURE_WORDS.get(_stated_kind(field))
    return frozenset({stated}) | field.words & {"masks", "labels"} if stated else field.words


def _holds_no_pictures(field: BatchField, has_images: bool, given: str | None) -> bool:
    kind, evidence, _ = field.reading
    if evidence == "option":
        return kind not in _PICTURE_WORDS
    # `--layout` draws any tensor, except labels that have an image to lie on.
    if kind in ("boxes", "keypoints"):
        return has_images or not given
    return kind == "audio" and not given


def image_fields(
    fields: Sequence[BatchField], options: DrawOptions, is_batch: bool
) -> Iterator[ImageField]:
    """Yield the selected fields that can be drawn."""
    given = options.layout
    lengths = Counter(field.length for field in fields)
    by_length: dict[int | None, list[NamedTensor]] = {}
    for field in fields:
        if not field.depth and isinstance(field.first, Tensor):
            by_length.setdefault(field.length, []).append((field.first, field.words))
    has_objects = any(field.reading.kind in ("boxes", "keypoints") for field in fields)
    has_images = any(field.is_selected and field.reading.kind == "image" for field in fields)
    for field in fields:
        if not field.is_selected or field.depth > 2 or _holds_no_pictures(field, has_images, given):
            continue
        words = _words_for(field)
        if field.depth:
            yield from _from_list(field, words, given)
        elif isinstance(tensor := field.first, Tensor):
            as_long = by_length[field.length]
            others = [pair for pair in as_long[:_MAX_COMPARED_FIELDS] if pair[0] is not tensor]
            # A mask and an image of 3 channels may agree on their first axis by chance.
            has_items = is_batch or lengths[field.length] > len(as_long)
            has_items |= any(len(other.shape) not in (2, 3) for other, _ in others)
            # So may one image and the classes of its three objects.
            has_items &= field.is_batched or not (has_objects and field.reading.kind == "image")
            if options.is_sample:
                has_items, others = False, [pair for pair in others if len(pair[0].shape) > 1]
            may_be_rows = len(tensor.shape) == 2 and len(given or "") != 2
            if may_be_rows and has_row_per_item((tensor, words), others, is_batch):
                continue
            if layout := layout_of(tensor, given, words, has_items):
                stacked = ImageTensor(tensor, layout)
                yield ImageField(field, layout, stacked.length("B"), {}, stacked)


def _from_list(field: BatchField, words: frozenset[str], given: str | None) -> Iterator[ImageField]:
    lists_frames = field.depth == 1 and bool(given and "T" in given and "B" not in given)
    inner = given and given.replace("B", "")
    inner = inner.replace("T", "") if inner and (lists_frames or field.depth == 2) else inner
    items: dict[int, list[ImageTensor]] = {}
    for indices, node in field.members.items():
        if not isinstance(node, Tensor) or len(node.shape) > 4:
            continue
        # An item may have three masks, one for each object, which are not colour channels.
        is_stack = len(node.shape) == 3 and names_object_masks(words) and node.shape[2] > MIN_SIDE
        if layout := layout_of(node, inner, words, is_stack):
            # The list counts the items, so a tensor's leading axes are frames and then channels.
            layout = "TCHW" if layout == "BTHW" else layout.replace("B", "T")
            items.setdefault(indices[0], []).append(ImageTensor(node, layout))
    if not items:
        return
    firsts = [parts[0] for parts in items.values()]
    layout = max((part.layout for part in firsts), key=len)
    if any(len(parts) > 1 or parts[0].length("T") > 1 for parts in items.values()):
        layout = layout if "T" in layout else f"T{layout}"
        yield ImageField(field, f"B{layout}", field.length or 0, items)
    elif (words & field_roles.VIDEO or lists_frames) and not (given and "B" in given):
        yield ImageField(field, f"T{layout.replace('T', '')}", 1, {0: firsts})
    else:
        yield ImageField(field, f"B{layout.replace('T', '')}", field.length or 0, items)
