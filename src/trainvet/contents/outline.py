"""The tree that `show` reports: statistics and shortened values, detached from the file."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

from trainvet.contents.tensor_table import TensorEntry, TensorTable
from trainvet.core.dtypes import DTYPES
from trainvet.core.paths import key_json, path_json
from trainvet.core.secrets import Hidden
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Blob, Group, Items, Key, Node, Path, Scalar, Symbol
from trainvet.core.walk import Visit
from trainvet.findings import Finding, Severity, json_value
from trainvet.stats.field_stats import Stats
from trainvet.stats.kernel import Accumulator
from trainvet.stats.summary import Summary

MAX_TEXT = 1000  # characters of a string, or bytes
MAX_LIST_VALUES = 100
CONTAINER_KINDS = ("mapping", "object", "sequence")
_TYPE_NAMES = {Symbol: "symbol", type(None): "None", Hidden: "str"}


@dataclass(slots=True, eq=False)
class Entry:
    """One node. A `list` holds plain values only; a `sequence` has entries of its own."""

    path: Path
    kind: Literal["mapping", "object", "sequence", "list", "tensor", "value", "reference"]
    type_name: str = ""
    length: int | None = None  # of the whole container or string
    children: Sequence[int] = ()  # their numbers in the outline
    tensor: TensorEntry | None = None
    start: Sequence[Scalar] = ()  # `values`, but still an array if the list was one
    summary: Summary | None = None  # `numbers`, which short integers get only when asked
    item_type: str = ""  # set if all of a list's items have one type
    same_as: Path | None = None

    @property
    def values(self) -> tuple[Scalar, ...]:
        """A single value, or the start of a list."""
        return tuple(self.start)

    @property
    def numbers(self) -> Summary | None:
        """The statistics of a list's numbers."""
        if self.summary is None and self.is_short_integers:
            self.summary = summarize_numbers(self.start)
        return self.summary

    @property
    def is_short_integers(self) -> bool:
        """Whether `start` is a whole list of packed integers, of which a file may have millions."""
        is_packed = isinstance(self.start, array) and self.start.typecode == "i"
        return is_packed and self.kind == "list" and len(self.start) == self.length

    @property
    def has_non_finite(self) -> bool:
        return bool(self.summary and (self.summary.nan or self.summary.inf))


class Outline:
    """The nodes are numbered: first the tensors, by their position, and then the other entries.

    `tensors` holds those among the visits, in their order.
    """

    def __init__(self, visits: Iterable[Visit], tensors: TensorTable) -> None:
        self.tensors = tensors
        self.others: list[Entry] = []  # parents first
        siblings: list[list[int]] = [[]]  # at each depth, the children of the latest container
        position, numbers = 0, count(len(tensors))
        for path, node, same_as in visits:
            if isinstance(node, Tensor):
                siblings[len(path)].append(position)
                position += 1
                continue
            siblings[len(path)].append(next(numbers))
            self.others.append(entry := _entry(path, node, same_as))
            if entry.kind in CONTAINER_KINDS:
                siblings[len(path) + 1 :] = [[]]
                entry.children = siblings[-1]
        self.root = siblings[0][0]
        self.paths = tensors.paths + [entry.path for entry in self.others]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> Entry:
        if entry := self.other(number):
            return entry
        return Entry(self.paths[number], "tensor", tensor=self.tensors[number])

    def other(self, number: int) -> Entry | None:
        """Return the entry of a node, or None if it is a tensor."""
        index = number - len(self.tensors.paths)
        return self.others[index] if index >= 0 else None

    def numbered_others(self) -> Iterator[tuple[int, Entry]]:
        return enumerate(self.others, len(self.tensors))

    def children_of(self, number: int) -> Sequence[int]:
        return entry.children if (entry := self.other(number)) else ()

    def keys_in(self, entry: Entry) -> list[Key]:
        paths = self.paths
        return [paths[child][-1] for child in entry.children]

    def numbers(self) -> Iterator[int]:
        """Yield the nodes in the order of the visits."""
        stack = [self.root]
        while stack:
            yield (number := stack.pop())
            stack += self.children_of(number)[::-1]

    def preorder(self) -> Iterator[Entry]:
        return map(self.__getitem__, self.numbers())

    def numbers_of(self, findings: Iterable[Finding]) -> list[int | None]:
        """Return the node that each finding is about, where there is one."""
        paths = [finding.path for finding in findings]
        if all(path is None for path in paths):
            return [None] * len(paths)
        numbers = dict(zip(map(repr, self.paths), range(len(self)), strict=True))
        return list(map(numbers.get, map(repr, paths)))

    def severities(self, findings: Sequence[Finding]) -> dict[int, Severity]:
        """Return the highest severity at each node that has one. Findings come sorted by that."""
        pairs = list(zip(self.numbers_of(findings), findings, strict=True))
        return {number: found.severity for number, found in pairs[::-1] if number is not None}

    def to_dict(self) -> dict[str, Any]:
        root: dict[str, Any] = {}
        stack = [(self.root, root)]
        while stack:
            number, into = stack.pop()
            if not (entry := self.other(number)):
                into["kind"], into["index"] = "tensor", number
                continue
            into["kind"], into["type"] = entry.kind, entry.type_name
            if entry.length is not None:
                into["length"] = entry.length
            if entry.same_as is not None:
                into["path"] = path_json(entry.same_as)
            elif entry.kind == "value":
                into["value"] = json_value(entry.start[0])
            elif entry.kind == "list":
                values = list(entry.start)
                into["values"] = values if entry.item_type == "int" else json_value(values)
                into["stats"] = entry.numbers and Stats.of(entry.numbers).to_dict()
            else:
                into["entries"] = [{"key": key_json(key)} for key in self.keys_in(entry)]
                stack += zip(entry.children, into["entries"], strict=True)
        return root


def _entry(path: Path, node: Group | Blob | Scalar, same_as: Path | None) -> Entry:
    if isinstance(node, Group):
        entry = Entry(path, node.kind, node.type_name, len(node.nodes))
        if same_as is not None:
            entry.kind, entry.same_as = "reference", same_as
        shows_values = same_as is None or len(node) <= MAX_LIST_VALUES
        if shows_values and isinstance(node, Items) and node.is_flat:
            start: Sequence[Any] = node.nodes[:MAX_LIST_VALUES]
            entry.start = start if isinstance(start, array) else tuple(map(_shortened, start))
            if same_as is None:
                entry.kind = "list"
                entry.summary = None if entry.is_short_integers else summarize_numbers(node.nodes)
                kinds = {*map(type, start[:1] if isinstance(start, array) else node.nodes)}
                entry.item_type = kinds.pop().__name__ if len(kinds) == 1 else ""
        return entry
    if isinstance(node, Blob):
        text = node.read(MAX_TEXT)
        return Entry(path, "value", type(text).__name__, node.source.size, start=(text,))
    type_name = _TYPE_NAMES.get(type(node), type(node).__name__)
    length = len(node) if isinstance(node, str | bytes) else None
    return Entry(path, "value", type_name, length, start=(_shortened(node),))


def _shortened(value: Any) -> Scalar:
    shortened: Scalar = value[:MAX_TEXT] if isinstance(value, str | bytes) else value
    return shortened


def summarize_numbers(nodes: Sequence[Node]) -> Summary | None:
    """Return statistics of the numbers (complex ones by magnitude), or None if there are none."""
    if not isinstance(nodes, array):
        nodes = array("d", [number for number in map(_as_float, nodes) if number is not None])
    if not nodes:
        return None
    accumulator = Accumulator(
        DTYPES["float64" if nodes.typecode == "d" else f"int{8 * nodes.itemsize}"]
    )
    accumulator.add_bytes(nodes)
    *figures, _, level = accumulator.summary()
    return Summary._make((*figures, b"", level))  # without its sample


def _as_float(node: Node) -> float | None:
    if type(node) is complex:
        return math.nan if node != node else math.hypot(node.real, node.imag)
    if type(node) is float or (type(node) is int and node.bit_length() < 1024):
        return node
    return None


def first_in_list(nodes: Iterable[Node], kind: Literal["nan", "inf"]) -> int:
    test = math.isnan if kind == "nan" else math.isinf
    return next(index for index, node in enumerate(nodes) if test(_as_float(node) or 0))
