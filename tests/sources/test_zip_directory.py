"""The zip directory, against zipfile's reading of it."""

import io
import zipfile

import pytest
import torch

import trainvet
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


ENTRY, END_64, LOCATOR = b"PK\1\2", b"PK\6\6", b"PK\6\7"
FIELDS = {
    "size": (ENTRY, 24),
    "length of the extra field": (ENTRY, 31),
    "length of the comment": (ENTRY, 33),
    "entries on this disk": (END_64, 24),
    "entries": (END_64, 32),
    "place of the end": (LOCATOR, 15),
    "disks": (LOCATOR, 17),
}


@pytest.mark.parametrize("field", FIELDS)
def test_a_directory_that_torch_refuses_is_an_error_and_loses_no_tensor(field, tmp_path):
    torch.save({"a": torch.ones(9), "b": torch.ones(3)}, path := tmp_path / "model.pt")
    data, (magic, offset) = bytearray(path.read_bytes()), FIELDS[field]
    data[data.index(magic) + offset] ^= 0x10
    path.write_bytes(data)
    with pytest.raises(RuntimeError):
        torch.load(path)
    result = trainvet.show(path)
    message = "the file has a damaged zip directory; 2 of 2 tensors intact"
    assert [(f.severity, f.message) for f in result.findings] == [("error", message)]
    assert [tensor.stats.mean for tensor in result.tensors] == [1, 1]
