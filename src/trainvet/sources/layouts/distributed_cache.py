"""Reading many small torch.save files that differ only in one tensor's values.

A distributed checkpoint has one for each rank's chunk of each tensor. If a file begins and ends
like an earlier one, it describes the same tensor, so its zip and its pickle need not be parsed.
"""

import re
from dataclasses import dataclass
from struct import Struct
from typing import NamedTuple

from trainvet.core.storage import ByteSource, Storage, Window
from trainvet.core.tensor import Tensor
from trainvet.core.tensor_data.strided import Strided
from trainvet.core.tree import Document
from trainvet.sources.zips.archive import DESCRIPTOR, MemberBytes

_MAX_FRAME_BYTES = 4096  # before the values, and after them
_MAX_BYTES_READ_WHOLE = 16 << 10  # which is faster than reading its two ends
_MAX_TEMPLATES = 4096
# What may differ after the values: checksums, in descriptors and the directory, and the save's id.
_VARYING = re.compile(rb"(?<=PK\x07\x08).{4}|(?<=PK\x01\x02.{12}).{4}|[0-9]{40}", re.DOTALL)


class _Template(NamedTuple):
    tensor: Tensor
    data: Strided
    tail_layout: Struct  # takes from the bytes after the values those that never vary
    tail_parts: tuple[bytes, ...]


@dataclass(slots=True, eq=False)
class Repeat:
    """A chunk that is `like` an earlier one, but for its values."""

    like: Tensor
    data: Strided  # of that one
    file: ByteSource
    start: int  # of its values
    crc: int
    storage: Storage | None = None  # made once, since several tensors may name one chunk

    def tensor(self) -> Tensor:
        like, data, first = self.like, self.data, self.data.storage
        if self.storage is None:
            values = Window(self.file, self.start, first.source.size)
            self.storage = Storage(values, self.crc, first.big_endian)
        own = Strided(self.storage, data.dtype, data.offset, data.strides, data.conj, data.neg)
        rest = like.layout, like.is_parameter, like.subclass
        return Tensor(like.element, like.shape, like.device, own, *rest)


class ChunkCache:
    """A file's size is a safe key: it is no larger than a real file, and so its own hash."""

    def __init__(self) -> None:
        # Where the values start, by file size; and templates, by file size and leading bytes.
        self._starts: dict[int, int] = {}
        self._known: dict[tuple[int, bytes], _Template] = {}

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
                after = values.start + values.size
                layout = _fixed_parts(tail := bytes(file.read(after, file.size - after)))
                self._starts[file.size] = values.start
                self._known[file.size, head] = _Template(tensor, data, layout, layout.unpack(tail))

    def match(self, shard: ByteSource, start: int, size: int) -> Repeat | None:
        """Look at the file in this range of a shard."""
        if not (head_size := self._starts.get(size)):
            return None
        is_small = size <= _MAX_BYTES_READ_WHOLE
        front = bytes(shard.read(start, size if is_small else head_size))
        if not (template := self._known.get((size, front[:head_size]))):
            return None
        tensor, data, layout, parts = template
        after = head_size + data.storage.source.size
        tail = front[after:] if is_small else shard.read(start + after, size - after)
        crc = int.from_bytes(tail[4:8], "little")
        if not (crc and tail.startswith(DESCRIPTOR) and layout.unpack(tail) == parts):
            return None
        return Repeat(tensor, data, shard, start + head_size, crc)


def _fixed_parts(tail: bytes) -> Struct:
    fields, end = [], 0
    for varying in _VARYING.finditer(tail):
        fields.append(f"{varying.start() - end}s{len(varying[0])}x")
        end = varying.end()
    return Struct(f"{''.join(fields)}{len(tail) - end}s")
