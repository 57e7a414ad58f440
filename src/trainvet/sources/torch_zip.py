"""What torch.save has written since torch 1.6: a zip of one pickle and a record per storage."""

from __future__ import annotations

from zlib_ng import zlib_ng

from trainvet.core.errors import TrainvetError, damaged
from trainvet.core.storage import ByteSource, Memory, Storage
from trainvet.core.tensor import Absent
from trainvet.core.tree import Document
from trainvet.core.words import listing
from trainvet.sources.pickles.convert import Converter
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.storages import StorageId

# A larger pickle holds arrays. It is read lazily, and verified along with the tensors.
_MOST_BYTES_READ_AT_ONCE = 4 << 20


def read(members: dict[str, Storage]) -> Document:
    document = Document(None, "torch zip")
    pickled = members["data.pkl"]
    source, is_intact = _index(pickled)
    if not is_intact:
        document.damage.append(("checksum", "data.pkl, which holds every name and value"))
    elif source is pickled.source:
        document.records.append(("data.pkl", pickled))
    if pickled.crc is None:
        document.no_checksums = "it was saved with torch's checksums switched off"
    big_endian = _is_big_endian(members.get("byteorder"))

    unused = {name for name in members if name.startswith("data/")}

    def find(wanted: StorageId) -> Storage | Absent:
        storage = members.get(f"data/{wanted.key}")
        unused.discard(f"data/{wanted.key}")
        if storage is None:
            return Absent(f"its storage, data/{wanted.key}, is not in the file", "truncated")
        if storage.source.size < wanted.size:
            reason = f"its storage has {storage.source.size:,} of {wanted.size:,} bytes"
            return Absent(reason, "truncated")
        if storage.crc is None and pickled.crc is not None and wanted.size:
            # Real data has a checksum of 0 once in four billion times.
            return Absent("it was saved under torch.serialization.skip_data", "no-data")
        storage.big_endian = big_endian
        return storage

    try:
        session = Session()
        converter = Converter(session, find)
        document.root = converter.tree(session.load(source).value)
    except TrainvetError as error:
        if is_intact or error.code == "changed":
            raise
        raise damaged(f"data.pkl fails its checksum, and {error.message}") from None
    if unused:
        document.records += [(name, members[name]) for name in sorted(unused)]
        document.unread.append(f"no tensor was found for {listing(sorted(unused))}")
    document.pickle = converter.facts(is_torch_file=True)
    return document


def _index(pickled: Storage) -> tuple[ByteSource, bool]:
    if pickled.source.size > _MOST_BYTES_READ_AT_ONCE:
        return pickled.source, True
    data = pickled.source.read(0, pickled.source.size)
    return Memory(data), pickled.crc in (None, zlib_ng.crc32(data))


def _is_big_endian(record: Storage | None) -> bool:
    order = record.source.read(0, min(record.source.size, 16)) if record else b"little"
    if order not in (b"little", b"big"):
        raise damaged(f"its byte order is given as {bytes(order)!r}")
    return order == b"big"
