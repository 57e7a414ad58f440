"""Reading a torch.distributed.checkpoint folder.

Its metadata is a pickle that gives each tensor's size, its chunks, and the range of a shard file
in which each chunk lies. Every such range, even for one number, is a whole torch.save file.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from trainvet.core import collector
from trainvet.core.errors import DamagedFileError, NotFoundError, TrainvetError, errors_in
from trainvet.core.storage import ByteSource, Window
from trainvet.core.tensor import Absent, Tensor, unreadable
from trainvet.core.tensor_data.chunked import Chunked, Tiling
from trainvet.core.text import count
from trainvet.core.tree import Document, Fields, Items, Missing, Node
from trainvet.core.urls import join, without_secrets
from trainvet.sources.io.locations import open_location
from trainvet.sources.layouts.distributed_cache import ChunkCache, Repeat
from trainvet.sources.layouts.distributed_index import ChunkLocation, IndexEntry, read_index
from trainvet.sources.opening import read_any_format
from trainvet.sources.parts import merge, safe_shard_name
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.rules import make_converter
from trainvet.sources.registry import FORMATS
from trainvet.sources.scope import Scope

_NUMBER = re.compile("0|[1-9][0-9]{0,17}")
_NOT_AS_DESCRIBED = Absent("one of its chunks is not what the metadata describes", "unreadable")


@collector.paused()
def read_folder(folder: str, indexes: list[str]) -> Document:
    scope = Scope(FORMATS)
    document = Document(None, "", without_secrets(folder), size=0)
    entries: dict[str, IndexEntry] = {}
    for name in indexes:
        with errors_in(join(folder, name)):
            file = open_location(join(folder, name))
            document.files.append(file)
            converter = make_converter(Session(scope, has_bare_sizes=True))
            read_index(converter.session.load(file).value, entries, scope)
            converter.add_facts(document, is_torch_file=False)
    shards = _Shards(folder, document, scope)
    with errors_in(folder):
        try:
            nodes = [(entry.path, shards.node(name, entry)) for name, entry in entries.items()]
        finally:
            document.check_unchanged()
    document.root = _unflatten(nodes)
    document.format = f"distributed checkpoint in {count(len(shards.by_name), 'shard')}"
    document.metadata = {}  # of safetensors shards, which repeats the index
    document.size = sum(file.size for file in document.files)
    if document.pickle:
        document.pickle.drop_refusals()
    return document


@dataclass(slots=True)
class _Shard:
    name: str
    file: ByteSource
    # By where they start, which is inside the file and so safe to hash.
    items: dict[int, Node | Repeat | Absent] = field(default_factory=dict)
    bytes_read: int = 0
    is_cut: bool = False


class _Shards:
    def __init__(self, folder: str, document: Document, scope: Scope) -> None:
        self._folder, self._document, self._scope = folder, document, scope
        self.by_name: dict[str, _Shard | Absent] = {}
        self._cache = ChunkCache()
        self._tilings: dict[tuple[object, ...], Tiling] = {}

    def node(self, name: str, entry: IndexEntry) -> Node:
        if (dtype := entry.dtype) is None:
            value = self._item(entry.locations.get("()"))
            if isinstance(value, Absent):
                return replace(unreadable(""), data=value)
            return value.tensor() if isinstance(value, Repeat) else value
        tiling = self._tiling(entry)
        items = [self._item(entry.locations.get(offsets)) for offsets in entry.chunks]
        chunks, device = [], None
        for item, shape in zip(items, tiling.shapes, strict=True):
            if type(item) is Fields:  # in safetensors, one item holds all of a file's tensors
                item = item.get(name)
            like = item.like if type(item) is Repeat else item
            if type(like) is not Tensor or (like.element, like.shape) != (dtype, shape):
                problem = item if isinstance(item, Absent) else _NOT_AS_DESCRIBED
                return Tensor(dtype, entry.shape, device or "cpu", problem)
            device = device or like.device
            if type(like.data) is Absent:
                return Tensor(dtype, entry.shape, device, like.data)
            chunks.append(item)
        if tiling.is_whole:
            return _tensors(chunks)[0]
        data = tiling.problem or Chunked(dtype, tiling, partial(_tensors, chunks))
        return Tensor(dtype, entry.shape, device or "cpu", data)

    def _tiling(self, entry: IndexEntry) -> Tiling:
        key = str(entry.shape), *map(id, entry.chunks.values())  # equal boxes are one object
        if key not in self._tilings:
            self._tilings[key] = Tiling(entry.shape, list(entry.chunks.values()))
        return self._tilings[key]

    def _item(self, location: ChunkLocation | None) -> Node | Repeat | Absent:
        if location is None:
            return Absent("the metadata does not say where it is", "unreadable")
        name, start, length, is_transformed = location
        shard = self.by_name.get(name) or self._shard(safe_shard_name(name))
        if isinstance(shard, Absent):
            return shard
        if is_transformed:
            return Absent("an extension such as Zstandard has encoded it")
        if start > shard.file.size:
            return self._cut_off(shard)
        if start not in shard.items:
            try:
                shard.items[start] = self._open(shard, start, length)
            except TrainvetError as error:
                reason = f"in {shard.name} at byte {start:,}, {error.message}"
                shard.items[start] = replace(Absent.of(error, reason), code="unreadable")
        return shard.items[start]

    def _open(self, shard: _Shard, start: int, length: int) -> Node | Repeat | Absent:
        file = shard.file
        is_inside = start + max(length, 4) <= file.size
        repeat = self._cache.match(file, start, length) if is_inside else None
        if is_inside and not repeat and file.read(start, 4) != b"PK\x03\x04":
            length = file.size - start  # safetensors, whose length is given as one tensor's
        if start + length > file.size:
            return self._cut_off(shard)
        shard.bytes_read += length
        if shard.bytes_read > file.size:  # or a small file could cause endless reading
            raise DamagedFileError("the metadata gives it bytes that belong to other chunks")
        if repeat:
            return repeat
        item = Window(file, start, length)
        with self._scope.inside():
            part = read_any_format(item, self._scope)
        self._cache.learn(item, part)
        merge(self._document, shard.name, part)
        return part.root

    def _cut_off(self, shard: _Shard) -> Absent:
        what = Missing("is cut off", f"its shard {shard.name}")
        if not shard.is_cut:
            shard.is_cut = True
            self._document.missing.append(what)
        return Absent(str(what), "truncated")

    def _shard(self, name: str) -> _Shard | Absent:
        if name not in self.by_name:
            try:
                file = open_location(join(self._folder, name))
                self.by_name[name] = _Shard(name, file)
                self._document.files.append(file)
            except NotFoundError:
                what = Missing("is missing", f"its shard {name}")
                self._document.missing.append(what)
                self.by_name[name] = Absent(str(what), "truncated")
            except TrainvetError as error:
                self.by_name[name] = Absent.of(error, f"in its shard {name}, {error.message}")
        return self.by_name[name]


def _tensors(chunks: list[Any]) -> list[Tensor]:
    return [chunk.tensor() if type(chunk) is Repeat else chunk for chunk in chunks]


def _unflatten(nodes: list[tuple[tuple[str | int, ...], Node]]) -> Node:
    """Return the state dict as it was before it was flattened."""
    root = Fields("dict")
    made: dict[tuple[int, str], tuple[Fields, int, Fields]] = {}  # parent, position, child
    for path, node in nodes:
        parent = root
        for key in path[:-1]:
            if (id(parent), repr(key)) not in made:
                made[id(parent), repr(key)] = (parent, len(parent), child := Fields("dict"))
                parent.add(key, child)
            parent = made[id(parent), repr(key)][2]
        parent.add(path[-1], node)
    for parent, position, child in reversed(made.values()):
        numbers = sorted(key for key in child.names if type(key) is int)
        if numbers == list(range(len(child))):  # flattening turns a dict's keys into text
            in_order = sorted(child.entries(), key=lambda entry: int(str(entry[0])))
            parent.nodes[position] = Items("list", [node for _, node in in_order])
    for fields in (root, *(child for _, _, child in made.values())):
        _restore_integer_keys(fields)
    return root


def _restore_integer_keys(optimizer: Fields) -> None:
    """Turn the keys of `state` back into integers, if `param_groups` shows that they were."""
    if "param_groups" not in optimizer.names:
        return
    state, groups = optimizer.get("state"), optimizer["param_groups"]
    if not (isinstance(state, Fields) and isinstance(groups, Items) and len(groups)):
        return
    numbers = groups[0].get("params") if isinstance(groups[0], Fields) else None
    if isinstance(numbers, Items) and len(numbers) and type(numbers[0]) is int:
        numbered = Fields("dict")
        for key, node in state.entries():
            numbered.add(int(key) if isinstance(key, str) and _NUMBER.fullmatch(key) else key, node)
        optimizer.nodes[optimizer.names.index("state")] = numbered
