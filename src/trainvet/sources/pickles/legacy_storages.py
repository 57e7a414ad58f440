"""The layout that torch.save used before torch 1.6. A plain pickle still wraps each storage in it.

Five pickles (magic, version, system, the object, storage keys), then for each key an element
count and the bytes, always little-endian. Only the object's pickle gives the element sizes.
"""

from trainvet.core.errors import DamagedFileError, TruncatedFileError
from trainvet.core.storage import ByteSource, Storage, Window
from trainvet.core.tensor import Absent
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.storages import StorageFinder, StorageId, storage_id
from trainvet.sources.truncation import DATA_CUT_OFF

_COUNT_BYTES = 8
_ZEROED = Absent("its data was replaced by zeros, which a crash can cause", "unreadable")


def parse(file: ByteSource, session: Session) -> tuple[object, StorageFinder, int]:
    """Return the object as records, a function that finds its storages, and where it ends."""
    position = 0
    for _ in range(3):
        position = session.load(file, position).end
    main = session.load(file, position)
    try:
        keys = session.load(file, main.end)
    except TruncatedFileError:
        return main.value, lambda wanted: DATA_CUT_OFF, file.size + 1
    if not isinstance(keys.value, list) or not all(isinstance(key, str) for key in keys.value):
        raise DamagedFileError("its list of storages is not a list of names")
    declared = {wanted.key: wanted for wanted in map(storage_id, main.persistent_ids) if wanted}
    storages: dict[str, Storage | Absent] = {}
    position, previous = keys.end, None
    for key in keys.value:
        if key not in declared:
            raise DamagedFileError(f"it stores {key!r}, which no tensor uses")
        storages[key] = _storage_at(file, position, declared[key])
        # With no checksum, only the next count shows that zeros began inside a storage.
        if storages[key] is _ZEROED and previous is not None and _ends_in_zero(storages[previous]):
            storages[previous] = _ZEROED
        previous = key if declared[key].size else previous
        position += _COUNT_BYTES + declared[key].size

    def find(wanted: StorageId) -> Storage | Absent:
        return storages.get(wanted.key, Absent("its storage is not in the file", "truncated"))

    return main.value, find, position


def _storage_at(file: ByteSource, position: int, wanted: StorageId) -> Storage | Absent:
    start = position + _COUNT_BYTES
    if start + wanted.size > file.size:
        return DATA_CUT_OFF
    count = int.from_bytes(file.read(position, _COUNT_BYTES), "little")
    if wanted.elements and not count:
        return _ZEROED
    if count != wanted.elements:
        return Absent(f"its storage has {count:,} elements, not {wanted.elements:,}", "unreadable")
    return Storage(Window(file, start, wanted.size))


def _ends_in_zero(storage: Storage | Absent) -> bool:
    return isinstance(storage, Storage) and not any(storage.source.read(storage.source.size - 1, 1))
