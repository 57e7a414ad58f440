"""HDF5, through h5py: groups are mappings, datasets tensors, and attributes plain values.

Nothing outside the file is read. Links other than hard ones are shown and not followed, and
datasets that are stored in other files have no values.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from trainvet.core import boxes, errors, limits
from trainvet.core.dtypes import Array, DType
from trainvet.core.storage import ByteSource, Window
from trainvet.core.tensor import Absent, Data, Tensor, unreadable
from trainvet.core.text import listing
from trainvet.core.tree import Document, Fields, Items, Node, Symbol
from trainvet.sources.io.child_process import Heartbeat, try_in_child
from trainvet.sources.io.local import stream
from trainvet.sources.numpy_arrays import array_node, array_type
from trainvet.sources.scope import Scope

Shape = tuple[int, ...]

_CHUNK_CACHE_BYTES = 64 << 20
_MAX_STRINGS = 10_000
_OBJECT = DType("object", "opaque", 8, "V8")
_NODES_PER_OBJECT = 8
_EXTERNAL = Absent("its data is in other files, which are not opened")
_TOO_LARGE = Absent(f"it expands to too much data; raise {limits.EXPANSION.variable}")


def read(file: ByteSource, scope: Scope) -> Document:
    try:
        import h5py
    except ImportError:
        hint = "pip install h5py"
        raise errors.MissingPackageError("it is HDF5, which needs h5py", hint) from None

    def read_tree(source: ByteSource, heartbeat: Heartbeat) -> Document:
        with _hdf5_errors(is_trial=source is not file):
            return _Reader(h5py, source, scope, heartbeat).document()

    # One changed byte in a heap of strings is enough to send the library into an endless loop.
    # Before 3.14, h5py does not take its own lock for a fork.
    try_in_child("HDF5", read_tree, file, h5py._objects.phil)
    return read_tree(file, lambda: None)


@contextmanager
def _hdf5_errors(*, is_trial: bool = False) -> Iterator[None]:
    """Convert h5py's errors: a corrupt file can raise nearly any built-in exception."""
    try:
        yield
    except errors.TrainvetError:
        raise
    except Exception as error:
        # The trial's memory is capped, so there a shortage is the file's doing.
        if not is_trial and (shortage := errors.shortage(error)):
            raise shortage from None
        if "truncated file" in str(error):
            raise errors.TruncatedFileError("this HDF5 file is cut off") from None
        raise errors.DamagedFileError(f"HDF5 cannot read it ({str(error)[:200]})") from None


class _File:
    """An h5py file that stays open as long as a tensor refers to it."""

    def __init__(self, h5py: Any, source: ByteSource) -> None:
        self.source = source
        self.handle = h5py.File(stream(source), "r", rdcc_nbytes=_CHUNK_CACHE_BYTES)
        weakref.finalize(self, self.handle.close)
        # Each open dataset has a cache of its own.
        self.dataset = lru_cache(maxsize=2)(self.handle.__getitem__)


@dataclass(frozen=True, slots=True, eq=False)
class _Dataset(Data):
    """Data that only the library can decode, such as compressed chunks."""

    is_thread_safe = False  # h5py holds one lock, and chunks are cheapest in order
    file: _File
    path: bytes
    fields: list[str]  # names that select a nested field of a compound dataset
    raw_dtype: str

    def read(self, box: boxes.Box) -> Array:
        import numpy as np

        if not boxes.size_of(box):
            return np.empty(boxes.shape_of(box), self.raw_dtype)
        with _hdf5_errors():
            dataset = self.file.dataset(self.path)
            rank = dataset.ndim  # a field that is an array has more axes
            view = dataset.fields(self.fields[:1]) if self.fields else dataset
            values = np.asarray(view[boxes.slices(box[:rank])])
            for name in self.fields:
                values = values[name]
            values = values[(slice(None),) * rank + boxes.slices(box[rank:])]
            self.file.source.check_unchanged()
            return np.array(values, values.dtype.newbyteorder("=")).view(self.raw_dtype)


class _Reader:
    def __init__(self, h5py: Any, source: ByteSource, scope: Scope, heartbeat: Heartbeat) -> None:
        self._h5py, self._scope, self._heartbeat = h5py, scope, heartbeat
        self._file = _File(h5py, source)
        self._nodes: dict[str, Node] = {}  # by address: hard links can share objects, and loop
        self._unfilled: deque[tuple[bytes, Fields, int]] = deque()
        self._external: list[str] = []

    def document(self) -> Document:
        root = self._node(b"/", self._file.handle["/"], 0)
        while self._unfilled:
            self._fill(*self._unfilled.popleft())
        unread = [f"links to other files: {listing(self._external)}"] if self._external else []
        reason = "HDF5 has them only where a dataset was written with fletcher32"
        return Document(root, "HDF5", unread=unread, no_checksums=reason)

    def _node(self, path: bytes, item: Any, depth: int) -> Node:
        address = str(self._h5py.h5o.get_info(item.id).addr)
        if address not in self._nodes:
            if isinstance(item, self._h5py.Group):
                limits.DEPTH.check(depth)
                self._nodes[address] = group = Fields("group")
                self._unfilled.append((path, group, depth))
            elif isinstance(item, self._h5py.Dataset):
                self._nodes[address] = self._dataset(path, item)
            else:
                self._nodes[address] = Symbol("<datatype>")
        return self._nodes[address]

    def _fill(self, path: bytes, fields: Fields, depth: int) -> None:
        group, h5l = self._file.handle[path], self._h5py.h5l
        names = [name if isinstance(name, bytes) else name.encode() for name in group]
        self._scope.spend_nodes(_NODES_PER_OBJECT * len(names))
        keys = [name.decode("utf-8", "replace") for name in names]
        taken = set(keys)
        for key, value in self._attributes(group):
            fields.add(f"@{key}" if key in taken else key, value)
        for name, key in zip(names, keys, strict=True):
            self._heartbeat()
            if b"/" in name:  # the library would take it as a path, and follow any link on it
                raise errors.DamagedFileError(f"it has a link named {key!r}")
            kind = group.id.links.get_info(name).type
            if kind == h5l.TYPE_HARD:
                item = group[name]
                self._scope.hold(len(path) + len(name))
                fields.add(key, self._node(path.rstrip(b"/") + b"/" + name, item, depth + 1))
                if not isinstance(item, self._h5py.Group):
                    for attribute, value in self._attributes(item):
                        fields.add(f"{key}@{attribute}", value)
                continue
            target = group.id.links.get_val(name)
            target = target if kind == h5l.TYPE_SOFT else b":".join(target)
            text = target.decode("utf-8", "replace")
            fields.add(key, Symbol(f"<link to {text}>"))
            if kind != h5l.TYPE_SOFT:
                self._external.append(text)

    def _attributes(self, item: Any) -> Iterator[tuple[str, Node]]:
        for name in item.attrs:
            self._heartbeat()
            described = item.attrs.get_id(name)
            self._scope.spend_nodes(_NODES_PER_OBJECT + math.prod(described.shape or ()))
            if described.dtype.hasobject and not self._h5py.check_string_dtype(described.dtype):
                yield str(name), Symbol("<references or lists>")
            else:
                yield str(name), self._plain(item.attrs[name])

    def _plain(self, value: Any) -> Node:
        if getattr(value, "ndim", 0):
            return Items("list", [self._plain(part) for part in value.reshape(-1)])
        value = value.item() if hasattr(value, "item") else value
        if isinstance(value, bytes | str):
            self._scope.hold(len(value))
            return value.decode("utf-8", "replace") if isinstance(value, bytes) else value
        if isinstance(value, int | float | complex):
            return value
        return None if isinstance(value, self._h5py.Empty) else Symbol(str(value)[:200])

    def _dataset(self, path: bytes, dataset: Any) -> Node:
        layout = dataset.id.get_create_plist()
        # Asking a virtual dataset for its shape can already open its sources.
        if layout.get_layout() == self._h5py.h5d.VIRTUAL:
            return unreadable(_EXTERNAL.reason, None)
        if dataset.shape is None:
            return None
        shape, dtype = dataset.shape, dataset.dtype
        absent = _EXTERNAL if layout.get_external_count() else self._why_unreadable(dataset, layout)
        if not absent and self._h5py.check_string_dtype(dtype) and dtype.hasobject:
            if dataset.size <= _MAX_STRINGS:
                self._scope.spend_nodes(dataset.size)
                return self._plain(dataset[()])
        elif not absent and dtype.kind in "iuf" and (start := dataset.id.get_offset()):
            is_standard = dataset.id.get_type() == self._h5py.h5t.py_create(dtype)
            if is_standard and dataset.id.get_storage_size():
                source = self._file.source
                stored = Window(source, start, max(0, min(dataset.nbytes, source.size - start)))
                return array_node(stored, array_type(dtype.str), shape, False)
        return self._lazy_dataset(path, [], dtype, shape, absent)

    def _why_unreadable(self, dataset: Any, layout: Any) -> Absent | None:
        # Chunks that were never written take no room, so a small file can declare any size.
        item = dataset.dtype.itemsize
        dataset.id.get_storage_size()  # walks the chunk index, so the child process tests it
        if math.prod(dataset.chunks or ()) * item > limits.HELD.value:
            return Absent(f"its chunks are too large to unpack; raise {limits.HELD.variable}")
        for code, *_ in map(layout.get_filter, range(layout.get_nfilters())):
            if not self._h5py.h5z.filter_avail(code):
                return Absent(f"it needs HDF5 filter {code}, which is not installed")
        return None if self._scope.can_expand(math.prod(dataset.shape) * item) else _TOO_LARGE

    def _lazy_dataset(
        self, path: bytes, fields: list[str], dtype: Any, shape: Shape, absent: Absent | None
    ) -> Node:
        shape, dtype = shape + dtype.shape, dtype.base
        if dtype.names:
            record = Fields("numpy.ndarray", "object")
            for name in dtype.names:
                node = self._lazy_dataset(path, [*fields, name], dtype[name], shape, absent)
                record.add(name, node)
            return record
        element = array_type(dtype.str).dtype
        if element is None or not element.size:
            element, absent = _OBJECT, absent or Absent("its elements vary in length")
        data = absent or _Dataset(self._file, path, fields, element.raw_dtype)
        return Tensor(element, shape, "cpu", data)
