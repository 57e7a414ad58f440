"""NumPy's .npy files, and .npz files, which are zips of them."""

import ast
import math
import re
import warnings

from trainvet.core.errors import DamagedFileError, TruncatedFileError
from trainvet.core.storage import ByteSource, Storage, Window
from trainvet.core.tensor import Absent, Data, Tensor
from trainvet.core.tensor_data.strided import view
from trainvet.core.tree import Document, Fields, Node
from trainvet.sources.bounds import as_shape
from trainvet.sources.numpy_arrays import MAX_RECORD_DEPTH, ArrayType, array_node, array_type
from trainvet.sources.pickles.machine import Session
from trainvet.sources.scope import Scope
from trainvet.sources.zips.archive import Archive

_MAX_HEADER_BYTES = 65_536  # NumPy refuses over 10,000 unless told otherwise
_TOO_COMPLEX = (RecursionError, MemoryError, OverflowError)
_PYTHON2_LONG = re.compile(r"(?<=[0-9])L(?=\s*[,)])")


def read(file: ByteSource, scope: Scope) -> Document:
    document = Document(None, "npy", no_checksums="npy has none")
    document.root = _array(Storage(file), document, Session(scope))
    element, shape, _, start = _header(file)
    rest = 0 if element.holds_objects else file.size - start - math.prod(shape) * element.size
    if rest > 0:
        document.unread.append(f"{rest:,} bytes follow the first array")
    return document


def read_npz(archive: Archive, scope: Scope) -> Document:
    root = Fields("dict")
    document, session = Document(root, "npz"), Session(scope)
    for name, member in archive.members.items():
        try:
            node = _array(member, document, session)
        except DamagedFileError as error:
            document.unreadable.append(Absent(f"{name} ({error.message})", "unreadable"))
            continue
        root.add(name.removesuffix(".npy"), node)
        data = node.data if isinstance(node, Tensor) else None
        if not (isinstance(data, Data) and member in data.storages):
            document.records.append((name, member))
    return document


def _array(member: Storage, document: Document, session: Session) -> Node:
    source = member.source
    element, shape, is_fortran, start = _header(source)
    if element.holds_objects:
        from trainvet.sources.pickles.rules import make_converter

        converter = make_converter(session)
        value, end, _ = session.load(source, start)
        node = converter.tree(value)
        if end < source.size:
            document.unread.append(f"{source.size - end:,} bytes follow the first array")
        converter.add_facts(document, is_torch_file=False)
        session.names.clear()
        return node
    node = array_node(Window(source, start, source.size - start), element, shape, is_fortran)
    if isinstance(node, Tensor) and isinstance(node.data, Data):
        # As a view of the whole member, its checksum is verified in the pass that reads it.
        member.big_endian = element.big_endian
        data = view(member, node.element, node.shape, offset=start, strides=node.data.order)
        return Tensor(node.element, node.shape, "cpu", data)
    return node


def _header(source: ByteSource) -> tuple[ArrayType, tuple[int, ...], bool, int]:
    magic = source.read(0, 8)
    if magic[:6] != b"\x93NUMPY" or magic[6] not in (1, 2, 3):
        raise DamagedFileError("it has no npy header of a known version")
    width = 2 if magic[6] == 1 else 4
    length = int.from_bytes(source.read(8, width), "little")
    if length > _MAX_HEADER_BYTES:
        raise DamagedFileError(f"its npy header claims {length:,} bytes")
    if 8 + width + length > source.size:
        raise TruncatedFileError("it ends inside its npy header")
    try:
        text = source.read(8 + width, length).decode("utf-8" if magic[6] == 3 else "latin-1")
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(_PYTHON2_LONG.sub("", text.strip()))
        description, is_fortran, shape = header["descr"], header["fortran_order"], header["shape"]
    except (ValueError, SyntaxError, TypeError, KeyError, *_TOO_COMPLEX):
        raise DamagedFileError("its npy header cannot be parsed") from None
    shape = as_shape(shape)
    if shape is None:
        raise DamagedFileError("its npy header has no valid shape")
    return _type_from_descr(description, 0), shape, bool(is_fortran), 8 + width + length


def _type_from_descr(description: object, depth: int) -> ArrayType:
    if isinstance(description, str):
        return array_type(description)
    if not isinstance(description, list) or not description or depth > MAX_RECORD_DEPTH:
        raise DamagedFileError("its npy header has no valid dtype")
    fields, offset = [], 0
    for entry in description:
        match entry:
            case (str(name) | (_, str(name)), inner, *shape) if len(shape) < 2:
                field = _type_from_descr(inner, depth + 1)
                field = field.repeated(shape[0]) if shape else field
            case _:
                raise DamagedFileError("its npy header has no valid dtype")
        if name:  # padding has no name
            fields.append((name, offset, field))
        offset += field.size * math.prod(field.shape)
    return ArrayType(offset, fields=tuple(fields)) if fields else array_type(f"V{offset}")
