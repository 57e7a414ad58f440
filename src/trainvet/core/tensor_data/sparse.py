"""Sparse tensors, read as a stream of entries and never made dense unless a user asks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainvet.core import boxes
from trainvet.core.dtypes import Array, decode, widen
from trainvet.core.errors import DamagedFileError, UnsupportedError
from trainvet.core.storage import Storage
from trainvet.core.tensor import Absent, Data, Tensor

Entries = tuple[Array, Array]  # row-major positions, and the values there
LAYOUTS = ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
_CHUNK = 1 << 17
_ENTRIES_PER_MERGE = 1 << 19
_MAX_MERGE_PASSES = 32


@dataclass(frozen=True, slots=True, eq=False)
class Sparse(Data):
    """`indices` is (indices,) for COO and (compressed, plain) for the other layouts."""

    layout: str
    shape: tuple[int, ...]
    indices: tuple[Tensor, ...]
    values: Tensor

    @property
    def is_thread_safe(self) -> bool:  # type: ignore[override]
        return isinstance(self.values.data, Data) and self.values.data.is_thread_safe

    @property
    def storages(self) -> tuple[Storage, ...]:
        return tuple(storage for part in (*self.indices, self.values) for storage in part.storages)

    def entries(self) -> Iterator[Entries]:
        """Yield each stored position once, with its value in float64. Duplicates are summed."""
        import numpy as np

        dtype = self.values.element
        if self._is_sorted():
            for positions, values in self._stored():
                yield positions, widen(dtype, values)
            return
        # Each pass takes the positions of one hash class, which bounds the memory.
        passes = min(-(-self.values.size // _ENTRIES_PER_MERGE), _MAX_MERGE_PASSES)
        for number in range(passes):
            taken = []
            for positions, values in self._stored():
                scrambled = positions.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
                in_pass = (scrambled >> np.uint64(40)) % np.uint64(passes) == number
                taken.append((positions[in_pass], widen(dtype, values[in_pass])))
            positions, values = (np.concatenate(column) for column in zip(*taken, strict=True))
            distinct, slots = np.unique(positions, return_inverse=True)
            sums = np.zeros(len(distinct), values.dtype)
            with np.errstate(invalid="ignore", over="ignore"):
                np.add.at(sums, slots, values)
            yield distinct, np.minimum(sums, 1) if dtype.kind == "bool" else sums

    def read(self, box: boxes.Box) -> Array:
        import numpy as np

        dtype = self.values.element
        dense = np.zeros(boxes.shape_of(box), dtype.raw_dtype)
        total = dense if decode(dtype, dense) is dense else decode(dtype, dense)
        flat, steps = total.reshape(-1), boxes.row_major(dense.shape)
        for positions, values in self._stored():
            inside, target = np.ones(len(positions), bool), np.zeros(len(positions), np.int64)
            axes = zip(box, self.shape, boxes.row_major(self.shape), steps, strict=True)
            for axis, length, stride, step in axes:
                index = positions // stride % length - axis.start
                inside &= (index >= 0) & (index < len(axis))
                target += index * step
            with np.errstate(invalid="ignore", over="ignore"):
                np.add.at(flat, target[inside], decode(dtype, values[inside]))
        if total is dense:
            return dense
        if dtype.kind == "complex":
            raise UnsupportedError(f"a sparse {dtype.name} tensor cannot be made dense")
        import ml_dtypes

        return total.astype(getattr(ml_dtypes, dtype.name)).view(dtype.raw_dtype)

    def _is_sorted(self) -> bool:
        """Whether the indices rise strictly. A file's `is_coalesced` flag cannot be trusted."""
        import numpy as np

        last = -1
        for _, _, keys in self._cells():
            if keys[0] <= last or np.any(keys[1:] <= keys[:-1]):
                return False
            last = keys[-1]
        return True

    def _stored(self) -> Iterator[Entries]:
        """Yield the positions and raw values in stored order, duplicates included."""
        import numpy as np

        strides = boxes.row_major(self.shape)
        lead = len(self.indices[-1].shape) if self.layout != "sparse_coo" else 1
        cell_shape = self.values.shape[lead:]
        cell_strides = strides[len(strides) - len(cell_shape) :]
        for cells, starts, _ in self._cells():
            inner = boxes.full(cell_shape)
            for part in boxes.split(inner, max(1, _CHUNK // len(starts))):
                positions = starts
                for axis, stride in zip(part, cell_strides, strict=True):
                    positions = np.add.outer(positions, np.arange(axis.start, axis.stop) * stride)
                yield positions.reshape(-1), self.values.read(cells + part).reshape(-1)

    def _cells(self) -> Iterator[tuple[boxes.Box, Array, Array]]:
        """Yield runs of stored cells (an element, or a block of them).

        Each has its box in `values`, the position of each cell's first element, and a key that
        rises through a tensor in canonical order.
        """
        if self.values.size:
            yield from self._coo_cells() if self.layout == "sparse_coo" else self._compressed()

    def _coo_cells(self) -> Iterator[tuple[boxes.Box, Array, Array]]:
        import numpy as np

        rank, count = self.indices[0].shape
        strides = boxes.row_major(self.shape)
        for (run,) in boxes.split((range(count),), self._cells_per_run(count)):
            starts = np.zeros(len(run), np.int64)
            for axis in range(rank):
                index = self.indices[0].read((range(axis, axis + 1), run))[0]
                starts += _checked(index, self.shape[axis]) * strides[axis]
            yield (run,), starts, starts

    def _compressed(self) -> Iterator[tuple[boxes.Box, Array, Array]]:
        import numpy as np

        compressed, plain = self.indices
        *batch_shape, count = plain.shape
        row = len(batch_shape)
        block = self.values.shape[row + 1 : row + 3] if "_b" in self.layout else (1, 1)
        major, minor = (0, 1) if self.layout.endswith("r") else (1, 0)
        strides = boxes.row_major(self.shape)
        majors, minors = (self.shape[row + axis] // block[axis] for axis in (major, minor))
        for number, batch in enumerate(boxes.split(boxes.full(batch_shape), 1)):
            bounds = compressed.read((*batch, range(compressed.shape[-1]))).reshape(-1)
            is_valid = len(bounds) == majors + 1 and bounds[0] == 0 and bounds[-1] == count
            if not is_valid or np.any(bounds[1:] < bounds[:-1]):
                message = "its compressed indices do not rise from 0 to the number of values"
                raise DamagedFileError(message)
            base = number * math.prod(self.shape[row:])
            for (run,) in boxes.split((range(count),), self._cells_per_run(plain.size)):
                outer = np.searchsorted(bounds, np.arange(run.start, run.stop), "right") - 1
                inner = _checked(plain.read((*batch, run)).reshape(-1), minors)
                starts = base + outer * block[major] * strides[row + major]
                starts += inner * block[minor] * strides[row + minor]
                yield (*batch, run), starts, (number * majors + outer) * minors + inner

    def _cells_per_run(self, cells: int) -> int:
        return max(1, _CHUNK * cells // self.values.size)


def _checked(index: Array, length: int) -> Array:
    if index.min() < 0 or index.max() >= length:
        message = f"its sparse indices run from {index.min()} to {index.max()} of {length}"
        raise DamagedFileError(message)
    return index.astype("i8")


def sparse_tensor(
    layout: str, shape: tuple[int, ...], indices: tuple[Tensor, ...], values: Tensor
) -> Tensor:
    """Make a sparse tensor. It has no data if its indices, values and shape do not fit."""
    data: Data | Absent = Sparse(layout, shape, indices, values)
    if not _fits(layout, shape, indices, values):
        data = Absent("its sparse indices and values do not fit its shape", "unreadable")
    for part in (*indices, values):
        if isinstance(part.data, Absent):
            data = part.data
    return Tensor(values.element, shape, values.device, data, layout)


def _fits(layout: str, shape: tuple[int, ...], indices: tuple[Tensor, ...], values: Tensor) -> bool:
    if values.element.values_per_element > 1 or any(i.element.kind != "int" for i in indices):
        return False
    if any(part.layout != "strided" for part in (*indices, values)):
        return False
    if layout == "sparse_coo":
        if len(indices[0].shape) != 2:
            return False
        rank, count = indices[0].shape
        return rank <= len(shape) and values.shape == (count, *shape[rank:])
    compressed, plain = (index.shape for index in indices)
    row = len(plain) - 1
    block = values.shape[row + 1 : row + 3] if "_b" in layout else ()
    return (
        0 <= row <= len(shape) - 2
        and len(compressed) == len(plain)
        and compressed[:-1] == plain[:-1] == shape[:row]
        and len(block) == (2 if "_b" in layout else 0)
        and values.shape == (*plain, *block, *shape[row + 2 :])
        and all(side and shape[row + axis] % side == 0 for axis, side in enumerate(block))
    )
