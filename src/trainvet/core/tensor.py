"""The lazy tensor: a dtype and shape from a file's index, and a reader for its values."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from trainvet.core import boxes
from trainvet.core.dtypes import Array, DType, to_user_array
from trainvet.core.errors import DamagedFileError, TrainvetError, TruncatedFileError, error_for
from trainvet.core.storage import Storage


class Data(ABC):
    """Reads a tensor's values, from a file or from memory."""

    __slots__ = ()
    # False for data that only the caller's thread may touch, such as a tensor on a CUDA stream.
    is_thread_safe = True

    @abstractmethod
    def read(self, box: boxes.Box) -> Array:
        """Read a slice as raw NumPy values (bfloat16 as uint16), in native byte order."""

    def view(self) -> Array | None:
        """Return all the raw values in a live object's own memory, where that is possible."""
        return None

    @property
    def order(self) -> tuple[int, ...] | None:
        """Strides, in any unit, that show the fastest order of reading. None means row-major."""
        return None

    @property
    def storages(self) -> tuple[Storage, ...]:
        return ()

    @property
    def identity(self) -> Hashable:
        """A key that is equal for two identical views of the same memory."""
        return id(self)


@dataclass(frozen=True, slots=True)
class Absent:
    """Why a tensor has no values."""

    reason: str
    code: str | None = None  # the finding's code; None if nothing is wrong
    # The error that prevented reading, unless it was damage to the file.
    cause: TrainvetError | None = field(default=None, compare=False)
    is_lost_file: bool = False  # a whole file or subfolder is missing from a folder

    @classmethod
    def of(cls, error: TrainvetError, reason: str | None = None) -> Absent:
        """Record the error of one tensor or shard, so that reading can go on. Raise a fatal one."""
        if error.is_fatal:
            raise error
        code = "truncated" if isinstance(error, TruncatedFileError) else "unreadable"
        cause = None if isinstance(error, DamagedFileError) else error
        return cls(reason or error.message, code, cause)

    def error(self) -> TrainvetError:
        if self.cause:
            return error_for(self.cause.code, self.reason, self.cause.hint)
        return error_for(self.code or "no-data", self.reason)


_UNKNOWN = DType("unknown", "opaque", 1, "u1")
META = Absent("a meta tensor holds no data")
UNINITIALIZED = Absent("a lazy module's parameter holds no data before its first forward pass")


class Subclass(NamedTuple):
    """What a subclass of torch.Tensor, such as one of torchvision's, says about its values."""

    name: str  # such as "BoundingBoxes"
    box_format: str | None = None  # such as "xyxy"
    canvas: tuple[int, int] | None = None  # height and width

    @classmethod
    def of(cls, name: str, box_format: object, canvas: object) -> Subclass:
        """Keep only attributes of the expected form, since any class or file may have them."""
        layout = box_format.lower() if isinstance(box_format, str) else None
        match canvas:
            case (int(height), int(width)) if 0 < min(height, width) <= max(height, width) < 2**31:
                return cls(name, layout, (height, width))
        return cls(name, layout)


@dataclass(slots=True, eq=False, repr=False)
class Tensor:
    """A tensor or array whose values are read only by `numpy()` or `numpy.asarray`.

    Attributes:
        dtype: The dtype's name, such as "bfloat16".
        shape: The length of each axis.
        device: The device that it was saved from, such as "cuda:0".
        size: The number of elements.
    """

    element: DType
    shape: tuple[int, ...]
    device: str
    data: Data | Absent
    layout: str = "strided"
    # None where the source does not separate parameters and buffers, as in a state dict.
    is_parameter: bool | None = None
    subclass: Subclass | None = None

    @property
    def dtype(self) -> str:
        return self.element.name

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def storages(self) -> tuple[Storage, ...]:
        return self.data.storages if isinstance(self.data, Data) else ()

    @property
    def has_data(self) -> bool:
        return isinstance(self.data, Data)

    @property
    def identity(self) -> Hashable:
        if isinstance(self.data, Absent):
            return id(self)
        return self.element.name, self.shape, self.data.identity

    def read(self, box: boxes.Box | None = None) -> Array:
        """Return the raw values in a slice along each axis. For users there is `numpy`."""
        if isinstance(self.data, Absent):
            raise self.data.error()
        return self.data.read(boxes.full(self.shape) if box is None else box)

    def numpy(self) -> Array:
        """Read all the values. This verifies no checksum; `show` does.

        Returns:
            A new array. Sparse tensors come back dense, quantized ones as float32, and bfloat16
            and the 8-bit floats in ml_dtypes' types.

        Raises:
            TrainvetError: The values are missing, or the file has changed since it was opened.
        """
        import numpy as np

        values = np.require(self.read(), requirements=["C", "W"])
        for storage in self.storages:
            storage.source.check_unchanged()
        return to_user_array(self.element, values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a lazy tensor has to be read into a new array")
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, shape={self.shape}, device={self.device!r})"


def total_size(tensors: Iterable[Tensor]) -> int:
    """Return the number of elements in all of them."""
    return sum(map(math.prod, map(attrgetter("shape"), tensors)))


def unreadable(
    reason: str, code: str | None = "unreadable", cause: TrainvetError | None = None
) -> Tensor:
    """Return a placeholder for a value whose dtype and shape are unknown too."""
    return Tensor(_UNKNOWN, (), "cpu", Absent(reason, code, cause))
