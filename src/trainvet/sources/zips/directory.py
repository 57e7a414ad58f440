"""A zip file's central directory, as columns. zipfile takes several times the time and memory."""

import struct
from typing import NamedTuple

from trainvet.core import limits
from trainvet.core.storage import ByteSource
from trainvet.sources.bounds import read_up_to

ZIP64 = 0xFFFFFFFF  # stands for a number that is in the entry's extra field
_END = struct.Struct("<4s8xIIH")
_END_MAGIC = b"PK\x05\x06"
_END_64 = struct.Struct("<4s20xQQQQ4s4xQI")  # and the locator that follows it
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_MAX_COMMENT_BYTES = 1 << 16
_IS_ENCRYPTED, _IS_UTF_8 = 1, 0x800


class Directory(NamedTuple):
    names: list[str]
    headers: list[int]  # where each local header is
    sizes: list[int]  # as stored
    crcs: list[int]
    encoded: list[tuple[str, int, int, int]]  # name, flags, method and size, unless just stored


def find_directory(file: ByteSource) -> Directory | None:
    """Return the directory that ends the file, or None if there is no valid one."""
    try:
        end, size, declared_start, count = _read_end(file)
        if size > end:
            return None
        limits.HEADER.check(size)
        directory = _read_entries(read_up_to(file, end - size, size), end - size - declared_start)
    except (ValueError, struct.error):
        return None
    return directory if count in (None, len(directory.names)) else None


def has_end_record(file: ByteSource) -> bool:
    """Whether it ends as a zip without a comment does, and so was not cut off."""
    return read_up_to(file, max(file.size - _END.size, 0), 4) == _END_MAGIC


def _read_end(file: ByteSource) -> tuple[int, int, int, int | None]:
    """Return where the directory ends, its size, where it says that it starts, and its length.

    Only zip64's count of entries is trusted, since some writers let the 16-bit one wrap.
    """
    start = max(file.size - _END.size - _END_64.size, 0)
    tail = read_up_to(file, start, file.size)
    at = len(tail) - _END.size
    if not (tail.startswith(_END_MAGIC, max(at, 0)) and tail.endswith(b"\0\0")):
        start = max(start - _MAX_COMMENT_BYTES, 0)
        tail = read_up_to(file, start, file.size)
        at = tail.rindex(_END_MAGIC)
    _, size, declared_start, _ = _END.unpack_from(tail, max(at, 0))
    if at >= _END_64.size:
        fields = _END_64.unpack_from(tail, at - _END_64.size)
        magic, count_on_disk, count, size_64, start_64, locator, end_64, disks = fields
        if (magic, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
            if disks > 1 or count_on_disk != count or end_64 != start_64 + size_64:
                raise ValueError
            return start + at - _END_64.size, size_64, start_64, count
    return start + at, size, declared_start, None


def _read_entries(data: bytes, shift: int) -> Directory:
    """`shift` is the number of bytes that were put before the zip after it was written."""
    names, headers, sizes, crcs, encoded = directory = Directory([], [], [], [], [])
    text, unpack, at = data.decode("latin-1"), _ENTRY.unpack_from, 0
    while at < len(data):
        magic, flags, method, crc, stored, size, length, extra, comment, header = unpack(data, at)
        if magic != b"PK\x01\x02":
            raise ValueError
        start = at + _ENTRY.size
        at = start + length
        name = text[start:at]
        if not name.isascii() or "\0" in name:
            name = data[start:at].decode("utf-8" if flags & _IS_UTF_8 else "cp437")
            name = name.partition("\0")[0]
        if extra and ZIP64 in (size, stored, header):
            size, stored, header = _widened(data[at : at + extra], size, stored, header)
        at += extra + comment
        names.append(name)
        headers.append(header + shift)
        sizes.append(stored)
        crcs.append(crc)
        if method or flags & _IS_ENCRYPTED:
            encoded.append((name, flags, method, size))
        elif stored != size:
            raise ValueError
    if at > len(data):  # a damaged length, which has passed over the other entries
        raise ValueError
    return directory


def _widened(extra: bytes, *numbers: int) -> tuple[int, ...]:
    """Replace each number that is `ZIP64` by the next of the 64-bit ones in the extra fields."""
    at = 0
    while at + 4 <= len(extra):
        kind, length = struct.unpack_from("<HH", extra, at)
        if kind == 1:
            field = extra[at + 4 : at + 4 + length]
            wide = iter(struct.unpack_from(f"<{numbers.count(ZIP64)}Q", field))
            return tuple([next(wide) if number == ZIP64 else number for number in numbers])
        at += 4 + length
    return numbers
