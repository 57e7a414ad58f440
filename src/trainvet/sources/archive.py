"""The members of a zip file as storages.

zipfile gives the listing only. It cannot read what torch writes with checksums off, and it would
not let threads share one member.
"""

from __future__ import annotations

import struct
import zipfile
from itertools import pairwise

from trainvet.core.errors import TrainvetError, cut_off, damaged
from trainvet.core.storage import ByteSource, Storage
from trainvet.sources.decoded import Inflated
from trainvet.sources.files import stream

MAGIC = b"PK\x03\x04"
EMPTY_MAGIC = b"PK\x05\x06"
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class _Stored(ByteSource):
    """A member's bytes. Only its local header tells where they start, so that is read late."""

    __slots__ = ("_file", "_header", "_start", "size")

    def __init__(self, file: ByteSource, header: int, size: int) -> None:
        self._file = file
        self._header = header
        self._start: int | None = None
        self.size = size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        if self._start is None:
            header = self._file.read(self._header, _LOCAL_HEADER.size)
            magic, name, extra = _LOCAL_HEADER.unpack(header)
            if magic != MAGIC:
                raise damaged(f"the zip header at byte {self._header:,} is corrupt")
            self._start = self._header + _LOCAL_HEADER.size + name + extra
        self._file.read_into(buffer, self._start + offset)

    def check_unchanged(self) -> None:
        self._file.check_unchanged()


def members_of(file: ByteSource) -> dict[str, Storage]:
    """The files in the archive, by name, in the order of the directory."""
    try:
        with zipfile.ZipFile(stream(file)) as archive:
            listing = archive.infolist()
    except (
        zipfile.BadZipFile,
        NotImplementedError,
        OSError,
        ValueError,
        struct.error,
        OverflowError,
    ):
        listing = None
    places = sorted(listing or (), key=lambda entry: entry.header_offset)
    # In a file that was cut off, zipfile may find the directory of a zip inside a tensor.
    if listing is None or (places[0].header_offset if places else file.read(0, 4) == MAGIC):
        raise cut_off("this zip file is cut off or damaged: it has no directory at its end")
    for entry, following in pairwise([*places, None]):
        end = following.header_offset if following else file.size
        if entry and entry.header_offset + _LOCAL_HEADER.size + entry.compress_size > end:
            raise damaged(f"its zip member {entry.filename!r} runs into what follows it")
    members = {}
    for entry in listing:
        if entry.filename in members:
            raise damaged(f"it has two zip members named {entry.filename!r}")
        if not entry.filename.endswith("/"):
            # torch writes 0 where it was told to compute no checksum.
            members[entry.filename] = Storage(_source_of(file, entry), entry.CRC or None)
    return members


def _source_of(file: ByteSource, entry: zipfile.ZipInfo) -> ByteSource:
    if entry.flag_bits & 1:
        raise TrainvetError("unsupported", "this zip file is encrypted", "Unpack it first.")
    stored = _Stored(file, entry.header_offset, entry.compress_size)
    if entry.compress_type == zipfile.ZIP_STORED:
        return stored
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        return Inflated(stored, entry.file_size)
    message = f"its member {entry.filename!r} uses zip compression method {entry.compress_type}"
    raise TrainvetError("unsupported", message, "Zip it again with deflate, or with none.")
