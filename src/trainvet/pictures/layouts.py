"""Which columns can be drawn, and what their axes are.

A layout has a letter for each axis: B item, T frame, C channel, H row, W column.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainvet.core.errors import TrainvetError
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path
from trainvet.meaning.conventions import words
from trainvet.meaning.images import COLOUR_CHANNELS
from trainvet.pictures.columns import ANY_ITEM, Column

_LEAST_SIDE = 4
_VIDEO_WORDS = {"video", "videos", "frames", "clip", "clips", "sequence", "seq", "movie"}
_MASK_WORDS = {"mask", "masks", "seg", "segmentation", "label", "labels", "semantic", "instance"}
_MASK_WORDS |= {"target", "targets", "gt", "annotation", "y"}
_NO_PICTURE_WORDS = {"ids", "idx", "idxs", "indices", "tokens", "boxes", "bbox", "bboxes"}
_TEXT_MASK_WORDS = {"attention", "attn", "padding", "pad"}
_SPELLINGS = str.maketrans("NDFS", "BTTT")


@dataclass(frozen=True, slots=True)
class Series:
    """The tiles of one column, by item and frame."""

    path: Path
    layout: str
    items: Sequence[Sequence[tuple[Tensor, str]]]  # for a list: the tensors of each item
    is_stacked: bool  # one tensor holds all the items
    words: frozenset[str]

    @property
    def tensor(self) -> Tensor:
        return self.items[0][0][0]

    @property
    def is_named_mask(self) -> bool:
        return bool(self.words & _MASK_WORDS) or self.tensor.layout in ("PIL P", "PIL 1")

    def __len__(self) -> int:
        return axis_length(*self.items[0][0], "B") if self.is_stacked else len(self.items)

    def frames(self, item: int) -> list[tuple[Tensor, str, range]]:
        """Runs of frames, left as ranges since a video may have millions."""
        parts = self.items[0 if self.is_stacked else item]
        return [(tensor, axes, range(axis_length(tensor, axes, "T"))) for tensor, axes in parts]


def axis_length(tensor: Tensor, layout: str, axis: str) -> int:
    return tensor.shape[layout.index(axis)] if axis in layout else 1


def parse_layout(text: str) -> str:
    layout = text.upper().translate(_SPELLINGS)
    if not ({*"HW"} <= {*layout} <= {*"BTCHW"}) or len({*layout}) < len(layout):
        hint = "Give a letter for each axis: B item, T frame, C channel, H and W, as in BTCHW."
        raise TrainvetError("usage", f"{text!r} is no layout", hint)
    return layout


def series_of(columns: Sequence[Column], given: str | None, is_batch: bool) -> Iterator[Series]:
    lengths = Counter(column.length for column in columns)
    stacked = [c.first for c in columns if not c.depth and isinstance(c.first, Tensor)]
    for column in columns:
        tensors = {p: node for p, node in column.members.items() if isinstance(node, Tensor)}
        if not (column.is_chosen and tensors) or column.depth > 2:
            continue
        names = [key for key in column.path if isinstance(key, str) and key != ANY_ITEM]
        found = frozenset(words(names[-1]) if names else ())
        if column.depth:
            series = _of_list(column, tensors, found, given)
        else:
            tensor = tensors[()]
            others = [t for t in stacked if t is not tensor and t.shape[:1] == tensor.shape[:1]]
            # A mask and an image of 3 channels may agree on their first axis by chance.
            is_item_axis = is_batch or lengths[column.length] - len(others) > 1
            is_item_axis |= any(len(t.shape) == 1 or len(t.shape) > 3 for t in others)
            is_beside_images = any(
                len(t.shape) > 2 and t.shape[-2:] != tensor.shape for t in others
            )
            layout = _layout(tensor, given, found, is_item_axis, is_beside_images)
            series = (
                Series(column.path, layout, [[(tensor, layout)]], True, found) if layout else None
            )
        if series:
            yield series


def _of_list(
    column: Column, tensors: dict[tuple[int, ...], Tensor], found: frozenset[str], given: str | None
) -> Series | None:
    items: dict[int, list[tuple[Tensor, str]]] = {}
    own = given and given.replace("B", "")
    own = own.replace("T", "") if own and column.depth == 2 else own
    is_frames = column.depth == 1 and bool(own and "T" in own and given and "B" not in given)
    for place, tensor in tensors.items():
        wanted = own.replace("T", "") if own and is_frames else own
        if layout := _layout(tensor, wanted, found, False, False):
            items.setdefault(place[0], []).append((tensor, layout.replace("B", "T")))
    if not items:
        return None
    lists = list(items.values())
    layout = lists[0][0][1]
    has_frames = any(len(parts) > 1 or axis_length(*parts[0], "T") > 1 for parts in lists)
    inner = layout.replace("T", "")
    if not has_frames and (found & _VIDEO_WORDS or is_frames) and not (given and "B" in given):
        return Series(column.path, f"T{inner}", [[parts[0] for parts in lists]], False, found)
    return Series(column.path, "B" + "T" * has_frames + inner, lists, False, found)


def _layout(
    tensor: Tensor,
    given: str | None,
    found: frozenset[str],
    is_item_axis: bool,
    is_beside_images: bool,
) -> str | None:
    shape = tensor.shape
    if not (tensor.has_data and tensor.size and tensor.element.is_numeric):
        return None
    if tensor.element.values_per_element > 1:
        return None
    if given and len(given) == len(shape):
        return given
    if tensor.layout.startswith("PIL"):
        return "HWC"[: len(shape)]
    is_whole = tensor.element.kind in ("int", "bool")
    if is_whole and found & _NO_PICTURE_WORDS:
        return None
    if len(shape) == 2:  # a map, unless it is a vector for each item
        is_mask = bool(found & _MASK_WORDS) and not found & _TEXT_MASK_WORDS and not is_item_axis
        is_map = (
            not is_whole
            or is_mask
            or (tensor.element.size == 1 and not is_item_axis)
            or not (found or is_item_axis)
        )
        layout = "HW" if is_map and not is_beside_images else None
    else:
        is_stack = is_item_axis or (is_whole and tensor.element.size > 2 and shape[0] != 3)
        layout = _guess(shape, is_stack, bool(found & _VIDEO_WORDS))
    if layout and min(axis_length(tensor, layout, side) for side in "HW") < _LEAST_SIDE:
        return None
    return layout


def _colour_axis(shape: Sequence[int], axes: Sequence[int]) -> int | None:
    """Three channels are likelier than one or four, and an earlier choice than a later."""
    for channels in sorted(COLOUR_CHANNELS, key=lambda number: number != 3):
        for axis in axes:
            sides = shape[-3:-1] if axis == -1 else shape[-2:]
            if shape[axis] == channels and min(sides) >= _LEAST_SIDE:
                return axis
    return None


def _has_channels_last(shape: Sequence[int]) -> bool:
    first, middle, last = shape[-3:]
    return middle != last and (first == middle or last < first)


def _guess(shape: Sequence[int], is_stack: bool, is_video: bool) -> str | None:
    if len(shape) == 3:
        axis = None if is_stack else _colour_axis(shape, (0, -1))
        if axis is not None:
            return "HWC" if axis else "CHW"
        if not is_stack and shape[0] == shape[1] != shape[2]:
            return "HWC"
        return "THW" if is_video and not is_stack else "BHW"
    if len(shape) == 4:
        is_one_video = is_video and not is_stack
        axis = _colour_axis(shape, (1, -1, 0) if is_one_video else (1, -1))
        if axis is None:
            return "BTHW" if is_video else "BHWC" if _has_channels_last(shape) else "BCHW"
        layout = {1: "BCHW", -1: "BHWC", 0: "CBHW"}[axis]
        return layout.replace("B", "T") if is_one_video else layout
    if len(shape) == 5:
        axis = _colour_axis(shape, (2, -1, 1))
        if axis is None:
            axis = -1 if _has_channels_last(shape) else 2
        return {2: "BTCHW", -1: "BTHWC", 1: "BCTHW"}[axis]
    return None
