"""The torch.export.save format: a record per storage, and JSON that maps tensors to records."""

import re
from functools import partial
from typing import Any

from trainvet.core.dtypes import DTYPES
from trainvet.core.errors import DamagedFileError, UnsupportedError
from trainvet.core.tensor import META, Absent, Data, Tensor, unreadable
from trainvet.core.tensor_data.strided import view
from trainvet.core.text import listing
from trainvet.core.tree import Document, Fields, Node
from trainvet.sources.bounds import as_counts, as_shape
from trainvet.sources.formats.zip_of_files import open_member
from trainvet.sources.json_data import read_json
from trainvet.sources.parts import add_part
from trainvet.sources.scope import Scope
from trainvet.sources.zips.archive import Archive

# ScalarType in torch/_export/serde/schema.py, which is not torch's usual numbering.
_FROM_1 = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool"
_FROM_28 = "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
_DTYPES = {
    **dict(enumerate([*_FROM_1.split(), "bfloat16"], 1)),
    **dict(enumerate([*_FROM_28.split(), "uint32", "uint64"], 28)),
}
_STRIDED = 7
_SECTIONS = {"weights": "state_dict", "constants": "constants", "sample_inputs": "example_inputs"}
# In older archives each section was one torch.save file, as the example inputs still are.
_SECTION = re.compile(r"data/(weights|constants|sample_inputs)/([^/]+?)(_\1_config\.json|\.pt)")


def read(archive: Archive, scope: Scope) -> Document:
    archive = archive.torch_records
    document = Document(None, "torch.export", unread=["its graph"], is_exported_model=True)
    reader = _Reader(archive, document, scope)
    models: dict[str, Fields] = {}
    for name in archive.members:
        if match := _SECTION.fullmatch(name):
            section, model, suffix = match.groups()
            node = reader.pickled(name) if suffix == ".pt" else reader.from_config(name, section)
            if node is not None and not (isinstance(node, Fields) and not len(node)):
                models.setdefault(model, Fields("archive")).add(_SECTIONS[section], node)
    root = Fields("archive")
    for name, sections in models.items():
        root.add(name, sections)
    document.root = root.nodes[0] if len(root) == 1 else root
    if reader.unused:
        document.records += reader.unused.items()
        document.unread.append(f"no tensor was found for {listing(list(reader.unused))}")
    if document.pickle:
        document.pickle.drop_refusals()
    archive.note_extra_files(document)
    return document


class _Reader:
    def __init__(self, archive: Archive, document: Document, scope: Scope) -> None:
        self._members, self._document, self._scope = archive.members, document, scope
        self._is_big_endian = archive.is_big_endian()
        self._opened: dict[str, Node] = {}
        self.unused = {name: m for name, m in archive.members.items() if name.startswith("data/")}

    def pickled(self, name: str) -> Node:
        member = self._members[name]
        self.unused.pop(name, None)
        if name not in self._opened and member.source.size:
            part = add_part(self._document, name, partial(open_member, member, self._scope))
            if part:
                self._opened[name] = part.root
            else:
                cause = self._document.unreadable[-1].cause
                self._opened[name] = unreadable(f"{name} cannot be read", cause=cause)
        return self._opened.get(name)

    def from_config(self, name: str, section: str) -> Fields:
        self.unused.pop(name, None)
        self._document.records.append((name, self._members[name]))
        config = read_json(self._members[name].source, self._scope).get("config")
        if not isinstance(config, dict):
            raise DamagedFileError(f"{name} has no config")
        fields = Fields("dict")
        for key, entry in config.items():
            if not (isinstance(entry, dict) and isinstance(entry.get("path_name"), str)):
                raise DamagedFileError(f"{name} names no record for {key!r}")
            record = f"data/{section}/{entry['path_name']}"
            is_pickled = entry.get("use_pickle") and record in self._members
            fields.add(key, self.pickled(record) if is_pickled else self._tensor(record, entry))
        return fields

    def _tensor(self, record: str, entry: dict[str, Any]) -> Tensor:
        match entry.get("tensor_meta"):
            case {
                "dtype": int(number),
                "sizes": list(sizes),
                "strides": list(strides),
                "storage_offset": {"as_int": int(offset)},
                "device": {"type": str(device)} as device_fields,
                "layout": layout,
            } if layout == _STRIDED and number in _DTYPES and abs(offset) < 2**63:
                dtype = DTYPES[_DTYPES[number]]
                shape, steps = as_shape(_numbers(sizes)), as_counts(_numbers(strides))
            case _:
                shape = steps = None
        if shape is None or steps is None:
            reason = "it is not described in a form that trainvet knows"
            return unreadable(reason, cause=UnsupportedError(reason, "Read it with torch.export."))
        storage = self._members.get(record)
        self.unused.pop(record, None)
        data: Data | Absent
        if storage is None:
            data = Absent(f"its storage, {record}, is not in the file", "truncated")
        elif not storage.source.size and 0 not in shape:  # a fake tensor's record is empty
            data = META
        else:
            storage.big_endian = self._is_big_endian
            in_bytes = tuple(step * dtype.size for step in steps)
            data = view(storage, dtype, shape, offset=offset * dtype.size, strides=in_bytes)
        device += f":{device_fields['index']}" if type(device_fields.get("index")) is int else ""
        return Tensor(dtype, shape, device, data, is_parameter=entry.get("is_param") is True)


def _numbers(entries: list[Any]) -> list[Any]:
    return [entry.get("as_int") if isinstance(entry, dict) else None for entry in entries]
