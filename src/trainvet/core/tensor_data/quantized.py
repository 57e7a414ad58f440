"""Quantized tensors, which read as (q - zero point) * scale in float32, as torch rounds it."""

from collections.abc import Hashable
from dataclasses import dataclass

from trainvet.core import boxes
from trainvet.core.dtypes import DTYPES, Array, widen
from trainvet.core.storage import Storage
from trainvet.core.tensor import Data, Tensor

# The integers behind each quantized dtype, and how many bits of them one value takes.
INTEGERS = {
    "qint8": (DTYPES["int8"], 8),
    "quint8": (DTYPES["uint8"], 8),
    "qint32": (DTYPES["int32"], 32),
    "quint4x2": (DTYPES["uint8"], 4),
    "quint2x4": (DTYPES["uint8"], 2),
}

Parameter = Tensor | tuple[float, ...]  # one number, or one per channel


@dataclass(frozen=True, slots=True, eq=False)
class Quantized(Data):
    integers: Data
    scale: Parameter
    zero_point: Parameter
    axis: int | None = None

    @property
    def is_thread_safe(self) -> bool:  # type: ignore[override]
        return self.integers.is_thread_safe

    @property
    def order(self) -> tuple[int, ...] | None:
        order = self.integers.order
        # Along a repeated axis the integers are the same, but the scales are not.
        return order and tuple(s or int(axis == self.axis) for axis, s in enumerate(order))

    @property
    def storages(self) -> tuple[Storage, ...]:
        parts = [part for part in (self.scale, self.zero_point) if isinstance(part, Tensor)]
        return (*self.integers.storages, *(storage for part in parts for storage in part.storages))

    @property
    def identity(self) -> Hashable:
        parts = (self.scale, self.zero_point)
        named = tuple(p.identity if isinstance(p, Tensor) else repr(p) for p in parts)
        return self.integers.identity, named, self.axis

    def read(self, box: boxes.Box) -> Array:
        import numpy as np

        with np.errstate(invalid="ignore", over="ignore"):
            zero_point, scale = (self._parameter(p, box) for p in (self.zero_point, self.scale))
            shifted = self.integers.read(box).astype(np.float32) - zero_point.astype(np.float32)
            # torch casts a per-tensor scale to float32 first, but not a per-channel one.
            scale = scale.astype(np.float32) if self.axis is None else scale
            return np.asarray(shifted * scale, np.float32)

    def _parameter(self, parameter: Parameter, box: boxes.Box) -> Array:
        import numpy as np

        channels = range(1) if self.axis is None else box[self.axis]
        if isinstance(parameter, Tensor):
            values = widen(parameter.element, parameter.read((channels,)))
        else:
            values = np.array(parameter[channels.start : channels.stop])
        shape = [len(axis) if number == self.axis else 1 for number, axis in enumerate(box)]
        return values.reshape(shape)


@dataclass(frozen=True, slots=True, eq=False)
class Packed(Data):
    """Integers narrower than a byte, row-major, the lowest bits first."""

    packed: Data  # one axis of bytes
    shape: tuple[int, ...]
    bits: int

    @property
    def storages(self) -> tuple[Storage, ...]:
        return self.packed.storages

    def read(self, box: boxes.Box) -> Array:
        import numpy as np

        positions = np.zeros((), np.int64)
        for axis, stride in zip(box, boxes.row_major(self.shape), strict=True):
            positions = np.add.outer(positions, np.arange(axis.start, axis.stop) * stride)
        if positions.size == 0:
            return positions.astype(np.uint8)
        byte, bit = np.divmod(positions * self.bits, 8)
        first = int(byte.min())
        stored = self.packed.read((range(first, int(byte.max()) + 1),))
        return np.asarray(stored[byte - first] >> bit & (1 << self.bits) - 1, np.uint8)
