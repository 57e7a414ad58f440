"""The storages that a torch pickle refers to: their ids, and where a legacy file keeps them."""

from collections.abc import Callable, Iterator

from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import DamagedFileError, TruncatedFileError
from trainvet.core.limits import MAX_ELEMENTS
from trainvet.core.storage import ByteSource, Storage, Window
from trainvet.core.tensor import Absent
from trainvet.sources.bounds import DATA_CUT_OFF, as_counts, read_up_to
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.records import Global

_COUNT_BYTES = 8
_MAX_PREAMBLE_BYTES = 256
_ZEROED = Absent("its data was replaced by zeros, which a crash can cause", "unreadable")
_NOT_STORED = Absent("its storage is not in the file", "truncated")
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


# Its key, dtype, device and number of elements, and for a legacy view the first and their number.
StorageId = tuple[str, DType, str, int, tuple[int, ...] | None]
StorageFinder = Callable[[str, int], Storage | Absent]  # by key, and the size in bytes


def storage_id(identifier: object) -> StorageId | None:
    if type(identifier) is not tuple or len(identifier) < 5:
        return None
    tag, kind, key, device, elements = identifier[:5]
    if not (isinstance(tag, str) and tag == "storage" and type(kind) is Global):
        return None
    dtype = _STORAGE_DTYPES.get(kind.name)
    if dtype is None or not (isinstance(key, str) and isinstance(device, str)):
        return None
    if type(elements) is not int or not 0 <= elements <= MAX_ELEMENTS:
        return None
    window = None
    if len(identifier) > 5 and (view := identifier[5]) is not None:
        window = as_counts(view[1:4]) if isinstance(view, tuple) else None
        if window is None or len(window) != 2:
            return None
    return key, dtype, device if type(device) is str else str(device), elements, window


def declared_storages(identifiers: list[object]) -> Iterator[tuple[str, int, int]]:
    """Yield each storage's key, number of elements and size in bytes."""
    for key, dtype, _, elements, _ in filter(None, map(storage_id, identifiers)):
        yield key, elements, elements * dtype.size


def parse_legacy(file: ByteSource, session: Session) -> tuple[object, StorageFinder, int]:
    """Return the object as records, a function that finds its storages, and where it ends.

    This is the layout that torch.save used before torch 1.6, and a plain pickle still wraps each
    storage in it: five pickles (magic, version, system, the object, storage keys), then for each
    key an element count and the bytes, always little-endian. Only the object's pickle gives the
    element sizes.
    """
    main = session.load(file, _skip_preamble(file, session))
    try:
        keys = session.load(file, main.end)
    except TruncatedFileError:
        return main.value, lambda key, size: DATA_CUT_OFF, file.size + 1
    if not isinstance(keys.value, list) or not all(isinstance(key, str) for key in keys.value):
        raise DamagedFileError("its list of storages is not a list of names")
    declared = {key: sizes for key, *sizes in declared_storages(main.persistent_ids)}
    storages: dict[str, Storage | Absent] = {}
    position, previous = keys.end, None
    for key in keys.value:
        if key not in declared:
            raise DamagedFileError(f"it stores {key!r}, which no tensor uses")
        elements, size = declared[key]
        storages[key] = _storage_at(file, position, elements, size)
        # With no checksum, only the next count shows that zeros began inside a storage.
        if storages[key] is _ZEROED and previous is not None and _ends_in_zero(storages[previous]):
            storages[previous] = _ZEROED
        previous = key if size else previous
        position += _COUNT_BYTES + size

    return main.value, lambda key, size: storages.get(key, _NOT_STORED), position


def _skip_preamble(file: ByteSource, session: Session) -> int:
    """Return where the first three pickles end. Each tensor in a plain pickle repeats them."""
    head = read_up_to(file, 0, _MAX_PREAMBLE_BYTES)
    if session.legacy_preamble and head.startswith(session.legacy_preamble):
        return len(session.legacy_preamble)
    position = 0
    for _ in range(3):
        position = session.load(file, position).end
    session.legacy_preamble = head[:position] if position <= len(head) else b""
    return position


def _storage_at(file: ByteSource, position: int, elements: int, size: int) -> Storage | Absent:
    start = position + _COUNT_BYTES
    if start + size > file.size:
        return DATA_CUT_OFF
    count = int.from_bytes(file.read(position, _COUNT_BYTES), "little")
    if elements and not count:
        return _ZEROED
    if count != elements:
        return Absent(f"its storage has {count:,} elements, not {elements:,}", "unreadable")
    return Storage(Window(file, start, size))


def _ends_in_zero(storage: Storage | Absent) -> bool:
    return isinstance(storage, Storage) and not any(storage.source.read(storage.source.size - 1, 1))
