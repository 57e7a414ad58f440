"""A torch.distributed.checkpoint folder.

Its metadata is a pickle that gives each tensor's size, its chunks, and the range of a shard file
in which each chunk lies. Every such range, even for one number, is a whole torch.save file.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from trainvet.core import limits
from trainvet.core.boxes import Box, shape_of, size_of
from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import TrainvetError, about, damaged
from trainvet.core.joined import joined
from trainvet.core.storage import Window
from trainvet.core.tensor import Absent, Tensor, unreadable
from trainvet.core.tree import Document, Fields, Items, Node
from trainvet.core.words import count
from trainvet.sources.files import LocalFile
from trainvet.sources.formats import open_bytes
from trainvet.sources.parts import merge, shard_path
from trainvet.sources.pickles.convert import Converter
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.records import Global, attributes_of, pairs_of, size_in, state_of
from trainvet.sources.scope import Scope

_Place = tuple[str, int, int, bool]  # file, offset, length, and whether an extension transformed it


@dataclass(slots=True)
class _Entry:
    path: tuple[str | int, ...]
    dtype: DType | None = None  # None for any value but a tensor
    shape: tuple[int, ...] = ()
    # Both by a chunk's offsets as text.
    chunks: dict[str, Box] = field(default_factory=dict)
    places: dict[str, _Place] = field(default_factory=dict)


def read_folder(folder: str, indexes: list[str]) -> Document:
    """Ranks that save without talking to each other write an index each."""
    scope = Scope()
    document = Document(None, "", folder, size=0)
    entries: dict[str, _Entry] = {}
    for name in indexes:
        with about(os.path.join(folder, name)):
            file = LocalFile(os.path.join(folder, name))
            document.files.append(file)
            converter = Converter(Session(scope))
            _read_index(converter.session.load(file).value, entries, scope)
            converter.describe(document, is_torch_file=False)
    shards = _Shards(folder, document, scope)
    with about(folder):
        try:
            nodes = [(entry.path, shards.node(name, entry)) for name, entry in entries.items()]
        finally:
            document.check_unchanged()
    document.root = _nested(nodes)
    document.format = f"distributed checkpoint in {count(len(shards.files), 'shard')}"
    document.metadata = {}  # of safetensors shards, which repeats the index
    document.size = sum(file.size for file in document.files)
    if document.pickle:
        document.pickle.keep_only_dangers()
    return document


def _read_index(record: object, entries: dict[str, _Entry], scope: Scope) -> None:
    index = attributes_of(record, scope)
    if "state_dict_metadata" not in index:
        raise damaged("it is not the metadata of a distributed checkpoint")
    paths = attributes_of(index.get("planner_data"), scope)
    for name, described in attributes_of(index["state_dict_metadata"], scope).items():
        entry = entries.setdefault(name, _Entry(_path(paths.get(name), scope) or (name,)))
        if "chunks" in (fields := attributes_of(described, scope)):
            _describe_tensor(entry, name, fields, scope)
    for key, value in pairs_of(index.get("storage_data"), scope):
        chunk = attributes_of(key, scope)
        match chunk.get("fqn"), attributes_of(value, scope):
            case (
                str(name),
                {"relative_path": str(file), "offset": int(start), "length": int(length)} as place,
            ) if name in entries and min(start, length) >= 0:
                is_transformed = bool(place.get("transform_descriptors"))
                corner = str(size_in(chunk.get("offset")) or ())
                entries[name].places[corner] = (file, start, length, is_transformed)
            case _:
                raise damaged("it does not say where one of its chunks is")


def _path(record: object, scope: Scope) -> tuple[str | int, ...]:
    if not isinstance(record, tuple):
        return ()
    limits.DEPTH.check(len(record))
    scope.spend_nodes(len(record))
    return record if all(isinstance(key, str | int) for key in record) else ()


def _describe_tensor(entry: _Entry, name: str, fields: dict[str, object], scope: Scope) -> None:
    state = state_of(fields.get("properties"))  # a tuple, or before torch 2.3 a dict
    kind = (
        state[0] if isinstance(state, tuple) and state else attributes_of(state, scope).get("dtype")
    )
    dtype = DTYPES.get(kind.name.removeprefix("torch.")) if isinstance(kind, Global) else None
    shape, chunks = size_in(fields.get("size")), fields["chunks"]
    if dtype is None or shape is None or not isinstance(chunks, list):
        raise damaged(f"it has no valid dtype, size and chunks for {name!r}")
    entry.dtype, entry.shape = dtype, shape
    for chunk in (attributes_of(chunk, scope) for chunk in chunks):
        offsets, sizes = size_in(chunk.get("offsets")), size_in(chunk.get("sizes"))
        if offsets is None or sizes is None or len(offsets) != len(sizes):
            raise damaged(f"it has no valid offsets and sizes for a chunk of {name!r}")
        box = tuple(range(start, start + n) for start, n in zip(offsets, sizes, strict=True))
        if size_of(box):  # a rank may get none of a small tensor
            entry.chunks[str(offsets)] = box


class _Shards:
    def __init__(self, folder: str, document: Document, scope: Scope) -> None:
        self._folder, self._document, self._scope = folder, document, scope
        self.files: dict[str, LocalFile | Absent] = {}
        self._items: dict[str, Node | Absent] = {}

    def node(self, name: str, entry: _Entry) -> Node:
        if entry.dtype is None:
            value = self._item(entry.places.get("()"))
            return unreadable(value.reason, value.code) if isinstance(value, Absent) else value
        chunks = []
        for corner, box in entry.chunks.items():
            item = self._item(entry.places.get(corner))
            if isinstance(item, Fields):  # in safetensors, one item holds all of a file's tensors
                item = item.get(name)
            if not isinstance(item, Tensor) or (item.element, item.shape) != (
                entry.dtype,
                shape_of(box),
            ):
                wrong = Absent("one of its chunks is not what the metadata describes", "unreadable")
                item = Tensor(entry.dtype, (), "cpu", item if isinstance(item, Absent) else wrong)
            chunks.append((box, item))
        return joined(entry.dtype, entry.shape, chunks)

    def _item(self, place: _Place | None) -> Node | Absent:
        if place is None:
            return Absent("the metadata does not say where it is", "unreadable")
        name, start, length, is_transformed = place
        file = self._file(name)
        if isinstance(file, Absent):
            return file
        if is_transformed:
            return Absent("an extension such as Zstandard has encoded it")
        if (key := f"{start}:{name}") not in self._items:
            try:
                self._items[key] = self._open(file, name, start, length)
            except TrainvetError as error:
                if error.spoils_everything:
                    raise
                reason = f"in {name} at byte {start:,}, {error.message}"
                self._items[key] = Absent(reason, "unreadable")
        return self._items[key]

    def _open(self, file: LocalFile, name: str, start: int, length: int) -> Node | Absent:
        if start + max(length, 4) <= file.size and file.read(start, 4) != b"PK\x03\x04":
            length = file.size - start  # safetensors, whose length is given as one tensor's
        if start + length > file.size:
            if (what := f"the end of {name}") not in self._document.missing:
                self._document.missing.append(what)
            return Absent(f"its shard {name} is cut off", "truncated")
        with self._scope.inside():
            part = open_bytes(Window(file, start, length), self._scope)
        merge(self._document, name, part)
        return part.root

    def _file(self, name: str) -> LocalFile | Absent:
        if name not in self.files:
            path = shard_path(self._folder, name)
            try:
                file = self.files[name] = LocalFile(path)
                self._document.files.append(file)
            except TrainvetError as error:
                if error.code == "not-found":
                    self._document.missing.append(name)
                    self.files[name] = Absent(f"its shard {name} is missing", "truncated")
                else:
                    self.files[name] = Absent(f"of its shard {name}, {error.message}", "unreadable")
        return self.files[name]


def _nested(nodes: list[tuple[tuple[str | int, ...], Node]]) -> Node:
    """The state dict as it was before it was flattened."""
    root = Fields("dict")
    made: dict[tuple[int, str], tuple[Fields, int, Fields]] = {}  # parent, place in it, child
    for path, node in nodes:
        parent = root
        for key in path[:-1]:
            if (id(parent), repr(key)) not in made:
                made[id(parent), repr(key)] = (parent, len(parent), child := Fields("dict"))
                parent.add(key, child)
            parent = made[id(parent), repr(key)][2]
        parent.add(path[-1], node)
    for parent, place, child in reversed(made.values()):
        numbers = sorted(key for key in child.names if type(key) is int)
        if numbers == list(range(len(child))):  # flattening turns a dict's keys into text
            in_order = sorted(child.entries(), key=lambda entry: int(str(entry[0])))
            parent.nodes[place] = Items("list", [node for _, node in in_order])
    return root
