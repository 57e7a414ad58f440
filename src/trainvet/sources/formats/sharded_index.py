"""A Hugging Face index, whose `weight_map` says which file holds each tensor."""

import os
from functools import partial

from trainvet.core.errors import DamagedFileError, UnknownFormatError
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.text import count, listing, natural_key
from trainvet.core.tree import Document, Fields, Key, Node
from trainvet.sources.json_data import read_json
from trainvet.sources.opening import read_file
from trainvet.sources.parts import add_part, safe_shard_name
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import unknown_format


def read(file: ByteSource, scope: Scope) -> Document:
    folder, scope.folder = scope.folder, None  # a shard cannot be another index
    if folder is None:
        raise unknown_format(file, scope.formats)
    shards = _names_by_shard(file, scope)
    root = Fields("dict")
    document = Document(root, "", size=0)
    formats: dict[str, None] = {}
    entries: list[tuple[Key, Node]] = []
    for shard, names in shards.items():
        contents = f", with {count(len(names), 'tensor')}: {listing(names)}"
        open_shard = partial(read_file, os.path.join(folder, shard), scope)
        if part := add_part(document, shard, open_shard, contents):
            if not formats:  # the first shard says what kind of model it is
                document.is_exported_model = part.is_exported_model
            formats[part.format] = None
            shard_root = part.root if isinstance(part.root, Fields) else Fields("dict")
            if missing := [name for name in names if name not in shard_root]:
                reason = f"{listing(missing)}, not found in {shard}"
                document.unreadable.append(Absent(reason, "truncated"))
            entries += shard_root.entries()
    if list(formats) == ["safetensors"]:  # which does not keep the order of its keys
        entries.sort(key=lambda entry: natural_key(str(entry[0])))
    for name, node in entries:
        root.add(name, node)
    document.format = f"{' and '.join(formats) or 'index'} in {count(len(shards), 'shard')}"
    return document


def _names_by_shard(file: ByteSource, scope: Scope) -> dict[str, list[str]]:
    weight_map = read_json(file, scope).get("weight_map")
    if not isinstance(weight_map, dict):
        message = "it is JSON, but not a sharded index: it has no weight_map"
        raise UnknownFormatError(message, scope.formats.hint)
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str):
            raise DamagedFileError(f"its weight_map gives no file name for {name!r}")
        shards.setdefault(safe_shard_name(shard), []).append(name)
    return dict(sorted(shards.items()))
