"""The members of a zip file whose directory is missing, found by walking it from its start.

torch gives a member's size only in a descriptor after its data. A tensor's bytes can look like
anything, so no descriptor is searched for among them: data.pkl, which precedes them, ends itself
and gives the size of each storage.
"""

import re
import struct
from typing import NamedTuple

from trainvet.core.errors import TruncatedFileError
from trainvet.core.storage import ByteSource, Storage, Window
from trainvet.sources.bounds import read_up_to
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.storages import declared_storages
from trainvet.sources.scope import Scope
from trainvet.sources.zips.archive import DESCRIPTOR, MAGIC, Archive, decompressed, read_directory
from trainvet.sources.zips.directory import ZIP64

_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_HAS_DESCRIPTOR = 8
_MAX_SMALL_RECORD_BYTES = 256
_MAX_DIRECTORY_BYTES_PER_MEMBER = 128  # besides its name


class _Entry(NamedTuple):
    name: str
    flags: int
    method: int
    crc: int
    stored: int
    size: int
    start: int


def recover_members(file: ByteSource, scope: Scope) -> Archive:
    archive = Archive({}, is_cut=True)
    sizes: dict[str, int] = {}
    position = 0
    while (entry := _entry_at(file, position)) and entry.name not in archive.members:
        scope.spend_nodes()
        if entry.flags & _HAS_DESCRIPTOR and not entry.stored:
            end = _add_with_descriptor(archive, file, entry, sizes, scope)
        else:
            end = _add_with_size(archive, file, entry, scope)
        if end is None:
            break
        position = end
    return _first_of_several(archive, file, position, scope) or archive


def _entry_at(file: ByteSource, position: int) -> _Entry | None:
    header = read_up_to(file, position, _HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        return None
    _, flags, method, crc, stored, size, name_length, extra_length = _HEADER.unpack(header)
    rest = read_up_to(file, position + _HEADER.size, name_length + extra_length)
    if len(rest) < name_length + extra_length:
        return None
    extra = rest[name_length:]
    if ZIP64 in (stored, size) and extra.startswith(b"\1\0\x10\0") and len(extra) >= 20:
        size, stored = struct.unpack_from("<QQ", extra, 4)
    name = rest[:name_length].decode("utf-8", "replace")
    return _Entry(name, flags, method, crc, stored, size, position + _HEADER.size + len(rest))


def _add_with_size(archive: Archive, file: ByteSource, entry: _Entry, scope: Scope) -> int | None:
    """Add a member whose header has its size (torch's never do), and return where it ends."""
    present = Window(file, entry.start, min(entry.stored, file.size - entry.start))
    if present.size < entry.stored:
        if entry.method == 0:
            archive.members[entry.name] = Storage(present)
        return None
    if not entry.name.endswith("/"):
        source = decompressed(present, entry.name, entry.flags, entry.method, entry.size, scope)
        archive.members[entry.name] = Storage(source, entry.crc or None)
    return entry.start + entry.stored


def _add_with_descriptor(
    archive: Archive, file: ByteSource, entry: _Entry, sizes: dict[str, int], scope: Scope
) -> int | None:
    """Add a member as torch writes it, and return where the next one starts, if that is known."""
    if entry.method or entry.flags & 1:
        return None
    folder, _, record = entry.name.partition("/")
    if record == "data.pkl":
        if any(name.endswith("/data.pkl") for name in archive.members):
            return None  # torch writes one, and only one is exempt from the limits
        size = _read_index(Window(file, entry.start, file.size - entry.start), sizes, scope)
    elif record.startswith("data/"):
        if f"{folder}/data.pkl" not in archive.members:
            kind = "torch.export" if record.count("/") > 1 else "TorchScript"
            message = f"this {kind} archive is cut off or damaged, and its names come last"
            raise TruncatedFileError(message)
        size = sizes.get(record, -1)
    else:
        size = read_up_to(file, entry.start, _MAX_SMALL_RECORD_BYTES).find(DESCRIPTOR)
    if size < 0:
        return None
    present = Window(file, entry.start, min(size, file.size - entry.start))
    after = read_up_to(file, entry.start + size, 28)
    if len(after) < 8 and DESCRIPTOR.startswith(after[:4]):
        archive.members[entry.name] = Storage(present)
        archive.unchecked = entry.name if present.size == size else None
        return None
    if not after.startswith(DESCRIPTOR):  # for example, a crash has left zeros
        return None
    archive.members[entry.name] = Storage(present, int.from_bytes(after[4:8], "little") or None)
    # Sizes take 8 bytes each from 4 GiB on. The upper half of one is never a header's start.
    return entry.start + size + (16 if after[16:18] == b"PK" else 24)


def _read_index(rest: ByteSource, sizes: dict[str, int], scope: Scope) -> int:
    """Return the size of data.pkl, and add the size of each storage to `sizes`."""
    budget = scope.opcodes_left, scope.nodes_left, scope.held_left
    try:
        loaded = Session(scope).load(rest)
    except TruncatedFileError:
        message = "it ends inside data.pkl, which torch writes before any tensor"
        raise TruncatedFileError(message) from None
    # The pickle counts against the limits later, when it is read for its tree.
    scope.opcodes_left, scope.nodes_left, scope.held_left = budget
    for key, _, size in declared_storages(loaded.persistent_ids):
        sizes.setdefault(f"data/{key}", size)
    return loaded.end


def _first_of_several(
    walked: Archive, file: ByteSource, position: int, scope: Scope
) -> Archive | None:
    """Return the first zip if it is complete and other data follows, such as a second save."""
    limit = sum(len(name.encode()) + _MAX_DIRECTORY_BYTES_PER_MEMBER for name in walked.members)
    if read_up_to(file, position, 4) != b"PK\x01\x02":
        return None
    found = re.search(rb"PK\x05\x06.{16}\0\0", read_up_to(file, position, limit + 128), re.DOTALL)
    if not found or position + found.end() == file.size:
        return None
    archive = read_directory(Window(file, 0, position + found.end()), scope)
    if archive:
        archive.trailing_bytes = file.size - position - found.end()
    return archive
