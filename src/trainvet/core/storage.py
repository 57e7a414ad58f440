"""Random access to bytes in files and in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from trainvet.core import limits
from trainvet.core.errors import TruncatedFileError


class FileInfo(NamedTuple):
    """A file's entry in a folder listing."""

    path: str
    size: int
    version: str  # changes when the file does; empty if the file system does not say


# A file and a position in it. If a header of unknown length comes first, also a function from a
# block and the header's position there to that of the data, or to -1 if it finds no header.
Place = tuple["ByteSource", int, Callable[[memoryview, int], int] | None]


class ByteSource(ABC):
    """Bytes that can be read at any offset, from several threads at once."""

    __slots__ = ()
    size: int
    # Reading out of order works but is slow, as in compressed data.
    is_sequential = False
    descriptor: int | None = None  # of a local file that is open

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the whole buffer, or raise TrainvetError."""

    def read(self, offset: int, size: int) -> bytearray:
        self.require(offset, size)
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data

    def place(self, offset: int, size: int) -> Place:
        """Say where a range lies in the outermost source, so that neighbours can share a read."""
        return self, offset, None

    def local_copy(self, offset: int, size: int) -> "ByteSource | None":
        """Return a temporary copy of a range, if many scattered reads would cost more."""
        return None

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise TrainvetError if the bytes are no longer the ones that were opened."""

    def is_stored_at(self, path: str) -> bool:
        """Whether this is the local file at `path`, under whatever name."""
        return False

    def require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            message = f"it needs {size:,} bytes at offset {offset:,}, but ends at {self.size:,}"
            raise TruncatedFileError(message)


class Memory(ByteSource):
    __slots__ = ("data", "size")

    def __init__(self, data: bytes | bytearray) -> None:
        self.data = data
        self.size = len(data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]


class Window(ByteSource):
    """A byte range of another source. It may reach past the end of a truncated source."""

    __slots__ = ("is_sequential", "size", "source", "start")

    def __init__(self, source: ByteSource, start: int, size: int) -> None:
        self.source = source
        self.start = start
        self.size = size
        self.is_sequential = source.is_sequential

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        self.source.read_into(buffer, self.start + offset)

    def place(self, offset: int, size: int) -> Place:
        if offset + size > self.size:
            return self, offset, None
        return self.source.place(self.start + offset, size)

    def check_unchanged(self) -> None:
        self.source.check_unchanged()


@dataclass(slots=True, eq=False)
class Storage:
    """The bytes behind one or more tensors. Tensors share data when they share this object."""

    source: ByteSource
    crc: int | None = None
    big_endian: bool = False


def allowed_work(storages: Iterable[Storage]) -> int:
    """Return how many bytes may be read. Overlapping views can make a small file take forever."""
    always_allowed = (1 << 30) // limits.WORK.default  # 1 GiB at the default limit
    return limits.WORK.value * (sum(storage.source.size for storage in storages) + always_allowed)
