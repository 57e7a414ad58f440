"""Sources that must be decoded from their start: deflated data, and bytes written as text."""

import bisect
import threading
from abc import abstractmethod
from typing import Any

from zlib_ng import zlib_ng

from trainvet.core.errors import DamagedFileError
from trainvet.core.storage import ByteSource, Window
from trainvet.sources.io.local import Spool

_CHUNK = 1 << 18
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8
_MAX_MARKS = 64
_MIN_BYTES_BETWEEN_MARKS = 4 << 20


class _Decoded(ByteSource):
    """Continues from where the last read ended, or else from the nearest saved mark."""

    is_sequential = True

    def __init__(self, encoded: ByteSource, size: int) -> None:
        self.size = size
        self._encoded = encoded
        self._lock = threading.Lock()
        # A mark is (decoded position, encoded position, the decoder's state there).
        self._marks: list[tuple[int, int, Any]] = [(0, 0, None)]
        self._cursor = self._marks[0]

    @abstractmethod
    def _step(self, consumed: int, state: Any, limit: int) -> tuple[bytes, int, Any]:
        """Decode up to `limit` bytes. Return them, the new encoded position and the new state."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        end = offset + len(buffer)
        spacing = max(_MIN_BYTES_BETWEEN_MARKS, self.size // _MAX_MARKS)
        with self._lock:
            mark = self._marks[bisect.bisect_right(self._marks, offset, key=lambda m: m[0]) - 1]
            if mark[0] <= self._cursor[0] <= offset:
                position, consumed, state = self._cursor
            else:
                position, consumed, state = mark[0], mark[1], mark[2] and mark[2].copy()
            self._cursor = self._marks[0]
            while position < end:
                wanted = min(_CHUNK, (offset if position < offset else end) - position)
                data, now_consumed, state = self._step(consumed, state, wanted)
                if not data and now_consumed == consumed:
                    message = f"its data ends after {position:,} of {self.size:,} bytes"
                    raise DamagedFileError(message)
                if position >= offset:
                    buffer[position - offset : position - offset + len(data)] = data
                position, consumed = position + len(data), now_consumed
                if position >= self._marks[-1][0] + spacing:
                    self._marks.append((position, consumed, state and state.copy()))
            if position < self.size:  # a finished decoder would only hold memory
                self._cursor = (position, consumed, state)
            else:
                del self._marks[1:]

    def local_copy(self, offset: int, size: int) -> ByteSource:
        return Spool().copy(Window(self, offset, size))

    def check_unchanged(self) -> None:
        self._encoded.check_unchanged()

    def _take(self, consumed: int, limit: int) -> bytearray:
        return self._encoded.read(consumed, min(limit, self._encoded.size - consumed))


class Inflated(_Decoded):
    """A raw deflate stream, never inflated past its declared size."""

    def _step(self, consumed: int, state: Any, limit: int) -> tuple[bytes, int, Any]:
        inflater = state or zlib_ng.decompressobj(-15)
        if inflater.eof:
            return b"", consumed, inflater
        compressed = self._take(consumed, max(limit // 2, 1024))
        try:
            data = inflater.decompress(compressed, limit)
        except zlib_ng.error as error:  # type: ignore[misc]
            raise DamagedFileError(f"its compressed data is corrupt ({error})") from None
        return data, consumed + len(compressed) - len(inflater.unconsumed_tail), inflater


class Latin1Bytes(_Decoded):
    """Bytes that pickle protocol 2 wrote as text: a character each, stored as UTF-8."""

    def __init__(self, encoded: ByteSource, size: int | None) -> None:
        super().__init__(encoded, size or 0)
        if size is None:  # count the characters
            parts = (self._take(start, _CHUNK) for start in range(0, encoded.size, _CHUNK))
            self.size = sum(len(part.translate(None, _CONTINUATION_BYTES)) for part in parts)

    def _step(self, consumed: int, state: Any, limit: int) -> tuple[bytes, int, Any]:
        text = self._take(consumed, limit + 1)
        if len(text) > limit and text[limit] & 0xC0 != 0x80:
            del text[limit:]
        try:
            data = text.decode("utf-8").encode("latin-1")
        except UnicodeError:
            raise DamagedFileError("its bytes are not stored as Latin-1 text") from None
        return data, consumed + len(text), None
