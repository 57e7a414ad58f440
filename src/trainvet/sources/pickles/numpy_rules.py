"""NumPy's arrays, scalars and dtypes in a pickle. Their `__setstate__` is never called."""

import math
import struct
from array import array
from dataclasses import replace

from trainvet.core.dtypes import DTYPES, decode
from trainvet.core.errors import DamagedFileError
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Tensor
from trainvet.core.tensor_data.strided import Strided
from trainvet.core.tree import Fields, Node, Symbol
from trainvet.sources.bounds import as_shape
from trainvet.sources.numpy_arrays import MAX_RECORD_DEPTH, ArrayType, array_node, array_type
from trainvet.sources.pickles.converter import Converter, Rule
from trainvet.sources.pickles.records import Call, Dict, Global, malformed, pairs_in

_STRUCT_CODES = {"float64": "d", "float32": "f", "float16": "e", "bool": "?"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}
# The classes in numpy.dtypes, for the dtypes whose class is not their name in capitals.
_DTYPE_CLASSES = {
    "O": "Object",
    "S": "Bytes",
    "U": "Str",
    "V": "Void",
    "M": "DateTime64",
    "m": "TimeDelta64",
}


def _element(converter: Converter, record: object) -> ArrayType:
    """Return the type that a pickled dtype describes. Arrays share it, so it is read once."""
    known = converter.array_types.get(id(record))
    if known is None:
        known = converter.array_types[id(record)] = (_read_element(converter, record, 0), record)
    elif known[0].fields:  # each becomes an array, and a few bytes can describe very many
        return _read_element(converter, record, 0)
    return known[0]


def _read_element(converter: Converter, record: object, depth: int) -> ArrayType:
    if not (isinstance(record, Call) and record.name == "numpy.dtype" and record.args):
        raise malformed("a NumPy dtype")
    converter.session.spend_nodes()
    code, state = record.args[0], record.state
    if isinstance(code, Global) and (dtype := DTYPES.get(code.name.removeprefix("ml_dtypes."))):
        return ArrayType(dtype.size, dtype)
    if isinstance(code, Global) and code.name == "numpy.record":
        code = "V"
    if not (isinstance(code, str) and isinstance(state, tuple) and depth <= MAX_RECORD_DEPTH):
        raise malformed("a NumPy dtype")
    match state:
        case (_, _, (base, shape), *_):
            return _read_element(converter, base, depth + 1).repeated(shape)
        case (_, _, None, tuple(names), Dict(items=items), int(size), *_) if names and size >= 0:
            converter.implied_classes["numpy.dtypes.VoidDType"] = None
            return ArrayType(size, fields=_fields(converter, names, items, depth))
        case (_, str(order), *_):
            element = array_type(order + code + _time_unit(converter, state))
            plain = element.dtype.name.title().replace("Uint", "UInt") if element.dtype else ""
            if element.dtype and code[0] in "fc" and not element.dtype.is_numeric:
                plain = "LongDouble" if code[0] == "f" else "CLongDouble"
            class_name = _DTYPE_CLASSES.get(code[0], plain)
            converter.implied_classes[f"numpy.dtypes.{class_name}DType"] = None
            return element
    raise malformed("a NumPy dtype")


def _fields(
    converter: Converter, names: tuple[object, ...], items: list[object], depth: int
) -> tuple[tuple[str, int, ArrayType], ...]:
    converter.session.spend_opcodes(len(items))
    by_name = {name: entry for name, entry in pairs_in(items) if isinstance(name, str)}
    fields = []
    for name in names:
        match by_name.get(name) if isinstance(name, str) else None:
            case (inner, int(offset), *_):
                fields.append((str(name), offset, _read_element(converter, inner, depth + 1)))
            case _:
                raise malformed("a NumPy dtype")
    return tuple(fields)


def _time_unit(converter: Converter, state: tuple[object, ...]) -> str:
    match state[8:]:
        case ((_, (unit, int(step), *_)),):
            source = converter.bytes_of(unit)
            name = source.read(0, min(source.size, 8)).decode("latin-1")
            return "" if name == "generic" else f"[{step if step > 1 else ''}{name}]"
    return ""


def _array(
    converter: Converter, dtype: object, shape: object, is_fortran: bool, data: object
) -> Node:
    checked = as_shape(shape)
    if checked is None:
        raise malformed("a NumPy array's shape")
    if isinstance(data, list):  # Python objects, or NumPy 2's variable-length strings
        if isinstance(dtype, Call) and dtype.name == "numpy.dtype":
            _element(converter, dtype)  # for the class that it implies
        converter.session.spend_opcodes(len(data))
        length = sum(len(x) if isinstance(x, array) else 1 for x in data)
        if length != (needed := math.prod(checked)):
            raise DamagedFileError(f"a NumPy array needs {needed:,} objects, but has {length:,}")
        items = converter.sequence("numpy.ndarray", data)
        # np.save wraps a dict, or any other single object, in an array with no axes.
        return converter.node(data[0]) if checked == () and len(data) == 1 else items
    element = _element(converter, dtype)
    if element.holds_objects:
        raise malformed("an array of objects")
    size = math.prod(checked) * element.size
    source = converter.bytes_of(data, size)
    if source.size != size:
        raise DamagedFileError(f"a NumPy array needs {size:,} bytes, but has {source.size:,}")
    return array_node(source, element, checked, is_fortran)


def _reconstruct(converter: Converter, call: Call) -> Node:
    match call.state:
        case (_, shape, dtype, is_fortran, data) | (shape, dtype, is_fortran, data):
            return _array(converter, dtype, shape, is_fortran is True or is_fortran == 1, data)
    raise malformed("a NumPy array")


def _from_buffer(converter: Converter, call: Call) -> Node:
    match call.args:
        case (data, dtype, shape, "C" | "F" as order, *rest) if not rest or rest[0] is None:
            return _array(converter, dtype, shape, order == "F", data)
        case (data, dtype, shape, "K", axes):
            return _transposed(_array(converter, dtype, shape, False, data), as_shape(axes))
    raise malformed("a NumPy array")


def _transposed(node: Node, axes: tuple[int, ...] | None) -> Tensor:
    """Protocol 5 stores a permuted array in memory order, with the axes that restore it."""
    if not (isinstance(node, Tensor) and isinstance(node.data, Strided)):
        raise malformed("a NumPy array")
    if axes is None or sorted(axes) != [*range(len(node.shape))]:
        raise malformed("a NumPy array's order")
    data = replace(node.data, strides=tuple(node.data.strides[axis] for axis in axes))
    return replace(node, shape=tuple(node.shape[axis] for axis in axes), data=data)


def _masked(converter: Converter, call: Call) -> Node:
    match call.state:
        case (_, size, dtype, is_fortran, data, mask, _) if (shape := as_shape(size)) is not None:
            fields = Fields("numpy.ma.MaskedArray", "object")
            fields.add("data", _array(converter, dtype, shape, is_fortran is True, data))
            flags = converter.bytes_of(mask)
            fields.add("mask", array_node(flags, array_type("b1"), shape, is_fortran is True))
            return fields
    raise malformed("a NumPy masked array")


def _scalar(converter: Converter, call: Call) -> Node:
    match call.args:
        case (dtype, data):
            element = _element(converter, dtype)
            if element.holds_objects:
                return converter.node(data)
            return _plain_value(converter.bytes_of(data), element)
    raise malformed("a NumPy scalar")


def _plain_value(source: ByteSource, element: ArrayType) -> Node:
    dtype = element.dtype
    if dtype and dtype.name.startswith(("str", "bytes")):
        data = source.read(0, source.size)
        codec = "utf-32-be" if element.big_endian else "utf-32-le"
        return data.decode(codec, "replace").rstrip("\0") if dtype.name[0] == "s" else bytes(data)
    if source.size != element.size:
        raise malformed("a NumPy scalar")
    if dtype and dtype.name in _STRUCT_CODES:  # the usual ones, without importing NumPy
        layout = (">" if element.big_endian else "<") + _STRUCT_CODES[dtype.name]
        number: Node = struct.unpack(layout, source.read(0, source.size))[0]
        return number
    node = array_node(source, element, (), False)
    if not isinstance(node, Tensor) or node.element.raw_dtype.startswith("V"):
        return node
    value = decode(node.element, node.read())
    return value.item() if node.element.is_numeric else Symbol(str(value))


def _dtype(converter: Converter, call: Call) -> Node:
    dtype = _element(converter, call).dtype
    return Symbol(f"numpy.dtype({dtype.name})") if dtype else converter.instance(call)


RULES: dict[str, Rule] = {
    "numpy.dtype": _dtype,
    "numpy.ma.core._mareconstruct": _masked,
    "numpy.core.multiarray._reconstruct": _reconstruct,
    "numpy._core.multiarray._reconstruct": _reconstruct,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy._core.numeric._frombuffer": _from_buffer,
}
