"""safetensors: a header length, a JSON header, then row-major little-endian data."""

import math
from collections.abc import Iterable
from functools import lru_cache
from json.encoder import encode_basestring_ascii as _quoted
from typing import BinaryIO, NamedTuple

from trainvet.core import boxes, limits
from trainvet.core.dtypes import DTYPES, DType
from trainvet.core.errors import DamagedFileError, TruncatedFileError
from trainvet.core.storage import ByteSource, Storage, Window
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tensor_data.strided import Strided
from trainvet.core.text import size_text
from trainvet.core.tree import Document, Fields, Missing
from trainvet.sources.bounds import DATA_CUT_OFF, FILE_CUT_OFF, as_shape
from trainvet.sources.file_format import RESERVED_NAME
from trainvet.sources.formats.safetensors_header import Header, invalid_entry, parse_header
from trainvet.sources.formats.zeroed_tail import zeroed_from
from trainvet.sources.json_data import read_within_limits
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
_Span = tuple[int, int, str, Tensor]  # a tensor's start and stop in the file, and its name
_ZEROED = Absent("its data was never written: the file ends in zeros", "truncated")


class _Form(NamedTuple):
    """What all tensors of one dtype and shape share."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int | None  # in bytes; None for a dtype that trainvet does not know


def read(file: ByteSource, scope: Scope) -> Document:
    length = int.from_bytes(file.read(0, 8), "little")
    limits.HEADER.check(length)
    if 8 + length > file.size:
        raise TruncatedFileError(f"it ends inside its safetensors header of {length:,} bytes")
    header = parse_header(read_within_limits(Window(file, 8, length), scope))
    base = 8 + length
    spans = _spans(file, base, header)
    root = Fields.of("dict", header.names, [span[3] for span in spans])
    # The library groups tensors by dtype, which scatters each layer's.
    document = Document(root, "safetensors", no_checksums="safetensors has none", is_unordered=True)
    if isinstance(metadata := header.metadata, dict):
        document.metadata = {k: v for k, v in metadata.items() if isinstance(v, str)}
    spans.sort()  # names differ, so tensors are never compared
    end = base
    for start, stop, name, _ in spans:
        if start != end:
            where = f"starts at byte {start - base:,}, not at {end - base:,}"
            raise DamagedFileError(f"the data of {name!r} {where}")
        end = stop
    if (extra := file.size - end) > 0:
        what = f"{extra:,} bytes after the last tensor, for which safetensors will refuse the file"
        document.unreadable.append(Absent(what, "unreadable"))
    elif extra < 0:
        document.missing.append(FILE_CUT_OFF)
        _lose_from(file.size, spans, DATA_CUT_OFF)
    elif (edge := zeroed_from(file, spans)) is not None:
        document.missing.append(Missing(f"has only zeros in its last {size_text(end - edge)}"))
        _lose_from(edge, spans, _ZEROED)
    return document


def write_header(file: BinaryIO, tensors: Iterable[tuple[str, DType, tuple[int, ...]]]) -> None:
    """Write it entry by entry, since as objects it would take several times its own size."""
    file.seek(8)
    file.write(f'{{"{RESERVED_NAME}":{{"format":"pt"}}'.encode())  # transformers requires this
    end = 0
    for name, dtype, shape in tensors:
        size, fields = _entry(dtype.name, shape)
        start, end = end, end + size
        file.write(f',{_quoted(name)}:{{{fields},"data_offsets":[{start},{end}]}}'.encode())
    file.write(b"}" + b" " * (-(file.tell() + 1) % 8))
    limits.HEADER.check(length := file.tell() - 8)
    file.seek(0)
    file.write(length.to_bytes(8, "little"))
    file.seek(8 + length)


@lru_cache(1024)
def _entry(dtype: str, shape: tuple[int, ...]) -> tuple[int, str]:
    size = math.prod(shape) * DTYPES[dtype].size
    if DTYPES[dtype].values_per_element == 2:
        shape = (*shape[:-1], 2 * shape[-1])
    return size, f'"dtype":"{DTYPE_CODES[dtype]}","shape":[{",".join(map(str, shape))}]'


def _spans(file: ByteSource, base: int, header: Header) -> list[_Span]:
    """Make each entry's tensor. Each distinct dtype and shape is validated once."""
    forms = {key: _form(entry["dtype"], entry["shape"]) for key, entry in header.forms.items()}
    spans = []
    entries = zip(header.names, header.form_keys, header.starts, header.stops, strict=True)
    for name, key, start, stop in entries:
        if (form := forms[key]) is None or start > stop:
            raise invalid_entry(name)
        dtype, shape, strides, size = form
        start, stop = base + start, base + stop
        data: Strided | Absent
        if size == stop - start:
            data = Strided(Storage(Window(file, start, size)), dtype, 0, strides)
        elif size is None:
            data = Absent(f"trainvet cannot decode the dtype {header.forms[key]['dtype'][:32]}")
        else:
            message = f"{name!r} needs {size:,} bytes, but its offsets span {stop - start:,}"
            raise DamagedFileError(message)
        spans.append((start, stop, name, Tensor(dtype, shape, "cpu", data)))
    return spans


def _form(code: object, stated_shape: object) -> _Form | None:
    shape = as_shape(stated_shape)
    if not isinstance(code, str) or shape is None:
        return None
    dtype = DTYPES.get(_NAMES.get(code, ""))
    if dtype and dtype.values_per_element == 2:
        # safetensors counts float4 values, and torch the bytes that hold two each.
        is_even = bool(shape) and shape[-1] % 2 == 0
        dtype, shape = (dtype, (*shape[:-1], shape[-1] // 2)) if is_even else (None, shape)
    if dtype is None:
        return _Form(DType(code[:32].lower(), "opaque", 1, "u1"), shape, (), None)
    return _Form(dtype, shape, boxes.row_major(shape, dtype.size), math.prod(shape) * dtype.size)


def _lose_from(edge: int, spans: list[_Span], why: Absent) -> None:
    for start, stop, _, tensor in spans:
        if stop > max(edge, start):
            tensor.data = why
