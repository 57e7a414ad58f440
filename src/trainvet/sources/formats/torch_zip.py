"""The torch.save format since torch 1.6: a zip of one pickle and a record per storage."""

from zlib_ng import zlib_ng

from trainvet.core import errors
from trainvet.core.storage import ByteSource, Memory, Storage
from trainvet.core.tensor import Absent
from trainvet.core.text import count, listing
from trainvet.core.tree import Document, Missing, Node
from trainvet.sources.bounds import DATA_CUT_OFF, FILE_CUT_OFF
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.rules import make_converter
from trainvet.sources.scope import Scope
from trainvet.sources.zips.archive import Archive

# A larger pickle holds arrays. It is read lazily, and verified along with the tensors.
_MAX_BYTES_READ_AT_ONCE = 4 << 20


def read(archive: Archive, scope: Scope) -> Document:
    archive = archive.torch_records
    if "data.pkl" not in archive.members:
        message = "torch.save failed before it wrote data.pkl, so it holds nothing"
        raise errors.TruncatedFileError(message)
    document = Document(None, "torch zip")
    document.root = read_pickle("data", archive, document, scope, is_torch_file=True)
    if archive.unchecked:
        document.no_checksums = f"the checksum of {archive.unchecked} was cut off"
    elif archive.members["data.pkl"].crc is None:
        document.no_checksums = "it was saved with torch's checksums switched off"
    if archive.is_cut:
        document.missing = [FILE_CUT_OFF]
    return document


def read_pickle(
    stem: str, archive: Archive, document: Document, scope: Scope, *, is_torch_file: bool
) -> Node:
    """Return the tree of `stem`.pkl, whose storages are in the folder `stem`."""
    members, index = archive.members, f"{stem}.pkl"
    pickled = members[index]
    source, is_valid = _load_pickle_bytes(pickled, scope)
    if is_valid is False:
        document.unreadable.append(Absent(f"{index}, which holds every name and value", "checksum"))
    elif is_valid is None:
        document.records.append((index, Storage(source, pickled.crc)))
    big_endian = archive.is_big_endian()
    unused, lost = dict(members), set()

    def find(key: str, size: int) -> Storage | Absent:
        name = f"{stem}/{key}"
        storage = unused.pop(name, None) or members.get(name)
        if storage is None and archive.is_cut and not size:
            return Storage(Memory(b""))
        if storage is None or storage.source.size < size:
            lost.add(name)
            if storage is not None:
                reason = f"its storage has {storage.source.size:,} of {size:,} bytes"
                return Absent(reason, "truncated")
            reason = f"its storage, {name}, is not in the file"
            return DATA_CUT_OFF if archive.is_cut else Absent(reason, "truncated")
        is_blank = storage.crc is None and pickled.crc is not None and name != archive.unchecked
        if is_blank and size:
            # Real data has a checksum of 0 once in four billion times.
            return Absent("it was saved under torch.serialization.skip_data", "no-data")
        storage.big_endian = big_endian
        return storage

    try:
        converter = make_converter(Session(scope), find)
        root = converter.tree(converter.session.load(source).value)
    except errors.TrainvetError as error:
        if is_valid is not False or isinstance(error, errors.FileChangedError):
            raise
        raise errors.DamagedFileError(f"{index} fails its checksum, and {error.message}") from None
    if spare := sorted(name for name in unused if name.startswith(f"{stem}/")):
        document.records += [(name, members[name]) for name in spare]
        document.unread.append(f"no tensor was found for {listing(spare)}")
    if lost:
        document.missing.append(Missing(f"lacks {count(len(lost), 'storage')}"))
    converter.add_facts(document, is_torch_file=is_torch_file)
    return root


def _load_pickle_bytes(pickled: Storage, scope: Scope) -> tuple[ByteSource, bool | None]:
    """Return the pickle's bytes, and whether they pass their checksum (None if not read yet)."""
    source = pickled.source
    if source.size > _MAX_BYTES_READ_AT_ONCE:
        return scope.spool.copy(source) if source.is_sequential else source, None
    scope.hold(source.size)
    data = source.read(0, source.size)
    return Memory(data), pickled.crc in (None, zlib_ng.crc32(data))
