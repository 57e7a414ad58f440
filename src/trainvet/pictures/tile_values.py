"""Reading one tile's values, and no others, at a size that can be shown."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainvet.core.dtypes import decode
from trainvet.core.tensor import Tensor
from trainvet.pictures.image_fields import axis_length
from trainvet.stats.kernel import magnitudes

_MAX_VALUES_READ = 1 << 23  # values of one tile; of a larger one only some rows are read


@dataclass(slots=True)
class TileValues:
    values: NDArray[Any]  # rows, columns and channels
    low: NDArray[Any]  # of each channel's finite values, before any shrinking
    high: NDArray[Any]
    size: int  # how many values were read
    nan: int
    inf: int
    is_integer: bool  # all its values are whole numbers
    shrink: int  # how many pixels a side became one
    is_sampled: bool  # whether pixels were left unread


def read_tile(
    tensor: Tensor, layout: str, where: Mapping[str, int], max_side: int, most_channels: int
) -> TileValues:
    height, width = (axis_length(tensor, layout, side) for side in "HW")
    channels = min(axis_length(tensor, layout, "C"), most_channels)
    shrink = -(-max(height, width) // max_side)
    spans = {axis: range(place, place + 1) for axis, place in where.items()}
    spans |= {"C": range(channels), "H": range(height), "W": range(width)}

    def read(**part: range) -> NDArray[Any]:
        values = decode(tensor.element, tensor.read(tuple((spans | part)[axis] for axis in layout)))
        order = [layout.index(axis) for axis in "BTHWC" if axis in layout]
        shape = [len((spans | part)[axis]) for axis in "HWC"]
        return magnitudes(values).transpose(order).reshape(shape)

    is_sampled = shrink > 1 and height * width * channels > _MAX_VALUES_READ
    if not is_sampled:
        values = read()
    elif layout.index("H") < layout.index("W") and not _is_transposed(tensor, layout):
        rows = (read(H=range(row, row + 1))[:, ::shrink].copy() for row in range(0, height, shrink))
        values = np.concatenate(list(rows))
    else:
        lines = (read(W=range(at, at + 1))[::shrink].copy() for at in range(0, width, shrink))
        values = np.concatenate(list(lines), axis=1)
    return _measured(values, shrink, is_sampled)


def _is_transposed(tensor: Tensor, layout: str) -> bool:
    order = getattr(tensor.data, "order", None)
    return bool(order and order[layout.index("H")] < order[layout.index("W")])


def _measured(values: NDArray[Any], shrink: int, is_sampled: bool) -> TileValues:
    size, nan, inf = values.size, 0, 0
    planes = [values[..., channel] for channel in range(values.shape[2])]
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        nan, inf = int(np.isnan(values).sum()), int(np.isinf(values).sum())
        planes = [plane[np.isfinite(plane)] for plane in planes]
    low = np.array([plane.min() if plane.size else np.inf for plane in planes], float)
    high = np.array([plane.max() if plane.size else -np.inf for plane in planes], float)
    is_integer = values.dtype.kind != "f" or all(
        (plane == np.rint(plane)).all() for plane in planes
    )
    if shrink > 1 and not is_sampled:
        # Classes must not be averaged.
        values = _shrunk(
            values,
            shrink,
            averages=not is_integer or values.shape[2] == 3,
            has_faults=bool(nan or inf),
            is_mostly_nan=2 * nan > size,
        )
    return TileValues(values, low, high, size, nan, inf, is_integer, shrink, is_sampled)


def _shrunk(
    values: NDArray[Any], shrink: int, *, averages: bool, has_faults: bool, is_mostly_nan: bool
) -> NDArray[Any]:
    """What is rare stays in sight: a block with one NaN or Inf, or one number among NaN."""
    if not (averages or has_faults):
        return values[::shrink, ::shrink].copy()

    def blocks(join: np.ufunc, array: NDArray[Any]) -> NDArray[Any]:
        for axis in (0, 1):
            array = join.reduceat(array, np.arange(0, array.shape[axis], shrink), axis, np.float64)
        return array

    with np.errstate(all="ignore"):
        if is_mostly_nan:
            means = blocks(np.fmax, values)
        else:
            means = blocks(np.add, values) / blocks(np.add, np.ones_like(values[..., :1], bool))
            if not averages:
                means = np.where(np.isfinite(means), values[::shrink, ::shrink], means)
        shrunk: NDArray[Any] = means.astype(np.float64 if values.itemsize == 8 else np.float32)
    return shrunk
