"""Zip files, told apart by their members."""

from __future__ import annotations

from trainvet.core.errors import TruncatedFileError
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.tree import Document
from trainvet.sources.registry import IS_CUT
from trainvet.sources.scope import Scope
from trainvet.sources.zips.archive import Archive, directory_of

_TORCH_RECORDS = ("version", ".data/version", ".format_version", "byteorder", "data/0")


def read(file: ByteSource, scope: Scope) -> Document:
    archive = directory_of(file, scope)
    if archive is None:
        from trainvet.sources.zips.recovery import salvage

        archive = salvage(file, scope)
        if not archive.members:
            raise TruncatedFileError(
                "this zip file is cut off or damaged, and none of its members is whole"
            )
    document = _read(archive, scope)
    if archive.rest:
        document.unread.append(f"{archive.rest:,} bytes follow the first zip file")
    if archive.is_cut and IS_CUT not in document.missing:
        # Only torch's index says what the file should hold.
        document.unreadable.append(
            Absent("the end of the zip, and any members that came later", "truncated")
        )
    return document


def _read(archive: Archive, scope: Scope) -> Document:
    # torch puts everything under one folder, whose name is arbitrary. Zipping it again can lose it.
    first = next(iter(archive.members), "")
    own = archive if "data.pkl" in archive.members else archive.below(first.partition("/")[0])
    names = own.members
    if "archive_format" in names:
        from trainvet.sources.formats import torch_export

        return torch_export.read(own, scope)
    if "data.pkl" in names and "constants.pkl" in names:
        from trainvet.sources.formats import torchscript

        return torchscript.read(own, scope)
    is_from_torch = any(name in names for name in _TORCH_RECORDS)
    if "data.pkl" in names and (is_from_torch or len(archive.members) == 1):
        from trainvet.sources.formats import torch_zip

        return torch_zip.read(own, scope)
    if all(name.endswith(".npy") for name in archive.members):
        from trainvet.sources.formats import npy

        return npy.read_npz(archive.members, scope)
    if "version" in names and all(n.startswith((".", *_TORCH_RECORDS)) for n in names):
        raise TruncatedFileError(
            "torch.save failed before it wrote data.pkl, so this file holds nothing"
        )
    from trainvet.sources.formats import zip_of_files

    return zip_of_files.read(archive, scope)
