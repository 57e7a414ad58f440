"""The zip directory, against zipfile's reading of it."""

import io
import zipfile

import pytest

from trainvet.core.storage import Memory
from trainvet.sources.zips.directory import find_directory


def written(comment):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.comment = comment
        archive.writestr("plain", b"1" * 50)
        archive.writestr("folder/é", b"2" * 500, zipfile.ZIP_DEFLATED)
        entry = zipfile.ZipInfo("oldX")
        entry.comment, entry.extra = b"PK\1\2", b"UT\1\0\0"
        archive.writestr(entry, b"3" * 50)
    return file.getvalue().replace(b"oldX", b"old\x82")


@pytest.mark.parametrize("is_zip64", [False, True])
@pytest.mark.parametrize("prefix", [b"", b"#!/bin/sh\n"])
@pytest.mark.parametrize("comment", [b"", b"made by\0\0", b"x" * 65_535], ids=len)
def test_the_listing_is_zipfiles(is_zip64, prefix, comment, monkeypatch):
    with monkeypatch.context() as patch:
        if is_zip64:
            patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        data = written(comment)
    entries = zipfile.ZipFile(io.BytesIO(data)).infolist()
    *columns, encoded = find_directory(Memory(prefix + data))
    assert list(zip(*columns, strict=True)) == [
        (e.filename, len(prefix) + e.header_offset, e.compress_size, e.CRC) for e in entries
    ]
    assert encoded == [("folder/é", 0x800, 8, 500)]


def test_a_cut_zip_has_no_directory():
    data = written(b"")
    assert not any(find_directory(Memory(data[:size])) for size in range(len(data)))
