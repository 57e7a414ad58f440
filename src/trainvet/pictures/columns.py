"""A batch as columns: the leaves that are one field of its items, wherever its lists put them."""

from __future__ import annotations

from dataclasses import dataclass, field

from trainvet.contents.glimpse import in_rgb
from trainvet.core.paths import Globs
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Group, Items, Node, Path
from trainvet.core.walk import is_flat, walk
from trainvet.meaning.images import channel_axis

ANY_ITEM = "*"
Place = tuple[int, ...]  # in the lists that lead to a leaf


@dataclass(slots=True)
class Column:
    path: Path  # with ANY_ITEM for each list on the way, except at the end
    members: dict[Place, Node] = field(default_factory=dict)
    is_chosen: bool = True

    @property
    def first(self) -> Node:
        return next(iter(self.members.values()))

    @property
    def depth(self) -> int:
        return len(next(iter(self.members)))

    @property
    def length(self) -> int | None:
        """The number of items, if it is a field of a batch."""
        if self.depth:
            return 1 + max(place[0] for place in self.members)
        if isinstance(self.first, Tensor):
            return self.first.shape[0] if self.first.shape else None
        return len(self.first) if isinstance(self.first, Items) else None


def columns_of(root: Node, only: Globs | None, is_batch: bool) -> list[Column]:
    """`is_batch` says that it came from a loader, so that a list at the top has slots."""
    found: dict[str, Column] = {}
    parents: list[tuple[Path, Place, bool]] = []
    for path, node, same_as in walk(root):
        del parents[len(path) :]
        name: Path = ()
        place: Place = ()
        if parents:
            name, place, is_list = parents[-1]
            name = (*name, ANY_ITEM if is_list else path[-1])
            place = (*place, int(str(path[-1]))) if is_list else place
        if isinstance(node, Group) and not is_flat(node):
            if same_as is None:
                parents.append((name, place, _is_list(node, path, is_batch)))
        elif not (isinstance(node, Group) and not len(node)):
            shown = name
            while shown[-1:] == (ANY_ITEM,) and place:
                shown = shown[:-1]
            column = found.setdefault(
                repr((name, len(place))), Column(shown, is_chosen=only is None)
            )
            column.members[place] = in_rgb(node) if isinstance(node, Tensor) else node
            column.is_chosen |= bool(only and (only.covers(path) or only.covers(shown)))
    return list(found.values())


def _is_list(node: Group, path: Path, is_batch: bool) -> bool:
    """Whether its entries are items alike, and not the slots of a record."""
    if not isinstance(node, Items):
        return False
    tensors = [item for item in node.nodes if isinstance(item, Tensor)]
    if len(tensors) < len(node):
        groups = [item for item in node.nodes if isinstance(item, Group)]
        kinds = {_kind_of(group) for group in groups if len(group)}
        return not tensors and len(kinds) == 1 and (bool(path) or len(groups) == len(node))
    if all(tensor.layout.startswith("PIL") for tensor in tensors):
        return True
    if len({(tensor.dtype, len(tensor.shape)) for tensor in tensors}) > 1:
        return False
    are_images = all(len(t.shape) == 3 and channel_axis(t.shape) for t in tensors)
    is_pair = len(tensors) == 2 and (node.type_name == "tuple" or len(tensors[0].shape) > 3)
    if path:  # two views of one batch, or two videos of their own lengths
        return not (is_pair and len(tensors[0].shape) > 3 and tensors[0].shape == tensors[1].shape)
    differ = len({tensor.shape[-2:] for tensor in tensors}) > 1
    return (are_images and differ) if is_batch else not is_pair


def _kind_of(group: Group) -> object:
    """Equal for the items of one list. (images, targets) has two lists of different things."""
    if not isinstance(group, Items):
        return repr([key for key, _ in group.entries()][:1])
    first = group.nodes[0]
    return (first.dtype, len(first.shape)) if isinstance(first, Tensor) else type(first)
