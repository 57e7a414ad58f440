"""What a result keeps of its source so that a page can show pictures of it later.

A file is opened again. The first items of a live object are copied, since it may change, and a
result must not hold on to GPU memory.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from trainvet.conventions.checkpoint_structure import Structure
from trainvet.conventions.image_axes import guess_layout
from trainvet.core import boxes
from trainvet.core.dtypes import Array
from trainvet.core.errors import NoDataError, TrainvetError
from trainvet.core.paths import Globs
from trainvet.core.tensor import Data, Tensor
from trainvet.core.tree import Document, Fields, Group, Items, Node
from trainvet.core.walk import Visit, is_flat, walk
from trainvet.sources import open_source

_MAX_VALUES = 8_000_000
_MAX_TENSORS = 256
_MAX_ITEMS = 10
_MAX_CLASSES = 32


class FirstItems(Data):
    """The first items of a tensor. The tensor keeps its shape, and so its guessed layout."""

    __slots__ = ("_values",)

    def __init__(self, values: Array) -> None:
        self._values = values

    @property
    def length(self) -> int:
        return len(self._values)

    def read(self, box: boxes.Box) -> Array:
        if box and box[0].stop > self.length:
            raise NoDataError("only its first items were kept")
        return self._values[boxes.slices(box)] if box else self._values


@dataclass(frozen=True, slots=True)
class Preview:
    file: str | None
    only: Globs | None
    copy: Node

    def tree(self) -> Node:
        if self.file is None:
            return self.copy
        return _rebuild_tree(walk(open_source(self.file).root, self.only), lambda tensor: tensor)


def preview(
    document: Document, visits: Sequence[Visit], structure: Structure, only: Globs | None
) -> Preview | None:
    """Return what a page needs for its pictures, or None for a checkpoint or if nothing is 2-D."""
    if structure.weights or structure.optimizers:
        return None
    tensors = [visit.node for visit in visits if isinstance(visit.node, Tensor)]
    if not (candidates := sum(len(tensor.shape) > 1 for tensor in tensors)):
        return None
    if document.file:
        return Preview(document.file, only, None)
    kept = {id(tensor) for tensor in tensors[:_MAX_TENSORS]}
    budget = _MAX_VALUES // min(candidates, _MAX_TENSORS)
    copy = _rebuild_tree(visits, lambda t: _copy_first_items(t, budget) if id(t) in kept else None)
    return Preview(None, None, copy)


def to_rgb(tensor: Tensor) -> Tensor:
    """Convert a PIL image from another colour space, or from a palette too large for a mask."""
    image = getattr(tensor.data, "image", None)
    if image is None or image.mode not in ("CMYK", "YCbCr", "HSV", "PA", "P"):
        return tensor
    if image.mode == "P" and image.getcolors(_MAX_CLASSES):
        return tensor
    converted = open_source(image.convert("RGB")).root
    return converted if isinstance(converted, Tensor) else tensor


def _copy_first_items(tensor: Tensor, max_values: int) -> Node:
    tensor = to_rgb(tensor)
    box = list(boxes.full(tensor.shape))
    # Only a stack is cut: the first axis of one image counts its rows or channels.
    is_stack = len(box) > 3 or guess_layout(tensor.shape) == "BHW"
    if is_stack and tensor.size and not tensor.layout.startswith("PIL"):
        length = min(_MAX_ITEMS, max_values * tensor.shape[0] // tensor.size)
        box[0] = box[0][: 3 if tensor.shape[0] == 3 else max(1, length)]  # 3 may be colour channels
    if boxes.size_of(tuple(box)) > _MAX_VALUES or not tensor.element.is_numeric:
        return None
    try:
        values = tensor.read(tuple(box)).copy()
    except TrainvetError:
        return None
    return replace(tensor, data=FirstItems(values))


def _rebuild_tree(visits: Iterable[Visit], change: Callable[[Tensor], Node]) -> Node:
    top = Items("list")
    parents: list[Group] = [top]
    for path, node, same_as in visits:
        del parents[len(path) + 1 :]
        parent = parents[-1]
        if isinstance(node, Tensor):
            node = change(node)
        elif same_as is not None:
            node = None
        elif isinstance(node, Group) and not is_flat(node):
            node = Fields(node.type_name) if isinstance(node, Fields) else Items(node.type_name)
            parents.append(node)
        if isinstance(parent, Fields):
            parent.add(path[-1], node)
        else:
            parent.nodes.append(node)
    return top.nodes[0]
