"""A zip of other files, such as a zipped checkpoint or what stable-baselines3 saves."""

from functools import partial

from trainvet.core.errors import (
    MissingPackageError,
    TrainvetError,
    TruncatedFileError,
    UnknownFormatError,
    UnsupportedError,
    error_for,
)
from trainvet.core.storage import Storage
from trainvet.core.text import listing
from trainvet.core.tree import Document, Fields
from trainvet.sources.file_format import FormatTable
from trainvet.sources.formats import stable_baselines
from trainvet.sources.json_data import json_document
from trainvet.sources.opening import Reader, read_any_format
from trainvet.sources.parts import add_part
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import UNPACK_HINT, not_read
from trainvet.sources.zips.archive import Archive


def read(archive: Archive, scope: Scope) -> Document:
    if any(name.endswith(".distcp") for name in archive.members):
        raise not_read("a zip of a distributed checkpoint's folder", UNPACK_HINT)
    root = Fields("archive")
    document = Document(root, "zip")
    formats: dict[str, bool] = {}
    others = []
    declined: dict[str, TrainvetError] = {}
    for name, member in archive.members.items():
        reader = _reader_for(name, member, scope.formats)
        if reader is None:
            others.append(name)
            continue
        try:
            opened: Document | TrainvetError = open_member(member, scope, reader)
        except TrainvetError as error:
            if _is_declined(name, error, scope.formats):
                declined[name] = error
                continue
            opened = error
        if part := add_part(document, name, partial(_unless_error, opened)):
            root.add(name, part.root)
            formats[part.format] = part.is_exported_model
    document.unread += [f"{name}: {error.message}" for name, error in declined.items()]
    if stable_baselines.is_agent(root):
        stable_baselines.arrange_tree(document, root, scope)
    elif not (formats.keys() - {"JSON"} or document.unreadable):
        if archive.is_cut:
            raise TruncatedFileError("this zip file is cut off", "Copy it again.")
        for name, why in declined.items():
            raise error_for(why.code, f"in {name}, {why.message}", why.hint)
        message = f"it is a zip of other files: {listing(list(archive.members))}"
        raise UnknownFormatError(message, scope.formats.hint)
    elif len(root) == 1:
        document.root, document.format = root.nodes[0], f"{next(iter(formats))} in a zip"
        document.is_exported_model = any(formats.values())
    if others:
        document.unread.append(f"the zip also holds {listing(others)}")
    return document


def _is_declined(name: str, error: TrainvetError, formats: FormatTable) -> bool:
    """Return whether a member was recognised and left unread, with no sign of a fault in it."""
    is_other_format = type(error) is UnsupportedError
    is_misnamed = formats.is_named_like(name, "checkpoint")
    return isinstance(error, MissingPackageError) or (is_other_format and not is_misnamed)


def _unless_error(opened: Document | TrainvetError) -> Document:
    if isinstance(opened, TrainvetError):
        raise opened
    return opened


def _reader_for(name: str, member: Storage, formats: FormatTable) -> Reader | None:
    """Return the reader for a member, or None if it does not seem to hold tensors or settings."""
    try:
        row = formats.identify(member.source)
    except TrainvetError as error:
        if error.is_fatal:
            raise
        return read_any_format  # which will give the reason
    is_checkpoint = formats.is_named_like(name, "checkpoint")
    if row is None:
        return read_any_format if is_checkpoint else None
    is_named = is_checkpoint or name.endswith(row.suffixes)
    if row.role == "index":  # it has no shards here, so it is plain JSON
        return json_document if is_named or "." not in name else None
    return read_any_format if is_named or not row.looks_like_text else None


def open_member(member: Storage, scope: Scope, reader: Reader = read_any_format) -> Document:
    """Open a file inside a zip. A deflated one is unpacked first, to read it in any order."""
    source = scope.spool.copy(member.source) if member.source.is_sequential else member.source
    with scope.inside():
        part = reader(source, scope)
    # A member with no checksums of its own has the zip's.
    if member.crc is not None and (part.no_checksums or reader is json_document):
        part.no_checksums = None
        part.records.append(("the whole", Storage(source, member.crc)))
    return part
