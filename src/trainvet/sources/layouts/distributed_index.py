"""The metadata of a distributed checkpoint: each value's path, chunks and their locations."""

from dataclasses import dataclass, field

from trainvet.core import limits
from trainvet.core.boxes import Box, size_of
from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import DamagedFileError
from trainvet.sources.pickles.records import Call, Global, attributes_of, pairs_of, shape_in
from trainvet.sources.scope import Scope

# The file, offset and length, and whether an extension transformed the bytes.
ChunkLocation = tuple[str, int, int, bool]


@dataclass(slots=True)
class IndexEntry:
    path: tuple[str | int, ...]
    dtype: DType | None = None  # None for any value but a tensor
    shape: tuple[int, ...] = ()
    # Both are keyed by a chunk's offsets, as text.
    chunks: dict[str, Box] = field(default_factory=dict)
    locations: dict[str, ChunkLocation] = field(default_factory=dict)


def read_index(record: object, entries: dict[str, IndexEntry], scope: Scope) -> None:
    index = attributes_of(record, scope)
    if "state_dict_metadata" not in index:
        raise DamagedFileError("it is not the metadata of a distributed checkpoint")
    paths = attributes_of(index.get("planner_data"), scope)
    for name, described in attributes_of(index["state_dict_metadata"], scope).items():
        entry = entries.setdefault(name, IndexEntry(_path(paths.get(name), scope) or (name,)))
        if "chunks" in (fields := attributes_of(described, scope)):
            _describe_tensor(entry, name, fields, scope)
    for key, value in pairs_of(index.get("storage_data"), scope):
        chunk, info = attributes_of(key, scope), attributes_of(value, scope)
        match chunk.get("fqn"), info.get("relative_path"), info.get("offset"), info.get("length"):
            case str(name), str(file), int(start), int(length) if (
                name in entries and min(start, length) >= 0
            ):
                is_transformed = bool(info.get("transform_descriptors"))
                offsets_key = str(shape_in(chunk.get("offset")) or ())
                entries[name].locations[offsets_key] = (file, start, length, is_transformed)
            case _:
                raise DamagedFileError("it does not say where one of its chunks is")


def _path(record: object, scope: Scope) -> tuple[str | int, ...]:
    if not isinstance(record, tuple):
        return ()
    limits.DEPTH.check(len(record))
    scope.spend_nodes(len(record))
    return record if all(isinstance(key, str | int) for key in record) else ()


def _describe_tensor(entry: IndexEntry, name: str, fields: dict[str, object], scope: Scope) -> None:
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
    for chunk in (attributes_of(chunk, scope) for chunk in chunks):
        offsets, sizes = shape_in(chunk.get("offsets")), shape_in(chunk.get("sizes"))
        if offsets is None or sizes is None or len(offsets) != len(sizes):
            raise DamagedFileError(f"it has no valid offsets and sizes for a chunk of {name!r}")
        box = tuple(range(start, start + n) for start, n in zip(offsets, sizes, strict=True))
        if size_of(box):  # a rank may get none of a small tensor
            entry.chunks[str(offsets)] = box
