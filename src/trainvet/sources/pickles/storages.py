"""torch's persistent ids, by which a pickle refers to a storage."""

from collections.abc import Callable
from typing import NamedTuple

from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.limits import MAX_ELEMENTS
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent
from trainvet.sources.pickles.records import Global
from trainvet.sources.shapes import as_counts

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
