"""The tree that every file and live object is read into.

Leaves are tensors, plain Python values, symbols and blobs. Containers may be shared and may form
cycles, so code that visits a whole tree uses `walk`. Keys from a file are never hashed as
numbers, because a malicious file could choose ones that collide.
"""

from __future__ import annotations

import operator
import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast

from trainvet.core.errors import DamagedFileError, TruncatedFileError, error_for
from trainvet.core.storage import ByteSource, Storage
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.text import MAX_LISTED_FILES, in_natural_order, listing


@dataclass(frozen=True, slots=True, repr=False)
class Symbol:
    """A value kept only as text: a class, a function, a dtype or a date."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True, eq=False)
class Blob:
    """A long string or bytes object that stays in the file until it is asked for."""

    source: ByteSource
    is_text: bool

    def read(self, max_bytes: int | None = None) -> str | bytes:
        data = self.source.read(0, min(max_bytes or self.source.size, self.source.size))
        return data.decode("utf-8", "replace") if self.is_text else bytes(data)


Scalar: TypeAlias = bool | int | float | complex | str | bytes | Symbol | None
Key: TypeAlias = Scalar | tuple[Scalar, ...]
Path: TypeAlias = tuple[Key, ...]
Node: TypeAlias = "Tensor | Group | Blob | Scalar"


class Group:
    """A container or an object. `type_name` is its class, such as `dict` or `models.Net`."""

    __slots__ = ("nodes", "type_name")
    kind: Literal["mapping", "object", "sequence"]
    nodes: list[Node] | array[Any]
    type_name: str

    def __len__(self) -> int:
        return len(self.nodes)

    def entries(self) -> Iterator[tuple[Key, Node]]:
        raise NotImplementedError

    def key_at(self, position: int) -> Key:
        return self.names[position] if isinstance(self, Fields) else position

    def __repr__(self) -> str:
        return f"<{self.type_name} with {len(self)} entries>"


def read_blob(node: Node) -> Any:
    """Return a blob's string or bytes, and any other node as it is."""
    return node.read() if isinstance(node, Blob) else node


class Fields(Group, Mapping[Any, Any]):
    """A mapping, or an object whose attributes are the keys."""

    __slots__ = ("_index", "_sections", "kind", "names")
    nodes: list[Node]

    def __init__(self, type_name: str, kind: Literal["mapping", "object"] = "mapping") -> None:
        self.type_name = type_name
        self.kind = kind
        self.names: list[Key] = []
        self.nodes = []
        self._index: dict[str | bytes, int] | None = None
        self._sections: dict[str, int] | None = None

    @classmethod
    def of(cls, type_name: str, names: Iterable[Key], nodes: Iterable[Node]) -> Fields:
        fields = cls(type_name)
        fields.names, fields.nodes = list(names), list(nodes)
        return fields

    def add(self, key: Key, node: Node) -> None:
        self.names.append(key)
        self.nodes.append(node)
        self._index = self._sections = None

    def sort(self) -> None:
        """Put the entries in the natural order of their names, which must be strings."""
        self.names, self.nodes = in_natural_order(cast("list[str]", self.names), self.nodes)
        self._index = self._sections = None

    def entries(self) -> Iterator[tuple[Key, Node]]:
        return zip(self.names, self.nodes, strict=True)

    def __iter__(self) -> Iterator[Key]:
        return iter(self.names)

    def __contains__(self, key: object) -> bool:
        return self._position(key) is not None

    def __getitem__(self, key: Any) -> Any:
        if (position := self._position(key)) is None:
            raise KeyError(key)
        return read_blob(self.nodes[position])

    def get(self, key: Any, default: Any = None) -> Any:
        position = self._position(key)
        return default if position is None else read_blob(self.nodes[position])

    def section(self, name: str) -> tuple[Key, Node] | None:
        """Return the entry that has this lower-case name in any case.

        Keys with several dots are left out: they are layers' names, and there may be many.
        """
        if self._sections is None:
            texts = enumerate(map(str, self.names))
            self._sections = {text.lower(): index for index, text in texts if text.count(".") < 2}
        position = self._sections.get(name)
        return None if position is None else (self.names[position], self.nodes[position])

    def _position(self, key: Any) -> int | None:
        if self._index is None:
            self._index = {
                name if type(name) is str else _index_key(name): index
                for index, name in enumerate(self.names)
            }
        if hasattr(key, "__index__") and not isinstance(key, bool):
            key = operator.index(key)
        return self._index.get(key if type(key) is str else _index_key(key))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, dict) and dict(self) == other)

    def __repr__(self) -> str:
        names = ", ".join(repr(name)[:60] for name in self.names[:8])
        return f"<{self.type_name} with keys [{names}{', ...' if len(self) > 8 else ''}]>"


def _index_key(key: object) -> str | bytes:
    """Return a key under which 1, 1.0, True and "1" all differ."""
    return str.__str__(key) if isinstance(key, str) else repr(key).encode("utf-8", "surrogatepass")


class Items(Group, Sequence[Any]):
    """A list, tuple or set. A long list of floats or of integers is stored as an array."""

    __slots__ = ()
    kind = "sequence"

    def __init__(self, type_name: str, nodes: list[Node] | None = None) -> None:
        self.type_name = type_name
        self.nodes = [] if nodes is None else nodes

    def entries(self) -> Iterator[tuple[Key, Node]]:
        return enumerate(self.nodes)

    @property
    def is_flat(self) -> bool:
        """Whether it holds plain values only."""
        if isinstance(self.nodes, array):
            return True
        return not any(issubclass(kind, Tensor | Group | Blob) for kind in {*map(type, self.nodes)})

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [read_blob(node) for node in self.nodes[index]]
        return read_blob(self.nodes[index])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, list | tuple) and list(self) == list(other))


class Integers(Items):
    """A live list of integers, such as token ids, which is too long to look at item by item."""

    __slots__ = ("values",)

    def __init__(self, numbers: list[Any]) -> None:
        self.values = struct.pack(f"{len(numbers)}q", *numbers)  # faster than `array` is
        super().__init__("list", numbers.copy())

    @property
    def is_flat(self) -> bool:
        return True


@dataclass(slots=True)
class Reference:
    """A class or function that a pickle names."""

    name: str
    module: str
    place: tuple[Group, int] | None = None  # the first entry that uses it
    file: str | None = None  # within a folder


@dataclass(slots=True)
class PickleFacts:
    """What decides how torch.load and pickle.load would treat a file."""

    is_torch_file: bool
    refused: list[Reference] = field(default_factory=list)
    # Why torch.load(weights_only=True) refuses it under any allow-list, if it does.
    refusal: str | None = None
    dangerous: list[Reference] = field(default_factory=list)

    def add(self, other: PickleFacts) -> None:
        self.refused += other.refused
        self.dangerous += other.dangerous
        self.refusal = self.refusal or other.refusal

    def drop_refusals(self) -> None:
        """Drop torch.load's refusals, for a format that it does not open."""
        self.refused, self.refusal = [], None


class Missing(str):
    """A sentence that says what a file has lost, such as "the file is cut off"."""

    problem: str  # such as "is cut off"
    file: str | None  # None for the document's own file

    def __new__(cls, problem: str, file: str | None = None) -> Missing:
        sentence = super().__new__(cls, f"{file or 'the file'} {problem}")
        sentence.problem, sentence.file = problem, file
        return sentence

    def __reduce__(self) -> tuple[Any, ...]:
        return Missing, (self.problem, self.file)


class Duplicate(NamedTuple):
    """A tensor that two shards hold. The tree has the first."""

    name: str
    files: tuple[str, str]
    tensors: tuple[Tensor, Tensor]


class Shadowed(NamedTuple):
    """A file from another save into the same folder, and the one that is loaded in its place."""

    file: str
    by: str


class FolderFiles(Protocol):
    """The files beside a folder's weights, read on demand. Failure raises a `TrainvetError`."""

    @property
    def names(self) -> list[str]: ...

    def subfolder(self, name: str) -> FolderFiles | None:
        """Return None if there is no subfolder of that name."""

    def read_config(self, name: str) -> dict[str, Any]:
        """Read a JSON object as strictly as transformers does."""

    def read_text(self, name: str, max_bytes: int) -> tuple[str, bool]:
        """Return the start of a text file, and whether that is all of it."""

    def settings_files(self) -> Iterator[str]:
        """Yield the configs, scripts, logs, notes and Trainer's arguments, also of subfolders."""

    def open(self, name: str) -> Document:
        """Open a file, or the sharded model that it stands for."""

    def loaded_weights(self) -> str | None:
        """Return the weights file or the index that the model's library would load."""

    def other_formats(self) -> list[str]:
        """Return the files that should hold the same weights in another format."""

    def leftover_shards(self) -> list[str]:
        """Return the model's shards that no index lists, where they are not all that there is."""


@dataclass(slots=True)
class Document:
    """A tree, and what is known about its source."""

    root: Node
    format: str
    file: str | None = None
    size: int | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    pickle: PickleFacts | None = None
    # Checksummed records that hold structure or values, rather than one tensor's storage.
    records: list[tuple[str, Storage]] = field(default_factory=list)
    # Why the data has no checksums, if it has none.
    no_checksums: str | None = None
    # Parts that are not in the tree, or may be corrupt, and that belong to no single tensor.
    unreadable: list[Absent] = field(default_factory=list)
    # What is lost, although the tree still names everything that the file held.
    missing: list[Missing] = field(default_factory=list)
    # Parts of the source that the tree does not hold, although nothing is wrong with them.
    unread: list[str] = field(default_factory=list)
    files: list[ByteSource] = field(default_factory=list)
    # Whether the order of the root's keys means nothing, so that they are yet to be sorted.
    is_unordered: bool = False
    is_exported_model: bool = False  # such as TorchScript or torch.export
    duplicates: list[Duplicate] = field(default_factory=list)
    shadowed: list[Shadowed] = field(default_factory=list)
    # Where a folder's layout keeps the models, or None if only the tree can tell.
    model_paths: list[Path] | None = None
    copy_paths: list[Path] = field(default_factory=list)  # more weights, which are not counted
    # Of a source that holds a batch among other things: that batch, and its dataset indices.
    batch: Node = None
    samples: tuple[Any, ...] = ()
    # Of a folder: the names that may hold tensors and were not opened, which `unread` also tells,
    # and the paths of the files that are known to hold none.
    unopened: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    folder: FolderFiles | None = None

    @property
    def unopened_text(self) -> str:
        return f"the folder also holds {listing(self.unopened, MAX_LISTED_FILES)}"

    def require_readable(self) -> None:
        hint = "`trainvet show` lists what is intact."
        for part in self.unreadable:
            if part.cause:
                raise error_for(part.cause.code, part.reason, part.cause.hint or hint, self.file)
            kind = TruncatedFileError if part.code == "truncated" else DamagedFileError
            raise kind(f"it is damaged: {part.reason}", hint, self.file)

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()
