"""What torch.export.save writes: a record per storage, and JSON that says which tensor is where."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from trainvet.core.dtypes import DTYPES
from trainvet.core.errors import damaged
from trainvet.core.strided import view
from trainvet.core.tensor import META, Absent, Data, Tensor, unreadable
from trainvet.core.tree import Document, Fields, Node
from trainvet.core.words import listing
from trainvet.sources.archive import Archive
from trainvet.sources.bundles import open_member
from trainvet.sources.parts import add_part, read_json
from trainvet.sources.scope import Scope
from trainvet.sources.shapes import as_counts, as_shape
from trainvet.sources.torch_zip import is_big_endian

# ScalarType in torch/_export/serde/schema.py, which is not torch's usual numbering.
_FROM_1 = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool"
_FROM_28 = "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
_DTYPES = {
    **dict(enumerate([*_FROM_1.split(), "bfloat16"], 1)),
    **dict(enumerate([*_FROM_28.split(), "uint32", "uint64"], 28)),
}
_STRIDED = 7
_SECTIONS = {"weights": "state_dict", "constants": "constants", "sample_inputs": "example_inputs"}
# Before torch 2.9 each section was one torch.save file, as the example inputs still are.
_SECTION = re.compile(r"data/(weights|constants|sample_inputs)/([^/]+?)(_\1_config\.json|\.pt)")


def read(archive: Archive, scope: Scope) -> Document:
    document = Document(None, "torch.export", unread=["its graph"])
    unused = {name: None for name in archive.members if name.startswith("data/")}
    models: dict[str, Fields] = {}
    for name, member in archive.members.items():
        if not (match := _SECTION.fullmatch(name)):
            continue
        del unused[name]
        node: Node
        if match[3] == ".pt":
            node = _pickled(name, archive, document, scope) if member.source.size else None
        else:
            document.records.append((name, member))
            config = read_json(member.source, scope).get("config")
            if not isinstance(config, dict):
                raise damaged(f"{name} has no config")
            node = Fields("dict")
            for key, entry in config.items():
                match entry:
                    case {"path_name": str(record)}:
                        record = f"data/{match[1]}/{record}"
                        unused.pop(record, None)
                        node.add(key, _entry(record, entry, archive, document, scope))
                    case _:
                        raise damaged(f"{name} names no record for {key!r}")
        if node is not None and not (isinstance(node, Fields) and not len(node)):
            models.setdefault(match[2], Fields("archive")).add(_SECTIONS[match[1]], node)
    document.root = root = next(iter(models.values())) if len(models) == 1 else Fields("archive")
    for name, model in models.items() if len(models) > 1 else ():
        root.add(name, model)
    if unused:
        document.records += [(name, archive.members[name]) for name in unused]
        document.unread.append(f"no tensor was found for {listing(list(unused))}")
    if document.pickle:
        document.pickle.keep_only_dangers()
    archive.note_extra_files(document)
    return document


def _pickled(name: str, archive: Archive, document: Document, scope: Scope) -> Node:
    part = add_part(document, name, partial(open_member, archive.members[name], scope))
    return part.root if part else unreadable(f"{name} cannot be read")


def _entry(
    record: str, entry: dict[str, Any], archive: Archive, document: Document, scope: Scope
) -> Node:
    storage = archive.members.get(record)
    if storage and entry.get("use_pickle"):
        return _pickled(record, archive, document, scope)
    match entry.get("tensor_meta"):
        case {
            "dtype": int(number),
            "sizes": list(sizes),
            "strides": list(strides),
            "storage_offset": {"as_int": int(offset)},
            "device": {"type": str(device)} as place,
            "layout": layout,
        } if layout == _STRIDED and number in _DTYPES:
            dtype = DTYPES[_DTYPES[number]]
            shape, steps = as_shape(_numbers(sizes)), as_counts(_numbers(strides))
        case _:
            shape = steps = None
    if shape is None or steps is None:
        return unreadable("it is not described in a form that trainvet knows")
    data: Data | Absent
    if storage is None:
        data = Absent(f"its storage, {record}, is not in the file", "truncated")
    elif not storage.source.size and 0 not in shape:  # a fake tensor's record is empty
        data = META
    else:
        storage.big_endian = is_big_endian(archive)
        in_bytes = tuple(step * dtype.size for step in steps)
        data = view(storage, dtype, shape, offset=offset * dtype.size, strides=in_bytes)
    device += f":{place['index']}" if type(place.get("index")) is int else ""
    return Tensor(dtype, shape, device, data, is_parameter=entry.get("is_param") is True)


def _numbers(entries: list[Any]) -> list[Any]:
    return [entry.get("as_int") if isinstance(entry, dict) else None for entry in entries]
