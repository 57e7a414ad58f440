"""A model that is split over several files, with or without an index."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import NamedTuple

from trainvet.core import collector
from trainvet.core.errors import DamagedFileError, UnknownFormatError
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.text import count, listing
from trainvet.core.tree import Document, Duplicate, Fields, Key, Missing, Node
from trainvet.core.urls import join
from trainvet.sources.json_data import read_json
from trainvet.sources.opening import in_order, read_as_stored, read_file
from trainvet.sources.parts import add_part, lost_file, safe_shard_name
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import not_read

MODEL_STEM = r"(?:(?:diffusion_)?pytorch_|adapter_)?model"
INDEX_NAME = r".*\.index(\.\w+)?\.json"  # diffusers puts a variant, such as fp16, before .json
# Only a model's: a dataset's shards have such numbers too, and a part of them is still of use.
SHARD_NAME = rf"({MODEL_STEM}(?:\.\w+)?)-([0-9]{{1,6}})-of-([0-9]{{1,6}})\.(safetensors|bin)"


class NumberedShards(NamedTuple):
    """Files such as model-00001-of-00003.safetensors, of one save."""

    present: list[str]
    missing: list[str]
    index_name: str  # whether or not they have an index


def numbered_shards(names: Iterable[str]) -> list[NumberedShards]:
    """Group the names of shards by their save, with the most complete first."""
    saves: dict[tuple[str, str, str, int], dict[int, str]] = {}
    for name in names:
        if match := re.fullmatch(SHARD_NAME, name):
            stem, number, total, suffix = match.groups()
            saves.setdefault((stem, total, suffix, len(number)), {})[int(number)] = name
    found = []
    for (stem, total, suffix, digits), present in saves.items():
        first = 0 if 0 in present else 1
        numbers = (n for n in range(first, first + int(total)) if n not in present)
        missing = [f"{stem}-{number:0{digits}}-of-{total}.{suffix}" for number in numbers]
        index = f"{stem.removesuffix(f'.{suffix}')}.{suffix}.index.json"
        found.append(NumberedShards(list(present.values()), missing, index))
    return sorted(
        found, key=lambda shards: (len(shards.missing), "safetensors" not in shards.index_name)
    )


def read_weight_map(file: ByteSource, scope: Scope) -> dict[str, list[str]]:
    """Return the names of the tensors that an index expects in each shard."""
    weight_map = read_json(file, scope).get("weight_map")
    if not isinstance(weight_map, dict):
        message = "it is JSON, but not a sharded index: it has no weight_map"
        raise UnknownFormatError(message, scope.formats.hint)
    if not weight_map:
        raise DamagedFileError("its weight_map names no tensor, so nothing would be loaded")
    as_named: defaultdict[str, list[str]] = defaultdict(list)
    for name, shard in weight_map.items():
        if isinstance(shard, str):
            as_named[shard].append(name)
        elif isinstance(shard, list):
            hint = "Name its .weights.h5 files one by one, or scan their folder."
            raise not_read("the index of a sharded Keras model", hint)
        else:
            raise DamagedFileError(f"its weight_map gives no file name for {name!r}")
    shards: dict[str, list[str]] = {}
    for shard, names in as_named.items():
        shards.setdefault(safe_shard_name(shard), []).extend(names)
    return dict(sorted(shards.items()))


def read_without_index(folder: str, shards: NumberedShards, scope: Scope) -> Document:
    document = read_shards(folder, {name: [] for name in shards.present}, scope)
    document.missing.append(Missing("is missing", f"the index {shards.index_name}"))
    if shards.missing:
        total = count(len(shards.present) + len(shards.missing), "shard")
        reason = f"{len(shards.missing):,} of {total}, {listing(shards.missing)}"
        document.unreadable.append(lost_file(reason))
    return document


@collector.paused()
def read_shards(folder: str, shards: dict[str, list[str]], scope: Scope) -> Document:
    """Join the shards' tensors in one mapping. `shards` has the names that each should hold."""
    document = Document(None, "", size=0, is_unordered=True)
    formats: dict[str, None] = {}
    roots: dict[str, Fields] = {}
    is_as_listed = True  # and so no name is in two shards
    for shard, names in shards.items():
        contents = f", with {count(len(names), 'tensor')}: {listing(names)}" if names else ""
        open_shard = partial(read_file, join(folder, shard), scope, read_as_stored)
        if part := add_part(document, shard, open_shard, contents):
            if not formats:  # the first shard says what kind of model it is
                document.is_exported_model = part.is_exported_model
            formats[part.format] = None
            document.is_unordered &= part.is_unordered
            root = roots[shard] = part.root if isinstance(part.root, Fields) else Fields("dict")
            held = {key for key in root.names if isinstance(key, str)}
            is_as_listed &= len(root) == len(names)
            if not held.issuperset(names):
                is_as_listed = False
                reason = f"{listing([n for n in names if n not in held])}, not found in {shard}"
                document.unreadable.append(Absent(reason, "truncated"))
            elif len(held) == len(names):
                names[:] = held  # the same names, which frees the index's copies
    keys = list(chain.from_iterable(root.names for root in roots.values()))
    if is_as_listed or len({key for key in keys if isinstance(key, str)}) == len(keys):
        nodes = chain.from_iterable(root.nodes for root in roots.values())
        document.root = Fields.of("dict", keys, nodes)
    else:
        document.root = _each_name_once(document, roots, shards)
    document.format = f"{' and '.join(formats) or 'index'} in {count(len(shards), 'shard')}"
    return in_order(document)


def _each_name_once(
    document: Document, roots: dict[str, Fields], shards: dict[str, list[str]]
) -> Fields:
    """Of two shards that have a name, the index chooses, or else the first."""
    root = Fields("dict")
    listed_in = {name: shard for shard, names in shards.items() for name in names}
    holders: dict[str, list[tuple[Key, Node, str]]] = {}
    for shard, shard_root in roots.items():
        for key, node in shard_root.entries():
            holders.setdefault(repr(key), []).append((key, node, shard))
    for found in holders.values():
        found.sort(key=lambda entry: entry[2] != listed_in.get(str(entry[0])))
        (key, node, shard), *others = found
        root.add(key, node)
        for _, other, other_shard in others:
            if isinstance(node, Tensor) and isinstance(other, Tensor):
                document.duplicates.append(Duplicate(str(key), (shard, other_shard), (node, other)))
    return root
