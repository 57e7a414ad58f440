"""gzip, xz and bzip2 around any other format.

The formats inside need random access, which is impossible in xz and bzip2 and slow in gzip, so
the data is unpacked once, into a temporary file.
"""

import bz2
import lzma
from collections.abc import Iterator
from typing import Any

from zlib_ng import zlib_ng

from trainvet.core import limits
from trainvet.core.errors import DamagedFileError, TrainvetError, TruncatedFileError, error_for
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.tree import Document
from trainvet.sources.bounds import FILE_CUT_OFF, read_up_to
from trainvet.sources.opening import read_any_format
from trainvet.sources.scope import Scope

_BYTES_IN = 1 << 16
_BYTES_OUT = 1 << 20
# A decoder that raises drops what that call unpacked, so the last checksum is fed byte by byte.
_TRAILER_BYTES = 256
_MAGICS = {"gzip": b"\x1f\x8b", "xz": b"\xfd7zXZ\0", "bzip2": b"BZh"}


def read(file: ByteSource, scope: Scope) -> Document:
    stream = _Stream(file, scope)
    inner = scope.spool.add(stream.blocks())
    try:
        with scope.inside(scope.folder):
            document = read_any_format(inner, scope)
    except TrainvetError as error:
        if error.is_fatal:
            raise
        if stream.corruption:
            message = f"its {stream.name} data is corrupt ({stream.corruption})"
            raise DamagedFileError(message) from None
        if stream.is_cut:
            message = f"its {stream.name} data is cut off too early to read any of it"
            raise TruncatedFileError(message) from None
        message = f"inside its {stream.name} compression, {error.message}"
        raise error_for(error.code, message, error.hint) from None
    if stream.corruption:
        what = f"its {stream.name} data, so any value may be wrong ({stream.corruption})"
        document.unreadable.append(Absent(what, "checksum"))
    elif stream.is_cut:
        document.missing = document.missing or [FILE_CUT_OFF]
    elif stream.has_checksum:
        document.no_checksums = None
    if stream.trailing_bytes:
        document.unread.append(f"{stream.trailing_bytes:,} bytes follow its {stream.name} data")
    document.format += f" in {stream.name}"
    return document


class _Stream:
    """Unpacks as much as it can, and records why it stopped. Streams may follow one another."""

    def __init__(self, file: ByteSource, scope: Scope) -> None:
        self._file = file
        self._scope = scope
        self._position = 0
        self.name = next(name for name in _MAGICS if self._peek(8).startswith(_MAGICS[name]))
        self.is_cut = False
        self.corruption: str | None = None
        self.has_checksum = True
        self.trailing_bytes = 0

    def _peek(self, limit: int) -> bytes:
        return read_up_to(self._file, self._position, limit)

    def blocks(self) -> Iterator[bytes]:
        try:
            while self._peek(8).startswith(_MAGICS[self.name]) and not self.is_cut:
                self._scope.spend_opcodes(100)  # an empty stream is work too
                yield from self._one_stream()
                while (padding := self._peek(_BYTES_IN)).startswith(b"\0"):
                    self._position += len(padding) - len(padding.lstrip(b"\0"))
            self.trailing_bytes = self._file.size - self._position
        except (zlib_ng.error, lzma.LZMAError, OSError) as error:  # type: ignore[misc]
            if "Memory usage limit" in str(error):
                raise limits.HELD.exceeded() from None
            self.corruption = str(error).rpartition(": ")[2].lower()

    def _one_stream(self) -> Iterator[bytes]:
        decoder: Any
        if self.name == "xz":  # whose header chooses how much memory its decoder takes
            decoder = lzma.LZMADecompressor(lzma.FORMAT_XZ, min(limits.HELD.value, 1 << 62))
        else:
            decoder = bz2.BZ2Decompressor() if self.name == "bzip2" else _Gzip()
        while not decoder.eof:
            before_trailer = self._file.size - self._position - _TRAILER_BYTES
            wanted = max(1, min(_BYTES_IN, before_trailer))
            data = self._peek(wanted) if decoder.needs_input else b""
            self._position += len(data)
            block = decoder.decompress(data, _BYTES_OUT)
            self._scope.expand(len(block))
            yield block
            if not (data or block or decoder.eof) and self._position == self._file.size:
                self.is_cut = True
                return
        self._position -= len(decoder.unused_data)
        self.has_checksum &= self.name != "xz" or decoder.check != lzma.CHECK_NONE


class _Gzip:
    """zlib's decoder, with the interface of the other two."""

    def __init__(self) -> None:
        self._inflater = zlib_ng.decompressobj(31)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, limit: int) -> bytes:
        inflater = self._inflater
        block = inflater.decompress(data or inflater.unconsumed_tail, limit)
        self.needs_input = not inflater.unconsumed_tail
        self.eof, self.unused_data = inflater.eof, inflater.unused_data
        return block
