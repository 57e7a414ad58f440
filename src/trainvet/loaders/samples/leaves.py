"""A sample's leaves with their values, and fingerprints of them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trainvet.conventions.field_facts import UNKNOWN, Kind, Reading
from trainvet.conventions.field_roles import ANY_ITEM
from trainvet.core.dtypes import DTYPES, Array, DType
from trainvet.core.errors import TrainvetError
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tree import Fields, Group, Integers, Items, Node, Path
from trainvet.core.walk import is_flat, walk
from trainvet.sources import live_document

FieldRole = Literal["input", "label", "target", "tag"]
_MAX_SLOTS = 8  # a longer list is a collection, and not a record
_MAX_NOTED_ROWS = 1024
_LEAF_TYPES = frozenset([Tensor, Integers, int, float, str])
_MAX_DENSE = 1 << 24
_FILE_NAME = re.compile(r"[^\n]{1,1000}\.[A-Za-z][A-Za-z0-9]{1,4}")


class Notes:
    """What checks of samples note about a field, for a check of the whole pass to judge."""

    __slots__ = ("counts", "rows")

    def __init__(self) -> None:
        self.counts = Counter[Hashable]()
        self.rows: list[Any] = []  # of which a merge keeps an even selection

    def merge(self, other: Notes) -> None:
        self.counts.update(other.counts)
        self.rows += other.rows
        if len(self.rows) > _MAX_NOTED_ROWS:
            self.rows = self.rows[::2]


@dataclass(slots=True, eq=False)
class Leaf:
    """One field of one sample: a tensor, a list of numbers or a single value."""

    path: Path
    field: Path  # the path, with ANY_ITEM for an index into a collection
    node: Node
    dtype: str
    shape: tuple[int, ...]
    values: Array | None = None  # raw, so bfloat16 is uint16; `element` decodes them
    element: DType = DTYPES["float64"]
    unread: Absent | None = None
    role: FieldRole = "tag"
    reading: Reading = UNKNOWN  # what it was taken for, and why
    # Set by FieldAccumulator, as it reads the values.
    has_non_finite: bool = False
    class_counts: dict[int, int] | None = None  # of a label whose values are all integers
    notes: Notes | None = None  # of its field

    @property
    def kind(self) -> Kind | None:
        return self.reading.kind

    @property
    def is_integer(self) -> bool:
        return self.values is not None and self.element.kind == "int"

    @property
    def is_content(self) -> bool:
        """Whether it holds enough data to distinguish one sample from another."""
        if isinstance(self.node, str):
            return not is_file_name(self.node)
        if self.values is None:
            return isinstance(self.node, bytes | Items | Tensor)
        return self.values.size > 1


def is_file_name(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text)) and (" " not in text or text.startswith(("/", "./")))


def leaves_of(
    sample: Any, is_batch: bool = False, may_share: bool = False
) -> tuple[list[Leaf], list[str]]:
    """Return the leaves with their values, and the parts that could not be read.

    With `may_share`, images are not copied. Drop their values before the user's code runs again.
    """
    document = live_document(sample)
    root = document.root
    if isinstance(root, Group) and _is_one_record(root, is_batch):  # as most samples are
        entries = (((key,), node) for key, node in root.entries())
        return [_leaf(path, path, node, may_share) for path, node in entries], document.unread
    leaves = []
    parents: list[tuple[Path, bool]] = []  # each one's field, and whether it is a collection
    for path, node, same_as in walk(root):
        del parents[len(path) :]
        field = (*parents[-1][0], ANY_ITEM if parents[-1][1] else path[-1]) if path else ()
        if not isinstance(node, Group) or is_flat(node):
            leaves.append(_leaf(path, field, node, may_share))
        elif same_as is None:
            parents.append((field, _is_collection(node, path, is_batch)))
    return leaves, document.unread


def _is_one_record(root: Group, is_batch: bool) -> bool:
    """Whether each entry is a leaf and a field, as in ("text", 3) and unlike [0.5, 0.1]."""
    types = {*map(type, root.nodes)}
    if is_flat(root):
        return (root.type_name == "tuple" or len(types) > 1) and 0 < len(root) <= _MAX_SLOTS
    return types <= _LEAF_TYPES and not _is_collection(root, (), is_batch)


def _is_collection(group: Group, path: Path, is_batch: bool) -> bool:
    """Whether its items are one field. Those of a short tuple or top-level list are separate."""
    if not isinstance(group, Items):
        return False
    if len(group) > _MAX_SLOTS:
        return True
    if not path:
        return is_batch and group.type_name == "list" and _lists_samples(group)
    return group.type_name != "tuple" or (is_batch and _is_column(group))


def _lists_samples(items: Items) -> bool:
    """Whether the collate function has left the samples as they were, in a list."""
    if all(isinstance(node, Fields) for node in items.nodes):
        return len({repr(node.names) for node in items.nodes if isinstance(node, Fields)}) == 1
    return all(isinstance(node, Items) and not _is_column(node) for node in items.nodes)


def _is_column(items: Items) -> bool:
    """Whether it holds one field of each sample, as the tuples of `zip(*samples)` do."""
    forms = {(n.dtype, len(n.shape)) if isinstance(n, Tensor) else type(n) for n in items.nodes}
    return len(forms) == 1


def _leaf(path: Path, field: Path, node: Node, may_share: bool = False) -> Leaf:
    import numpy as np

    if isinstance(node, Tensor):
        leaf = Leaf(path, field, node, node.dtype, node.shape, element=node.element)
        if isinstance(node.data, Absent):
            leaf.unread = node.data
        elif (view := node.data.view()) is not None:
            leaf.values = view if may_share and view.ndim > 2 else view.copy("K")
        elif node.layout.startswith("sparse") and node.size > _MAX_DENSE:
            leaf.unread = Absent("it is sparse, and too large to make dense")
        else:
            try:
                leaf.values = node.read()
            except TrainvetError as error:
                leaf.unread = Absent(error.message)
        return leaf
    if type(node) is Integers:
        values = np.frombuffer(node.values, np.int64)
        return Leaf(path, field, node, "list", values.shape, values, DTYPES["int64"])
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


def fingerprint(leaves: Sequence[Leaf]) -> int:
    """Return a 64-bit hash of the values and shapes, or 0 if there are none to read."""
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
    if leaves and leaves[0].path and isinstance(leaves[0].path[0], str):  # a dict has no order
        paths = [repr(leaf.path) for leaf in leaves]
        parts = [part for _, part in sorted(zip(paths, parts, strict=True))]
    return digest(repr(parts).encode()) if parts else 0
