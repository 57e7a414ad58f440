"""A zip of other files, such as a zipped checkpoint or what stable-baselines3 saves."""

from __future__ import annotations

from functools import partial

from trainvet.core.errors import (
    TrainvetError,
    TruncatedFileError,
    UnknownFormatError,
    UnsupportedError,
)
from trainvet.core.storage import Storage
from trainvet.core.text import listing
from trainvet.core.tree import Document, Fields
from trainvet.sources.formats import stable_baselines
from trainvet.sources.parts import add_part, json_document
from trainvet.sources.registry import head_of, open_bytes, sniff
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import FORMAT_HINT
from trainvet.sources.zips.archive import Archive


def read(archive: Archive, scope: Scope) -> Document:
    root = Fields("archive")
    document = Document(root, "zip")
    formats: dict[str, bool] = {}
    others = []
    for name, member in archive.members.items():
        kind = _kind_of(name, member)
        if kind is None:
            others.append(name)
        elif part := add_part(document, name, partial(open_member, member, scope, kind)):
            root.add(name, part.root)
            formats[part.format] = part.is_exported_model
    if not (formats.keys() - {"JSON"} or document.unreadable or stable_baselines.wrote(root)):
        if archive.is_cut:
            raise TruncatedFileError("this zip file is cut off", "Copy it again.")
        message = f"it is a zip of other files: {listing(list(archive.members))}"
        raise UnknownFormatError(message, FORMAT_HINT)
    if stable_baselines.wrote(root):
        stable_baselines.arrange(document, root, scope)
    elif len(root) == 1:
        document.root, document.format = root.nodes[0], f"{next(iter(formats))} in a zip"
        document.is_exported_model = any(formats.values())
    if others:
        document.unread.append(f"the zip also holds {listing(others)}")
    return document


def _kind_of(name: str, member: Storage) -> str | None:
    if name.endswith(".distcp"):
        message = "it is a zip of a distributed checkpoint's folder"
        raise UnsupportedError(message, "Unpack it first.")
    try:
        head = head_of(member.source)
    except TrainvetError as error:
        if error.is_fatal:
            raise
        return "damaged"  # opening it will give the reason
    kind = sniff(head)
    # Plain text can begin as a pickle of protocol 0 does.
    is_doubtful = kind == "plain_pickle" and head[0] != 0x80 and not name.endswith(".pkl")
    is_doubtful |= kind == "sharded_index" and not (name.endswith(".json") or "." not in name)
    is_named = name.endswith((".pt", ".pth", ".ckpt", ".safetensors"))
    return (kind or "damaged") if is_named else None if is_doubtful else kind


def open_member(member: Storage, scope: Scope, kind: str | None = None) -> Document:
    """A file inside a zip. A deflated one is unpacked first, so that it reads in any order."""
    source = scope.spool.copy(member.source) if member.source.is_sequential else member.source
    with scope.inside():
        part = (
            json_document(source, scope) if kind == "sharded_index" else open_bytes(source, scope)
        )
    # A member with no checksums of its own has the zip's.
    if member.crc is not None and (part.no_checksums or kind == "sharded_index"):
        part.no_checksums = None
        part.records.append(("the whole", Storage(source, member.crc)))
    return part
