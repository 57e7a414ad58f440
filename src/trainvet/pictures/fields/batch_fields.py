"""The fields of a batch. Leaves that differ only in their list indices are one field."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from trainvet.contents.preview import to_rgb
from trainvet.conventions import field_roles
from trainvet.conventions.field_facts import UNKNOWN, Reading, pil_mode
from trainvet.conventions.field_roles import ANY_ITEM
from trainvet.conventions.image_axes import channel_axis
from trainvet.core.paths import Globs, path_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, shape_text
from trainvet.core.tree import Group, Items, Node, Path
from trainvet.core.walk import is_flat, walk

Indices = tuple[int, ...]  # in the lists that lead to a leaf
_MAX_REPEATS = 64  # of one record in a list, as in `[target] * 8`


@dataclass(slots=True, eq=False)
class BatchField:
    path: Path  # with ANY_ITEM for each list on the way, except at the end
    list_length: int | None  # of the outermost list, in which the field may have gaps
    members: dict[Indices, Node]
    is_selected: bool  # by --only
    is_in_list: bool = False  # its leaves are the entries of a list, and not of a tuple or a dict
    is_batched: bool = False  # its first axis counts the items of the batch
    reading: Reading = UNKNOWN

    @property
    def name(self) -> str:
        return path_text(self.path)

    @property
    def words(self) -> frozenset[str]:
        return field_roles.words_of(self.path)

    @property
    def first(self) -> Node:
        return next(iter(self.members.values()))

    @property
    def depth(self) -> int:
        """The number of lists that lead to its leaves."""
        return len(next(iter(self.members)))

    @property
    def length(self) -> int | None:
        """The number of items, if it is a field of a batch."""
        return self.list_length if self.depth else _length(self.first)

    @property
    def has_items(self) -> bool:
        return self.is_batched or self.depth > 0

    @property
    def form(self) -> str:
        """Text such as "a list of float32 3×32×32"."""
        first = self.first
        if isinstance(first, Tensor):
            tensors = [node for node in self.members.values() if isinstance(node, Tensor)]
            form = form_of(tensors) + ("" if first.has_data else " without data")
        elif isinstance(first, Items):
            form = f"list of {count(len(first), 'value')}"
        else:
            form = type(first).__name__
        return f"a list of {form}" if self.depth else form


class _Parent(NamedTuple):
    node: Group
    name: Path
    indices: Indices
    is_list: bool


def batch_fields(root: Node, only: Globs | None, is_batch: bool) -> list[BatchField]:
    """Return the fields. With `is_batch`, the outermost list holds fields and not items."""
    fields: dict[str, BatchField] = {}
    parents: list[_Parent] = []
    first_indices: dict[int, tuple[Path, Indices]] = {}  # of each container
    for path, node, same_as in walk(root):
        del parents[len(path) :]
        parent, name, indices, is_list = parents[-1] if parents else (None, (), (), False)
        if is_list:
            name, indices = (*name, ANY_ITEM), (*indices, int(str(path[-1])))
        elif parents:
            name = (*name, path[-1])
        if isinstance(node, Group) and not is_flat(node):
            if same_as is None:
                parents.append(_Parent(node, name, indices, _is_list(node, parent, name, is_batch)))
                first_indices[id(node)] = name, indices
            elif is_list and indices[-1] < _MAX_REPEATS and first_indices[id(node)][0] == name:
                _repeat(fields.values(), name, first_indices[id(node)][1], indices)
        elif not (isinstance(node, Group) and not len(node)):
            key = repr((name, len(indices)))
            while name[-1:] == (ANY_ITEM,) and indices:
                name = name[:-1]
            list_length = next((len(above.node) for above in parents if above.is_list), None)
            field = fields.setdefault(key, BatchField(name, list_length, {}, False))
            field.members[indices] = to_rgb(node) if isinstance(node, Tensor) else node
            field.is_in_list = is_list and parent is not None and parent.type_name == "list"
            field.is_selected |= only is None or only.covers(path) or only.covers(name)
    return list(fields.values())


def _repeat(fields: Iterable[BatchField], name: Path, first: Indices, again: Indices) -> None:
    """Add the leaves of a container that a list holds once more, which `walk` enters only once."""
    for field in fields:
        if (*field.path, *[ANY_ITEM] * len(name))[: len(name)] == name:
            for indices, node in [*islice(field.members.items(), _MAX_REPEATS**2)]:
                if indices[: len(first)] == first:
                    field.members[again + indices[len(first) :]] = node


def _is_list(node: Group, parent: Group | None, name: Path, is_batch: bool) -> bool:
    """Return whether its entries are items of one field, and not the fields of a record."""
    if not isinstance(node, Items):
        return False
    entries = [entry for entry in node.nodes if entry is not None]
    tensors = [entry for entry in entries if isinstance(entry, Tensor)]
    if len(tensors) < len(entries):
        groups = [entry for entry in entries if isinstance(entry, Group)]
        kinds = {_kind_of(group) for group in groups if len(group)}
        return not tensors and len(kinds) == 1 and (bool(name) or len(groups) == len(entries))
    is_pair = len(tensors) == 2 and node.type_name == "tuple"
    if all(map(pil_mode, tensors)):
        return not (is_pair and tensors[0].layout != tensors[1].layout)  # an image and its mask
    if field_roles.words_of(name) & field_roles.BOXES and name[-1] != ANY_ITEM:
        return True  # whatever their dtypes
    # An image without objects often has an empty tensor of another dtype or rank.
    tensors = [tensor for tensor in tensors if tensor.size] or tensors
    ranks = {len(tensor.shape) for tensor in tensors}
    is_grey_and_colour = ranks == {2, 3} and bool(field_roles.name_of(name))
    if len({tensor.dtype for tensor in tensors}) > 1 or (len(ranks) > 1 and not is_grey_and_colour):
        return False
    if min(ranks) > 3:
        return ranks == {4} and _are_videos(tensors, parent, name)
    if name:
        return True
    are_images = all(len(t.shape) == 3 and channel_axis(t.shape) for t in tensors)
    if is_batch:
        return are_images and len({tensor.shape[-2:] for tensor in tensors}) > 1
    return not is_pair and (are_images or len(tensors) > 1)


def _are_videos(tensors: list[Tensor], parent: Group | None, name: Path) -> bool:
    """Tell videos from augmented copies of a batch, such as self-supervised crops."""
    if field_roles.words_of(name) & field_roles.VIDEO:
        return True
    lengths = [_length(entry) for _, entry in islice(parent.entries(), 50)] if parent else []
    if len({tensor.shape[:2] for tensor in tensors}) > 1:
        return bool(name) or len(tensors) > 2
    return lengths.count(len(tensors)) > 1 and tensors[0].shape[0] not in lengths


def _kind_of(group: Group) -> object:
    """Return a key that is equal for the items of a list, and differs for (images, targets)."""
    if not isinstance(group, Items):
        return repr([key for key, _ in group.entries()][:1])
    first = group.nodes[0]
    if isinstance(first, Tensor):
        return first.dtype, len(first.shape)
    return float if type(first) is int else type(first)


def shape_of(node: Node) -> tuple[int, ...]:
    if isinstance(node, Tensor):
        return node.shape
    return (len(node),) if isinstance(node, Items) else ()


def _length(node: Node) -> int | None:
    return next(iter(shape_of(node)), None)


def form_of(tensors: Sequence[Tensor]) -> str:
    """Return text such as "float32 4×3×32×32"."""
    is_uniform = all(tensor.shape == tensors[0].shape for tensor in tensors)
    return (
        f"{tensors[0].dtype} {shape_text(tensors[0].shape) if is_uniform else 'in several sizes'}"
    )
