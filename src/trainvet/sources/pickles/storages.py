"""The storages that a torch pickle refers to: their ids, and where a legacy file keeps them."""

from collections.abc import Callable
from typing import NamedTuple

from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import DamagedFileError, TruncatedFileError
from trainvet.core.limits import MAX_ELEMENTS
from trainvet.core.storage import ByteSource, Storage, Window
from trainvet.core.tensor import Absent
from trainvet.sources.bounds import DATA_CUT_OFF, as_counts
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.records import Global

_COUNT_BYTES = 8
_ZEROED = Absent("its data was replaced by zeros, which a crash can cause", "unreadable")
# The stem of each class name, as in torch.FloatStorage and torch.cuda.FloatTensor.
CLASS_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
}
_STORAGE_DTYPES = {
    f"{module}.{stem}Storage": DTYPES[name]
    for stem, name in {**CLASS_DTYPES, "Untyped": "uint8", "_Untyped": "uint8"}.items()
    for module in ("torch", "torch.cuda", "torch.storage")
}


class StorageId(NamedTuple):
    key: str
    dtype: DType
    device: str
    elements: int
    window: tuple[int, ...] | None  # a legacy view: its first element and its length

    @property
    def size(self) -> int:
        return self.elements * self.dtype.size


StorageFinder = Callable[[StorageId], Storage | Absent]


def storage_id(identifier: object) -> StorageId | None:
    if not (isinstance(identifier, tuple) and len(identifier) > 4):
        return None
    tag, kind, key, device, elements, *view = identifier
    dtype = _STORAGE_DTYPES.get(kind.name) if isinstance(kind, Global) else None
    is_storage = isinstance(tag, str) and tag == "storage"
    if not (is_storage and dtype and isinstance(key, str) and isinstance(device, str)):
        return None
    if type(elements) is not int or not 0 <= elements <= MAX_ELEMENTS:
        return None
    window = None
    if view and view[0] is not None:
        window = as_counts(view[0][1:]) if isinstance(view[0], tuple) else None
        if window is None or len(window) != 2:
            return None
    return StorageId(str(key), dtype, str(device), elements, window)


def parse_legacy(file: ByteSource, session: Session) -> tuple[object, StorageFinder, int]:
    """Return the object as records, a function that finds its storages, and where it ends.

    This is the layout that torch.save used before torch 1.6, and a plain pickle still wraps each
    storage in it: five pickles (magic, version, system, the object, storage keys), then for each
    key an element count and the bytes, always little-endian. Only the object's pickle gives the
    element sizes.
    """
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
