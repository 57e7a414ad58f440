"""Opening a zip file with the reader that its member names select."""

from trainvet.core.errors import TruncatedFileError
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.tree import Document
from trainvet.sources.scope import Scope
from trainvet.sources.truncation import FILE_CUT_OFF
from trainvet.sources.zips.archive import read_directory


def read_zip(file: ByteSource, scope: Scope) -> Document:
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
    return document
