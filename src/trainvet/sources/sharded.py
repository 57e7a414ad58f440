"""A Hugging Face index, whose `weight_map` says which file holds each tensor."""

from __future__ import annotations

import json
import ntpath
import os
import re

from trainvet.core import limits
from trainvet.core.errors import TrainvetError, damaged
from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document, Fields, PickleFacts
from trainvet.core.words import count, listing
from trainvet.sources.files import LocalFile, explain
from trainvet.sources.formats import FORMAT_HINT, open_file

# Where a folder has both, the libraries that write them load the first.
_USUAL = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)


def entry_point(folder: str) -> str:
    """The file that stands for a model's folder."""
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise explain(error, folder) from None
    candidates = (
        [name for name in _USUAL if name in names][:1]
        or [name for name in names if name.endswith(".index.json")]
        or [name for name in names if name.endswith(".safetensors")]
    )
    if len(candidates) == 1:
        return os.path.join(folder, candidates[0])
    hint = f"Name one of its files: {listing(candidates or names)}." if names else "It is empty."
    raise TrainvetError("folder", "it is a folder, and not that of one model", hint, folder)


def read(file: ByteSource) -> Document:
    shards = _names_by_shard(file)
    folder = os.path.dirname(file.path) if isinstance(file, LocalFile) else ""
    root = Fields("dict")
    document = Document(root, "", size=0)
    formats: dict[str, None] = {}
    for shard, names in shards.items():
        try:
            part = open_file(os.path.join(folder, shard), is_shard=True)
        except TrainvetError as error:
            if error.code in ("changed", "limit", "usage"):
                raise
            code = "truncated" if error.code in ("not-found", "truncated") else "unreadable"
            lost = f"{count(len(names), 'tensor')}: {listing(names)}"
            document.damage.append((code, f"the shard {shard} ({error.message}), with {lost}"))
            continue
        formats[part.format] = None
        held = part.root if isinstance(part.root, Fields) else Fields("dict")
        if missing := [name for name in names if name not in held]:
            document.damage.append(("truncated", f"{listing(missing)}, not found in {shard}"))
        for name, node in held.entries():
            root.add(name, node)
        _absorb(document, part, shard)
    document.format = f"{' and '.join(formats) or 'index'} in {count(len(shards), 'shard')}"
    return document


def _names_by_shard(file: ByteSource) -> dict[str, list[str]]:
    limits.HEADER.check(file.size)
    try:
        weight_map = json.loads(file.read(0, file.size)).get("weight_map")
    except (ValueError, RecursionError) as error:
        raise damaged(f"it starts like JSON, but is not valid JSON ({error})") from None
    if not isinstance(weight_map, dict):
        message = "it is JSON, but not a sharded index: it has no weight_map"
        raise TrainvetError("unknown-format", message, FORMAT_HINT)
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str):
            raise damaged(f"its weight_map gives no file name for {name!r}")
        shards.setdefault(shard, []).append(name)
    for shard in shards:
        # Links are followed: the hub's cache is made of them.
        if (
            shard.startswith(("/", "\\"))
            or ntpath.splitdrive(shard)[0]
            or ".." in re.split(r"[/\\]", shard)
        ):
            message = f"its weight_map names {shard!r}, which is outside its folder"
            raise TrainvetError("damaged", message, "Do not trust this index.")
    return dict(sorted(shards.items()))


def _absorb(whole: Document, part: Document, shard: str) -> None:
    whole.size = (whole.size or 0) + (part.size or 0)
    whole.files += part.files
    whole.metadata |= part.metadata
    whole.records += [(f"{name} of {shard}", storage) for name, storage in part.records]
    whole.damage += [(code, f"in {shard}, {what}") for code, what in part.damage]
    whole.no_checksums = whole.no_checksums or part.no_checksums
    if part.pickle:
        facts = whole.pickle = whole.pickle or PickleFacts(part.pickle.is_torch_file)
        facts.refused += part.pickle.refused
        facts.dangerous += part.pickle.dangerous
        facts.obstacle = facts.obstacle or part.pickle.obstacle
