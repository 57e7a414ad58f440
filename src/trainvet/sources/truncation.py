"""Reading a file that may be cut off, and reporting one that is."""

from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.tree import Missing

FILE_CUT_OFF = Missing("is cut off")
DATA_CUT_OFF = Absent("the file ends before its data does", "truncated")


def read_up_to(file: ByteSource, start: int, size: int) -> bytes:
    """Read `size` bytes, or fewer if the file ends first."""
    return bytes(file.read(start, min(size, file.size - start))) if start < file.size else b""
