"""Opening a file with the reader for its format, which is detected from content, not name."""

from collections.abc import Callable

from trainvet.core.errors import errors_in
from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document
from trainvet.core.urls import without_secrets
from trainvet.sources.io.locations import open_location
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import unknown_format

Reader = Callable[[ByteSource, Scope], Document]


def read_any_format(file: ByteSource, scope: Scope) -> Document:
    row = scope.formats.identify(file)
    if row is None:
        raise unknown_format(file, scope.formats)
    if row.has_members:
        from trainvet.sources.zips.reader import read_zip

        return read_zip(file, scope)
    return row.read(file, scope)


def read_file(path: str, scope: Scope, read: Reader = read_any_format) -> Document:
    with errors_in(path):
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
