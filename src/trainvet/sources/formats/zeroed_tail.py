"""Telling a file whose end was never written from one whose last tensors are zero by design.

A download that reserves the whole size and then stops leaves a valid header, and zeros from some
byte on. Zero-initialised layers and padded embeddings also end in zeros, but theirs start where a
tensor or a row starts.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Tensor

_PROBE = 1024  # bytes. A shorter run of zeros is not judged.
_MIN_IN_TENSOR = 64  # bytes, since a pruned tensor may end in a few zeros
_WEIGHT_NAME = r"weight|bias|lora_|_proj"  # data is often padded
_NORM_NAME = r"(?i)(norm|\bln|\bbn)\w{0,9}\.weight\Z"
_CHUNK = 1 << 20


class Stored(NamedTuple):
    """A row-major tensor and its bytes in the file."""

    start: int
    stop: int
    name: str
    tensor: Tensor

    @property
    def row_bytes(self) -> int:
        """The size of a slice along its first axis that is longer than 1."""
        rows = next((length for length in self.tensor.shape if length > 1), 1)
        return (self.stop - self.start) // rows

    @property
    def is_matrix(self) -> bool:
        return sum(length > 1 for length in self.tensor.shape) > 1


def zeroed_from(file: ByteSource, spans: Sequence[tuple[int, int, str, Tensor]]) -> int | None:
    """Return the offset from which the file was not written.

    `spans` has the fields of a `Stored` for each tensor, in the file's order.
    """

    def is_zero(start: int, stop: int) -> bool:
        return (data := file.read(start, stop - start)).count(0) == len(data)

    if not spans or (end := spans[-1][1]) - spans[0][0] <= _PROBE:
        return None
    if not is_zero(end - _PROBE, end):  # all that is read of nearly every file
        return None
    stored = list(map(Stored._make, spans))
    # Bisection finds an edge between values and zeros. That it is the last is verified below.
    offsets = range(stored[0].start, end - _PROBE + 1)
    edge = offsets[bisect_left(offsets, True, key=lambda offset: is_zero(offset, offset + _PROBE))]
    index = bisect_left(stored, edge, key=lambda entry: entry.stop)
    cut, later = stored[index], stored[index + 1 :]
    if not (_is_a_model(stored) if edge == offsets[0] else _is_unnatural(file, edge, cut, later)):
        return None
    chunks = ((start, min(start + _CHUNK, end)) for start in range(edge, end, _CHUNK))
    return edge if all(is_zero(*chunk) for chunk in chunks) else None


def _is_unnatural(file: ByteSource, edge: int, cut: Stored, later: Sequence[Stored]) -> bool:
    """Return whether no model would have zeros from this byte of the tensor `cut` on."""
    size, row = cut.tensor.element.size, cut.row_bytes
    edge = cut.start + math.ceil((edge - cut.start) / size) * size  # a value may end in 0 bytes
    if cut.stop - edge < _MIN_IN_TENSOR or not re.search(_WEIGHT_NAME, cut.name):
        return False
    if not _is_dense(file, max(cut.start, edge - _PROBE), edge):
        return False
    zero_matrices = sum(entry.is_matrix for entry in later)
    if not cut.is_matrix:
        return zero_matrices > 1
    if (row_start := edge - (edge - cut.start) % row) == edge:
        return zero_matrices > 0
    # In a triangular or padded matrix, the row before ends in zeros too.
    before = max(edge - row, row_start - _PROBE)
    if row_start > cut.start and not _is_dense(file, before, row_start):
        return False
    return zero_matrices > 0 or cut.stop - edge > row


def _is_a_model(stored: Sequence[Stored]) -> bool:
    """Return whether it has layers and their norms, which are never all zero at once."""
    has_norm = any(re.search(_NORM_NAME, entry.name) for entry in stored)
    return has_norm and sum(entry.is_matrix for entry in stored) > 1


def _is_dense(file: ByteSource, start: int, stop: int) -> bool:
    """Widened to float32, a bfloat16 value has two zero bytes of four."""
    return 3 * file.read(start, stop - start).count(0) < 2 * (stop - start)
