"""Opening a file with the reader for its format, which is detected from content, not name."""

from collections.abc import Callable

from trainvet.core import collector
from trainvet.core.errors import TruncatedFileError, errors_in
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.tree import Document, Fields, Missing
from trainvet.core.urls import without_secrets
from trainvet.sources.bounds import FILE_CUT_OFF
from trainvet.sources.io.locations import open_location
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import unknown_format

Reader = Callable[[ByteSource, Scope], Document]


def read_any_format(file: ByteSource, scope: Scope) -> Document:
    return in_order(read_as_stored(file, scope))


def in_order(document: Document) -> Document:
    if document.is_unordered and isinstance(document.root, Fields):
        document.root.sort()
        document.is_unordered = False
    return document


def read_as_stored(file: ByteSource, scope: Scope) -> Document:
    row = scope.formats.identify(file)
    if row is None:
        raise unknown_format(file, scope.formats)
    return _read_zip(file, scope) if row.has_members else row.read(file, scope)


def _read_zip(file: ByteSource, scope: Scope) -> Document:
    """Open a zip file with the reader that its member names select."""
    from trainvet.sources.zips.archive import read_directory
    from trainvet.sources.zips.directory import has_end_record

    archive = read_directory(file, scope)
    if archive is None:
        from trainvet.sources.zips.recovery import recover_members

        archive = recover_members(file, scope)
        if not archive.members:
            message = "this zip file is cut off or damaged, and none of its members is complete"
            raise TruncatedFileError(message)
    names, records = archive.members.keys(), archive.torch_records.members.keys()
    row = next(r for r in scope.formats.rows if r.has_members and r.has_members(names, records))
    document = row.read(archive, scope)
    if archive.trailing_bytes:
        document.unread.append(f"{archive.trailing_bytes:,} bytes follow the first zip file")
    if archive.is_cut and FILE_CUT_OFF not in document.missing:  # only torch.save lists its members
        lost = "the end of the zip, and any members that came later"
        document.unreadable.append(Absent(lost, "truncated"))
    elif archive.is_cut and has_end_record(file):
        document.missing = [Missing("has a damaged zip directory")]
    return document


def read_file(path: str, scope: Scope, read: Reader = read_any_format) -> Document:
    with errors_in(path), collector.paused():
        file = open_location(path)
        scope.add_stored(file.size)
        try:
            document = read(file, scope)
        finally:
            file.check_unchanged()
    document.file = without_secrets(path)
    document.size = (document.size or 0) + file.size
    document.files.append(file)
    return document
