"""The metadata of a distributed checkpoint: each value's path, chunks and their locations."""

import sys
from dataclasses import dataclass, field
from typing import Any

from trainvet.core import limits
from trainvet.core.boxes import Box
from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import DamagedFileError
from trainvet.sources.pickles.records import Call, Dict, Global, attributes_of, pairs_of, shape_in
from trainvet.sources.scope import Scope

# The file, offset and length, and whether an extension transformed the bytes.
ChunkLocation = tuple[str, int, int, bool]
# The attributes of the three objects that each chunk has, in the order in which torch sets them.
_CHUNK = ["offsets", "sizes"]
_CHUNK_KEY = ["fqn", "index", "offset"]
_LOCATION = ["relative_path", "offset", "length"]
_MAX_REMEMBERED = 1 << 14


@dataclass(slots=True)
class IndexEntry:
    path: tuple[str | int, ...]
    dtype: DType | None = None  # None for any value but a tensor
    shape: tuple[int, ...] = ()
    # Both are keyed by a chunk's offsets, as text.
    chunks: dict[str, Box] = field(default_factory=dict)
    locations: dict[str, ChunkLocation] = field(default_factory=dict)


def read_index(record: object, entries: dict[str, IndexEntry], scope: Scope) -> None:
    index, shapes = attributes_of(record, scope), _Shapes()
    if "state_dict_metadata" not in index:
        raise DamagedFileError("it is not the metadata of a distributed checkpoint")
    paths = attributes_of(index.get("planner_data"), scope)
    for name, described in attributes_of(index["state_dict_metadata"], scope).items():
        entry = entries.setdefault(name, IndexEntry(_path(paths.get(name), scope) or (name,)))
        if "chunks" in (fields := attributes_of(described, scope)):
            _describe_tensor(entry, name, fields, shapes, scope)
    for key, value in pairs_of(index.get("storage_data"), scope):
        name, _, offsets, _ = _attributes(key, _CHUNK_KEY, scope)
        file, start, length, others = _attributes(value, _LOCATION, scope)
        is_named = isinstance(name, str) and isinstance(file, str) and name in entries
        is_range = isinstance(start, int) and isinstance(length, int) and start >= 0 <= length
        if not (is_named and is_range):
            raise DamagedFileError("it does not say where one of its chunks is")
        is_transformed = bool(others and others.get("transform_descriptors"))
        entries[name].locations[shapes.text(offsets) or "()"] = file, start, length, is_transformed


def _attributes(record: object, names: list[str], scope: Scope) -> list[Any]:
    """Return the values of these attributes, and then all attributes if it has any others."""
    if type(record) is Call and type(state := record.state) is Dict and not record.assigned:
        items = state.items
        if len(items) == 2 * len(names) and items[::2] == names:
            return [*items[1::2], None]
    found = attributes_of(record, scope)
    return [*map(found.get, names), found]


class _Shapes:
    """Checks each distinct size and box once. They are known by their text, to hash no number."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}  # by the record's id, which equal ones often share
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._boxes: dict[tuple[str, str], Box] = {}

    def text(self, record: object) -> str:
        """Return "" if it is not a valid size."""
        if text := self._texts.get(id(record)):
            return text
        if (shape := shape_in(record)) is None:
            return ""
        if len(self._texts) > _MAX_REMEMBERED:
            self._texts.clear()
        text = self._texts[id(record)] = sys.intern(str(shape))
        self._shapes[text] = shape
        return text

    def box(self, offsets: str, sizes: str) -> Box | None:
        """Return the same object for the same box, or None if the two make none."""
        if (box := self._boxes.get((offsets, sizes))) is not None:
            return box
        corner, shape = self._shapes.get(offsets), self._shapes.get(sizes)
        if corner is None or shape is None or len(corner) != len(shape):
            return None
        box = tuple(range(start, start + n) for start, n in zip(corner, shape, strict=True))
        return self._boxes.setdefault((offsets, sizes), box)


def _path(record: object, scope: Scope) -> tuple[str | int, ...]:
    if not isinstance(record, tuple):
        return ()
    limits.DEPTH.check(len(record))
    scope.spend_nodes(len(record))
    return record if all(isinstance(key, str | int) for key in record) else ()


def _describe_tensor(
    entry: IndexEntry, name: str, fields: dict[str, object], shapes: _Shapes, scope: Scope
) -> None:
    properties = fields.get("properties")
    state = properties.state if isinstance(properties, Call) else None  # a dict in older files
    if isinstance(state, tuple) and state:
        kind = state[0]
    else:
        kind = attributes_of(state, scope).get("dtype")
    dtype = DTYPES.get(kind.name.removeprefix("torch.")) if isinstance(kind, Global) else None
    shape, chunks = shape_in(fields.get("size")), fields["chunks"]
    if dtype is None or shape is None or not isinstance(chunks, list):
        raise DamagedFileError(f"it has no valid dtype, size and chunks for {name!r}")
    entry.dtype, entry.shape = dtype, shape
    scope.spend_nodes(len(chunks) * (1 + len(shape)))  # many tensors could share one list
    for chunk in chunks:
        offsets, sizes, _ = _attributes(chunk, _CHUNK, scope)
        key = shapes.text(offsets)
        if (box := shapes.box(key, shapes.text(sizes))) is None:
            raise DamagedFileError(f"it has no valid offsets and sizes for a chunk of {name!r}")
        if all(box):  # a rank may get none of a small tensor
            entry.chunks[key] = box
