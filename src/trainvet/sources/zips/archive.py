"""The members of a zip file as storages.

zipfile cannot read what torch writes with checksums off, and it would not let threads share one
member.
"""

from __future__ import annotations

import struct
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from trainvet.core.errors import DamagedFileError, UnsupportedError
from trainvet.core.storage import ByteSource, Place, Storage
from trainvet.core.text import listing
from trainvet.core.tree import Document
from trainvet.sources.bounds import read_up_to
from trainvet.sources.io.decoded import Inflated
from trainvet.sources.scope import Scope
from trainvet.sources.zips.directory import Directory, find_directory

MAGIC = b"PK\x03\x04"
DESCRIPTOR = b"PK\x07\x08"  # follows the data of a member whose header has no size or checksum
_STORED, _DEFLATED = 0, 8
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def _skip_header(block: memoryview, at: int) -> int:
    """Return where the data starts after the local header at `at`, or -1 if there is none."""
    try:
        magic, name, extra = _LOCAL_HEADER.unpack_from(block, at)
    except struct.error:
        return -1
    return at + _LOCAL_HEADER.size + name + extra if magic == MAGIC else -1


class MemberBytes(ByteSource):
    """A member's bytes. Its local header, which says where they start, is read on first use."""

    __slots__ = ("_header", "_start", "file", "size")

    def __init__(self, file: ByteSource, header: int, size: int) -> None:
        self.file = file
        self._header = header
        self._start: int | None = None
        self.size = size

    @property
    def start(self) -> int:
        if self._start is None:
            length = _skip_header(memoryview(self.file.read(self._header, _LOCAL_HEADER.size)), 0)
            if length < 0:
                raise DamagedFileError(f"the zip header at byte {self._header:,} is corrupt")
            self._start = self._header + length
        return self._start

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        self.file.read_into(buffer, self.start + offset)

    def place(self, offset: int, size: int) -> Place:
        if offset + size > self.size:
            return self, offset, None
        if offset == 0 and self._start is None:
            return self.file, self._header, _skip_header
        try:
            return self.file.place(self.start + offset, size)
        except DamagedFileError:  # reading it will say so
            return self, offset, None

    def check_unchanged(self) -> None:
        self.file.check_unchanged()


@dataclass
class Archive:
    members: dict[str, Storage]  # the files, by name, in order
    is_cut: bool = False  # then its last member may be incomplete
    unchecked: str | None = None  # a complete member whose checksum was cut off
    trailing_bytes: int = 0  # after the end of the zip

    @cached_property
    def torch_records(self) -> Archive:
        """The members below torch's top folder, whose name is arbitrary, without that name."""
        if "data.pkl" in self.members:  # zipping the file again can lose the folder
            return self
        prefix = next(iter(self.members), "").partition("/")[0] + "/"
        members = {
            n.removeprefix(prefix): m for n, m in self.members.items() if n.startswith(prefix)
        }
        return Archive(members, self.is_cut, self.unchecked and self.unchecked[len(prefix) :])

    def is_big_endian(self) -> bool:
        record = self.members.get("byteorder")
        order = read_up_to(record.source, 0, 16) if record else b"little"
        if order not in (b"little", b"big") and not (self.is_cut and record and not record.crc):
            raise DamagedFileError(f"its byte order is given as {order!r}")
        return order == b"big"

    def note_extra_files(self, document: Document) -> None:
        """List as unread the extra files given to torch.jit.save or torch.export.save."""
        if extra := [name for name in self.members if name.startswith("extra/")]:
            document.unread.append(f"it also holds {listing(extra)}")


def read_directory(file: ByteSource, scope: Scope) -> Archive | None:
    """Return the zip's members, or None if it does not end in its own central directory."""
    directory = find_directory(file)
    if directory is None:
        return None
    names, headers, sizes, crcs, encoded = directory
    scope.spend_nodes(len(names))
    # In a file that was cut off, it may be the directory of a zip inside a tensor.
    if min(headers) if headers else file.read(0, 4) == MAGIC:
        return None
    _require_apart(directory, file.size)
    # torch writes a checksum of 0 where it was told to compute none.
    storages = [
        Storage(MemberBytes(file, header, size), crc or None)
        for header, size, crc in zip(headers, sizes, crcs, strict=True)
    ]
    members = dict(zip(names, storages, strict=True))
    if len(members) < len(names):
        for name, times in Counter(names).items():
            if times > 1 and not _is_clutter(name):
                raise DamagedFileError(f"it has two zip members named {name!r}")
    joined = "\0".join([*names, ""])
    if "/\0" in joined or ".DS_Store" in joined or "__MACOSX/" in joined:
        members = {name: member for name, member in members.items() if not _is_clutter(name)}
    for name, flags, method, size in encoded:
        if member := members.get(name):
            member.source = decompressed(member.source, name, flags, method, size, scope)
    return Archive(members)


def _is_clutter(name: str) -> bool:
    return name.endswith(("/", ".DS_Store")) or name.startswith("__MACOSX/")


def _require_apart(directory: Directory, file_size: int) -> None:
    names, headers, sizes = directory.names, directory.headers, directory.sizes
    order = sorted(range(len(names)), key=headers.__getitem__)
    for this, limit in zip(order, [*sorted(headers), file_size][1:], strict=True):
        if headers[this] + _LOCAL_HEADER.size + sizes[this] > limit:
            raise DamagedFileError(f"its zip member {names[this]!r} runs into what follows it")


def decompressed(
    stored: ByteSource, name: str, flags: int, method: int, size: int, scope: Scope
) -> ByteSource:
    if flags & 1:
        raise UnsupportedError("this zip file is encrypted", "Unpack it first.")
    if method == _STORED:
        return stored
    if method == _DEFLATED:
        scope.expand(size)
        return Inflated(stored, size)
    message = f"its member {name!r} uses zip compression method {method}"
    raise UnsupportedError(message, "Zip it again with deflate, or with none.")
