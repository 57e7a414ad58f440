"""NumPy dtypes and arrays built from a file's descriptions, which are validated first."""

from __future__ import annotations

import math
import re
import sys
from dataclasses import dataclass, replace

from trainvet.core import boxes
from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import DamagedFileError
from trainvet.core.storage import ByteSource, Storage
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tensor_data.strided import Strided, view
from trainvet.core.tree import Fields
from trainvet.sources.bounds import DATA_CUT_OFF, as_shape

MAX_RECORD_DEPTH = 16
_UNITS = "Y|M|W|D|h|m|s|ms|us|ns|ps|fs|as"
_TYPE = rf"([<>|=]?)([biufcSUVOMm])([0-9]{{0,9}})(\[(?:[1-9][0-9]{{0,8}})?(?:{_UNITS})\])?"
_FAMILIES = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


@dataclass(frozen=True, slots=True)
class ArrayType:
    """An element's type: a `dtype`, a record of `fields`, or a Python object if it has neither."""

    size: int
    dtype: DType | None = None
    big_endian: bool = False
    fields: tuple[tuple[str, int, ArrayType], ...] = ()  # name, offset, type
    shape: tuple[int, ...] = ()  # of a field that is itself an array

    @property
    def holds_objects(self) -> bool:
        if self.fields:
            return any(field.holds_objects for _, _, field in self.fields)
        return self.dtype is None

    def repeated(self, shape: object) -> ArrayType:
        checked = as_shape(shape)
        if checked is None or self.shape:
            raise DamagedFileError("a NumPy field has no valid shape")
        return replace(self, shape=checked)


def array_type(code: str) -> ArrayType:
    """Return the type for a code such as `<f4`."""
    match = re.fullmatch(_TYPE, code)
    if match is None:
        raise DamagedFileError(f"{code[:40]!r} is not a NumPy dtype")
    order, kind, digits, unit = match.groups("")
    size = int(digits or 0) * (4 if kind == "U" else 1)
    if kind == "O":
        return ArrayType(8)
    is_big = order == ">" or (order != "<" and sys.byteorder == "big")
    name = "bool" if (kind, size) == ("b", 1) else f"{_FAMILIES.get(kind)}{8 * size}"
    if name in DTYPES and name != "complex32":
        dtype = DTYPES[name]
    elif kind in "Mm" and size == 8:
        name = "datetime64" if kind == "M" else "timedelta64"
        dtype = DType(name + unit, "opaque", 8, f"{kind}8{unit}" if unit else "i8")
    elif kind in "SUV" and size < 2**31:
        name = {"S": "bytes", "U": "str", "V": "void"}[kind]
        dtype = DType(name + digits, "opaque", size, f"{kind}{digits}")
    elif kind in "fc" and size in (12, 16, 24, 32):
        # A long double means something else on each kind of processor, and the file does not say.
        dtype = DType(name, "opaque", size, f"V{size}")
    else:
        raise DamagedFileError(f"{code!r} is not a NumPy dtype")
    return ArrayType(size, dtype, is_big)


def array_node(
    source: ByteSource | Absent, element: ArrayType, shape: tuple[int, ...], is_fortran: bool
) -> Tensor | Fields:
    """Return a lazy array over stored bytes. A structured array becomes one array per field."""
    strides = boxes.row_major(shape[::-1] if is_fortran else shape, element.size)
    strides = strides[::-1] if is_fortran else strides
    if not isinstance(source, Absent) and source.size < math.prod(shape) * element.size:
        source = DATA_CUT_OFF
    if isinstance(source, Absent):
        return _node(source, element, shape, strides, 0)
    if element.dtype and element.size and not element.shape:  # it fills the source, as just checked
        data = Strided(Storage(source, None, element.big_endian), element.dtype, 0, strides)
        return Tensor(element.dtype, shape, "cpu", data)
    return _node((Storage(source), Storage(source, big_endian=True)), element, shape, strides, 0)


def _node(
    storages: tuple[Storage, Storage] | Absent,
    element: ArrayType,
    outer: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
) -> Tensor | Fields:
    shape = as_shape(outer + element.shape)
    if shape is None:
        raise DamagedFileError("a NumPy array has no valid shape")
    strides += boxes.row_major(element.shape, element.size)
    if element.dtype is None:
        record = Fields("numpy.ndarray", "object")
        for name, start, field in element.fields:
            record.add(name, _node(storages, field, shape, strides, offset + start))
        return record
    if isinstance(storages, Absent):
        return Tensor(element.dtype, shape, "cpu", storages)
    if element.size == 0:
        return Tensor(element.dtype, shape, "cpu", Absent("its elements have no size"))
    data = view(storages[element.big_endian], element.dtype, shape, offset=offset, strides=strides)
    return Tensor(element.dtype, shape, "cpu", data)
