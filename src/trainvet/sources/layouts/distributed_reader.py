"""Reading a torch.distributed.checkpoint folder.

Its metadata is a pickle that gives each tensor's size, its chunks, and the range of a shard file
in which each chunk lies. Every such range, even for one number, is a whole torch.save file.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from trainvet.core.boxes import shape_of
from trainvet.core.errors import DamagedFileError, NotFoundError, TrainvetError, errors_in
from trainvet.core.storage import ByteSource, Window
from trainvet.core.tensor import Absent, Tensor, unreadable
from trainvet.core.tensor_data.chunked import chunked_tensor
from trainvet.core.text import count
from trainvet.core.tree import Document, Fields, Items, Missing, Node
from trainvet.core.urls import join, without_secrets
from trainvet.sources.io.locations import open_location
from trainvet.sources.layouts.distributed_cache import ChunkCache
from trainvet.sources.layouts.distributed_index import ChunkLocation, IndexEntry, read_index
from trainvet.sources.opening import read_any_format
from trainvet.sources.parts import merge, safe_shard_name
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.rules import make_converter
from trainvet.sources.registry import FORMATS
from trainvet.sources.scope import Scope

_NUMBER = re.compile("0|[1-9][0-9]{0,17}")


def read_folder(folder: str, indexes: list[str]) -> Document:
    scope = Scope(FORMATS)
    document = Document(None, "", without_secrets(folder), size=0)
    entries: dict[str, IndexEntry] = {}
    for name in indexes:
        with errors_in(join(folder, name)):
            file = open_location(join(folder, name))
            document.files.append(file)
            converter = make_converter(Session(scope))
            read_index(converter.session.load(file).value, entries, scope)
            converter.add_facts(document, is_torch_file=False)
    shards = _Shards(folder, document, scope)
    with errors_in(folder):
        try:
            nodes = [(entry.path, shards.node(name, entry)) for name, entry in entries.items()]
        finally:
            document.check_unchanged()
    document.root = _unflatten(nodes)
    document.format = f"distributed checkpoint in {count(len(shards.files), 'shard')}"
    document.metadata = {}  # of safetensors shards, which repeats the index
    document.size = sum(file.size for file in document.files)
    if document.pickle:
        document.pickle.drop_refusals()
    return document


class _Shards:
    def __init__(self, folder: str, document: Document, scope: Scope) -> None:
        self._folder, self._document, self._scope = folder, document, scope
        self.files: dict[str, ByteSource | Absent] = {}
        self._items: dict[str, Node | Absent] = {}
        self._bytes_read = Counter[str]()
        self._cache = ChunkCache()

    def node(self, name: str, entry: IndexEntry) -> Node:
        if entry.dtype is None:
            value = self._item(entry.locations.get("()"))
            return replace(unreadable(""), data=value) if isinstance(value, Absent) else value
        chunks = []
        for offsets_key, box in entry.chunks.items():
            item = self._item(entry.locations.get(offsets_key))
            if isinstance(item, Fields):  # in safetensors, one item holds all of a file's tensors
                item = item.get(name)
            expected = entry.dtype, shape_of(box)
            if not isinstance(item, Tensor) or (item.element, item.shape) != expected:
                wrong = Absent("one of its chunks is not what the metadata describes", "unreadable")
                item = Tensor(entry.dtype, (), "cpu", item if isinstance(item, Absent) else wrong)
            chunks.append((box, item))
        return chunked_tensor(entry.dtype, entry.shape, chunks)

    def _item(self, location: ChunkLocation | None) -> Node | Absent:
        if location is None:
            return Absent("the metadata does not say where it is", "unreadable")
        name, start, length, is_transformed = location
        file = self._file(name := safe_shard_name(name))
        if isinstance(file, Absent):
            return file
        if is_transformed:
            return Absent("an extension such as Zstandard has encoded it")
        if (key := f"{start}:{name}") not in self._items:
            try:
                self._items[key] = self._open(file, name, start, length)
            except TrainvetError as error:
                reason = f"in {name} at byte {start:,}, {error.message}"
                self._items[key] = replace(Absent.of(error, reason), code="unreadable")
        return self._items[key]

    def _open(self, file: ByteSource, name: str, start: int, length: int) -> Node | Absent:
        if start + max(length, 4) <= file.size and file.read(start, 4) != b"PK\x03\x04":
            length = file.size - start  # safetensors, whose length is given as one tensor's
        if start + length > file.size:
            if (what := Missing("is cut off", f"its shard {name}")) not in self._document.missing:
                self._document.missing.append(what)
            return Absent(str(what), "truncated")
        item = Window(file, start, length)
        self._bytes_read[name] += length
        if self._bytes_read[name] > file.size:  # or a small file could cause endless reading
            raise DamagedFileError("the metadata gives it bytes that belong to other chunks")
        if tensor := self._cache.match(item):
            return tensor
        with self._scope.inside():
            part = read_any_format(item, self._scope)
        self._cache.learn(item, part)
        merge(self._document, name, part)
        return part.root

    def _file(self, name: str) -> ByteSource | Absent:
        if name not in self.files:
            path = join(self._folder, name)
            try:
                file = self.files[name] = open_location(path)
                self._document.files.append(file)
            except NotFoundError:
                what = Missing("is missing", f"its shard {name}")
                self._document.missing.append(what)
                self.files[name] = Absent(str(what), "truncated")
            except TrainvetError as error:
                self.files[name] = Absent.of(error, f"in its shard {name}, {error.message}")
        return self.files[name]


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
