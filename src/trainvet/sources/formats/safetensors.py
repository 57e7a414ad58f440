"""safetensors: a header length, a JSON header, then row-major little-endian data."""

import json
import math
from collections.abc import Iterable
from typing import Any

from trainvet.core import limits
from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import DamagedFileError, TruncatedFileError
from trainvet.core.storage import ByteSource, Storage, Window
from trainvet.core.tensor import Absent, Data, Tensor
from trainvet.core.tensor_data.strided import view
from trainvet.core.text import natural_key, size_text
from trainvet.core.tree import Document, Fields, Missing
from trainvet.sources.bounds import DATA_CUT_OFF, FILE_CUT_OFF, as_counts, as_shape
from trainvet.sources.file_format import RESERVED_NAME
from trainvet.sources.formats.zeroed_tail import Stored, zeroed_from
from trainvet.sources.json_data import read_json
from trainvet.sources.scope import Scope

_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
DTYPE_CODES = {name: code for code, name in _NAMES.items()}
_ZEROED = Absent("its data was never written: the file ends in zeros", "truncated")


def read(file: ByteSource, scope: Scope) -> Document:
    length = int.from_bytes(file.read(0, 8), "little")
    limits.HEADER.check(length)
    if 8 + length > file.size:
        raise TruncatedFileError(f"it ends inside its safetensors header of {length:,} bytes")
    header = read_json(Window(file, 8, length), scope, "its safetensors header", _parse_strictly)
    root = Fields("dict")
    document = Document(root, "safetensors", no_checksums="safetensors has none")
    metadata = header.pop(RESERVED_NAME, None)
    if isinstance(metadata, dict):
        document.metadata = {k: v for k, v in metadata.items() if isinstance(v, str)}
    stored, base = [], 8 + length
    # The library groups tensors by dtype, which scatters each layer's.
    for name in sorted(header, key=natural_key):
        tensor, (start, stop) = _tensor(file, base, name, header[name])
        root.add(name, tensor)
        stored.append(Stored(base + start, base + stop, name, tensor))
    stored.sort()  # names differ, so tensors are never compared
    end = base
    for start, stop, name, _ in stored:
        if start != end:
            where = f"starts at byte {start - base:,}, not at {end - base:,}"
            raise DamagedFileError(f"the data of {name!r} {where}")
        end = stop
    if (extra := file.size - end) > 0:
        what = f"{extra:,} bytes after the last tensor, for which safetensors will refuse the file"
        document.unreadable.append(Absent(what, "unreadable"))
    elif extra < 0:
        document.missing.append(FILE_CUT_OFF)
    elif (edge := zeroed_from(file, stored)) is not None:
        document.missing.append(Missing(f"has only zeros in its last {size_text(end - edge)}"))
        for entry in stored:
            if entry.stop > max(edge, entry.start):
                entry.tensor.data = _ZEROED
    return document


def header_for(tensors: Iterable[tuple[str, DType, tuple[int, ...]]]) -> bytes:
    header: dict[str, Any] = {RESERVED_NAME: {"format": "pt"}}  # transformers requires this
    end = 0
    for name, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * dtype.size
        if dtype.values_per_element == 2:
            shape = (*shape[:-1], 2 * shape[-1])
        code = DTYPE_CODES[dtype.name]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    limits.HEADER.check(len(text))
    return len(text).to_bytes(8, "little") + text


def _parse_strictly(text: bytearray) -> Any:
    return json.loads(text.decode(), object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a name occurs twice")
    return mapping


def _tensor(file: ByteSource, base: int, name: str, entry: Any) -> tuple[Tensor, tuple[int, int]]:
    fields = entry if isinstance(entry, dict) else {}
    code, shape = fields.get("dtype"), as_shape(fields.get("shape"))
    offsets = as_counts(fields.get("data_offsets")) or ()
    if not isinstance(code, str) or shape is None or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise DamagedFileError(f"its header has no valid dtype, shape and offsets for {name!r}")
    start, stop = offsets
    dtype = DTYPES.get(_NAMES.get(code, ""))
    if dtype and dtype.values_per_element == 2:
        # safetensors counts float4 values, and torch the bytes that hold two each.
        is_even = bool(shape) and shape[-1] % 2 == 0
        dtype, shape = (dtype, (*shape[:-1], shape[-1] // 2)) if is_even else (None, shape)
    data: Data | Absent
    if dtype is None:
        dtype = DType(code[:32].lower(), "opaque", 1, "u1")
        data = Absent(f"trainvet cannot decode the dtype {code[:32]}")
    elif (size := math.prod(shape) * dtype.size) != stop - start:
        message = f"{name!r} needs {size:,} bytes, but its offsets span {stop - start:,}"
        raise DamagedFileError(message)
    else:
        data = view(Storage(Window(file, base + start, size)), dtype, shape)
    if base + stop > file.size and stop > start:
        data = DATA_CUT_OFF
    return Tensor(dtype, shape, "cpu", data), (start, stop)
