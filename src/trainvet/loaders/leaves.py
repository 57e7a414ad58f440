"""A sample's leaves, and what each is for: input, label, other target, or a tag like a path."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from trainvet.contents.show import live_document
from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import TrainvetError
from trainvet.core.paths import Globs
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tree import Group, Items, Node, Path
from trainvet.core.walk import walk
from trainvet.meaning.conventions import words

if TYPE_CHECKING:
    from numpy.typing import NDArray

Role = Literal["input", "label", "target", "tag"]
ANY_ITEM = "*"
_MOST_SLOTS = 8  # a longer list is a collection, and not a record
_MOST_DENSE = 1 << 24
_CLASS_WORDS = {"label", "labels", "target", "targets", "y", "class", "classes", "cls", "category"}
MASK_WORDS = {"mask", "masks", "seg", "segmentation", "semantic", "gt"}
_NO_CLASS_WORDS = {"attention", "attn", "pad", "padding", "valid", "loss", "weight", "weights"}
_NO_CLASS_WORDS |= {
    "len",
    "length",
    "lengths",
    "size",
    "count",
    "num",
    "instance",
    "special",
    "source",
}
_TAG_WORDS = {"id", "idx", "index", "uid", "uuid", "key", "name", "path", "paths", "file", "url"}
_TAG_WORDS |= {"filename", "fname", "filepath", "split", "meta", "metadata", "metas"}
_SAMPLE_WORDS = {"sample", "example", "row", "record", "image", "doc", "document"}
_FILE_NAME = re.compile(r"[^\n]{1,1000}\.[A-Za-z][A-Za-z0-9]{1,4}")


@dataclass(slots=True)
class Leaf:
    path: Path
    field: Path  # the path, with ANY_ITEM for a place in a collection
    node: Node
    dtype: str
    shape: tuple[int, ...]
    values: NDArray[Any] | None = None  # in the carrier of `element`
    element: DType = DTYPES["float64"]
    unread: Absent | None = None
    role: Role = "tag"

    @property
    def is_whole(self) -> bool:
        return self.values is not None and self.element.kind == "int"

    @property
    def is_content(self) -> bool:
        """Whether it says enough to tell one sample from another."""
        if isinstance(self.node, str):
            return not is_file_name(self.node)
        if self.values is None:
            return isinstance(self.node, bytes | Items | Tensor)
        return self.values.size > 1


def is_file_name(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text)) and (" " not in text or text.startswith(("/", "./")))


def leaves_of(sample: Any) -> tuple[list[Leaf], list[str]]:
    """The leaves with their values, and what could not be looked into."""
    document = live_document(sample)
    root = document.root
    if isinstance(root, Items) and root.is_flat and _is_record(root):
        return [_leaf((n,), (n,), node) for n, node in enumerate(root.nodes)], document.unread
    leaves = []
    parents: list[tuple[Path, bool]] = []  # each one's field, and whether it is a collection
    for path, node, same_as in walk(root):
        del parents[len(path) :]
        field = (*parents[-1][0], ANY_ITEM if parents[-1][1] else path[-1]) if path else ()
        if not isinstance(node, Group) or (isinstance(node, Items) and node.is_flat):
            leaves.append(_leaf(path, field, node))
        elif same_as is None:
            is_list = isinstance(node, Items) and (node.type_name != "tuple" and bool(path))
            parents.append(
                (field, is_list or (isinstance(node, Items) and len(node) > _MOST_SLOTS))
            )
    return leaves, document.unread


def _is_record(items: Items) -> bool:
    """("some text", 3) has two fields, and [0.5, 0.1] has one."""
    is_mixed = items.type_name == "tuple" or len({*map(type, items.nodes)}) > 1
    return is_mixed and 0 < len(items) <= _MOST_SLOTS


def _leaf(path: Path, field: Path, node: Node) -> Leaf:
    import numpy as np

    if isinstance(node, Tensor):
        leaf = Leaf(path, field, node, node.dtype, node.shape, element=node.element)
        if isinstance(node.data, Absent):
            leaf.unread = node.data
        elif node.layout.startswith("sparse") and node.size > _MOST_DENSE:
            leaf.unread = Absent("it is sparse, and too large to make dense")
        else:
            try:
                leaf.values = node.read()
            except TrainvetError as error:
                leaf.unread = Absent(error.message)
        return leaf
    is_list = isinstance(node, Items)
    items: Sequence[Any] = node.nodes if isinstance(node, Items) else [node]
    kinds = {*map(type, items)}
    name = "None" if node is None else "list" if is_list else type(node).__name__
    leaf = Leaf(path, field, node, name, (len(items),) if is_list else ())
    if kinds & {float, int, bool} and kinds <= {float, int, bool, type(None)}:
        name = "float64" if float in kinds else "int64" if int in kinds else "bool"
        try:
            numbers = np.array([item for item in items if item is not None], name)
        except OverflowError:  # such as a hash
            return leaf
        leaf.element, leaf.values = DTYPES[name], numbers if is_list else numbers.reshape(())
    return leaf


def assign_roles(leaves: list[Leaf]) -> None:
    for leaf in leaves:
        leaf.role = _role_by_name(leaf.field, leaf.is_content, leaf.is_whole)
    is_tuple = bool(leaves and leaves[0].path) and type(leaves[0].path[0]) is int
    if not any(leaf.role == "input" and not isinstance(leaf.node, str) for leaf in leaves):
        _roles_in_a_row(leaves, is_tuple)
    elif is_tuple:
        _roles_by_slot(leaves)


def _roles_in_a_row(leaves: list[Leaf], is_tuple: bool) -> None:
    """With no array among them, all the values together are the input, or else a path is."""
    files = [leaf for leaf in leaves if isinstance(leaf.node, str) and is_file_name(leaf.node)]
    values = [
        leaf
        for leaf in leaves
        if leaf.role in ("input", "tag") and not any(leaf is f for f in files)
    ]
    values = [leaf for leaf in values if not _is_own_id(leaf.field)]
    if is_tuple and len(values) + len(files) > 1 and values:
        target = next((leaf for leaf in values[::-1] if not isinstance(leaf.node, str)), None)
        if target is not None:
            target.role = "label" if target.is_whole else "target"
            values = [leaf for leaf in values if leaf is not target]
    has_text = any(leaf.role == "input" for leaf in values)
    for leaf in values if has_text or not files else files:
        leaf.role = "input"


def _is_own_id(field: Path) -> bool:
    """Such as `id` or `sample_idx`, and not `user_id`."""
    own, every = name_words(field)
    return bool(every & _TAG_WORDS) and (
        own <= _TAG_WORDS | _SAMPLE_WORDS or bool((every - own) & _TAG_WORDS)
    )


def rename_slots(leaves: list[Leaf], names: Sequence[str]) -> None:
    """A name that says what a slot is for counts for more than its place."""
    for leaf in leaves:
        if leaf.path and type(leaf.path[0]) is int:
            name = names[leaf.path[0]]
            leaf.path, leaf.field = (name, *leaf.path[1:]), (name, *leaf.field[1:])
            role = _role_by_name(leaf.field, leaf.is_content, leaf.is_whole)
            is_no_label = leaf.role == "label" and name_words(leaf.field)[0] & _NO_CLASS_WORDS
            if role in ("label", "target") or is_no_label or _is_own_id(leaf.field):
                leaf.role = role


def force_role(leaves: list[Leaf], globs: Globs, role: Role) -> None:
    """Gives it to those that match, and to no others."""
    for leaf in leaves:
        if globs.covers(leaf.path):
            leaf.role = role
        elif leaf.role == role:
            leaf.role = "tag"


@lru_cache(1024)
def name_words(field: Path) -> tuple[frozenset[str], frozenset[str]]:
    """Of the last name in a path, and of all of them."""
    found = [words(key) for key in field if isinstance(key, str) and key != ANY_ITEM]
    return frozenset(found[-1] if found else ()), frozenset().union(*found)


def _is_tag(field: Path) -> bool:
    return bool(name_words(field)[1] & _TAG_WORDS)


def _role_by_name(field: Path, is_content: bool, is_whole: bool) -> Role:
    own, all_words = name_words(field)
    may_be_classes = own & _CLASS_WORDS if is_whole else None
    if (may_be_classes or (own & MASK_WORDS and is_content)) and not own & _NO_CLASS_WORDS:
        return "label"
    if all_words & (_CLASS_WORDS | MASK_WORDS):
        return "target"
    return "input" if is_content and not _is_tag(field) else "tag"


def _roles_by_slot(leaves: list[Leaf]) -> None:
    """In a tuple the input comes first and the target last, and integers may be labels."""
    first = next((leaf for leaf in leaves if leaf.role == "input"), leaves[0])
    later = [leaf for leaf in leaves[leaves.index(first) :] if leaf.field[0] != first.field[0]]
    if not later:
        return
    is_tokens = first.is_whole and len(first.shape) == 1
    for leaf in later:
        is_last = leaf.path[0] == later[-1].path[0]
        is_name = isinstance(leaf.node, str) and " " not in leaf.node
        if leaf.role == "input" and (is_name or (is_last and not isinstance(leaf.node, str))):
            leaf.role = "tag" if is_name else "target"
    for leaf in later if all(leaf.role != "label" for leaf in leaves) else ():
        goes_with_tokens = is_tokens and leaf.shape == first.shape and leaf is not later[-1]
        if len(leaf.path) == 1 and leaf.is_whole and not goes_with_tokens:
            leaf.role = "label"


def fingerprint(leaves: Sequence[Leaf]) -> int:
    """64 bits of the values and shapes, whatever the fields are called. 0 means none."""
    from xxhash import xxh3_64_intdigest as digest

    parts = []
    for leaf in leaves:
        if leaf.unread:
            return 0
        if leaf.values is not None:
            data: Any = leaf.values.ravel().view("u1")
        else:
            data = ascii(leaf.node.nodes if isinstance(leaf.node, Items) else leaf.node).encode()
        parts.append((digest(data), leaf.shape))
    if leaves and isinstance(leaves[0].path and leaves[0].path[0], str):  # a dict has no order
        parts = [
            part for _, part in sorted(zip((repr(x.path) for x in leaves), parts, strict=True))
        ]
    return digest(repr(parts).encode()) if parts else 0
