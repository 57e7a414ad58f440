"""Reading many small torch.save files that differ only in one tensor's values.

A distributed checkpoint has one for each rank's chunk of each tensor. If a file begins and ends
like an earlier one, it describes the same tensor, so its zip and its pickle need not be parsed.
"""

from dataclasses import replace
from typing import NamedTuple

from trainvet.core.storage import ByteSource, Storage, Window
from trainvet.core.tensor import Tensor
from trainvet.core.tensor_data.strided import Strided
from trainvet.core.tree import Document
from trainvet.sources.zips.archive import DESCRIPTOR, MemberBytes

_MAX_FRAME_BYTES = 4096  # before the values, and after them
_MAX_TEMPLATES = 4096
_END_RECORDS = 98  # bytes


class _Template(NamedTuple):
    tensor: Tensor
    data: Strided
    end: bytes


class ChunkCache:
    def __init__(self) -> None:
        # Where the values start, by file size; and templates, by file size and leading bytes.
        self._starts: dict[str, int] = {}
        self._known: dict[tuple[str, bytes], _Template] = {}

    def learn(self, file: ByteSource, document: Document) -> None:
        tensor = document.root
        if not (isinstance(tensor, Tensor) and isinstance(data := tensor.data, Strided)):
            return
        values = data.storage.source
        is_valid = not (document.unreadable or document.missing or document.unread)
        if not (is_valid and isinstance(values, MemberBytes) and values.file is file):
            return
        # data.pkl must lie before the values, or equal beginnings would prove nothing.
        if file.size - values.size <= _MAX_FRAME_BYTES and len(self._known) < _MAX_TEMPLATES:
            head = bytes(file.read(0, values.start))
            if b"/data.pkl" in head[:256] and b"/byteorder" in head:
                end = bytes(file.read(file.size - _END_RECORDS, _END_RECORDS))
                self._starts[str(file.size)] = values.start
                self._known[str(file.size), head] = _Template(tensor, data, end)

    def match(self, file: ByteSource) -> Tensor | None:
        start = self._starts.get(str(file.size), 0)
        template = start and self._known.get((str(file.size), bytes(file.read(0, start))))
        if not template:
            return None
        first = template.data.storage
        tail = file.read(start + first.source.size, file.size - start - first.source.size)
        crc = int.from_bytes(tail[4:8], "little")
        if not (crc and tail.startswith(DESCRIPTOR) and tail.endswith(template.end)):
            return None
        storage = Storage(Window(file, start, first.source.size), crc, first.big_endian)
        return replace(template.tensor, data=replace(template.data, storage=storage))
