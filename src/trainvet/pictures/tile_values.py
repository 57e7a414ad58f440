"""Reading the values of one tile, and no others, at a size that can be shown."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainvet.core.dtypes import decode
from trainvet.pictures.fields.image_fields import ImageTensor
from trainvet.stats.kernel import magnitudes

_MAX_VALUES_READ = 1 << 23  # for one tile; of a larger one only some rows are read


class TileValues:
    """An HWC array that is shrunk to fit, with the statistics that it had before."""

    def __init__(self, values: NDArray[Any], shrink: int, is_sampled: bool) -> None:
        self.shrink = shrink  # the factor by which each side is reduced
        self.is_sampled = is_sampled  # whether that was done by leaving pixels unread
        self.size, self.nan, self.inf = values.size, 0, 0
        is_float = values.dtype.kind == "f"
        planes = [values[..., channel] for channel in range(values.shape[2])]
        if is_float and not np.isfinite(values).all():
            self.nan, self.inf = int(np.isnan(values).sum()), int(np.isinf(values).sum())
            planes = [plane[np.isfinite(plane)] for plane in planes]
        self.low = np.array([plane.min() if plane.size else np.inf for plane in planes], float)
        self.high = np.array([plane.max() if plane.size else -np.inf for plane in planes], float)
        self.is_integer = not is_float or all((plane == np.rint(plane)).all() for plane in planes)
        self.values = self._shrunk(values) if shrink > 1 and not is_sampled else values

    def _shrunk(self, values: NDArray[Any]) -> NDArray[Any]:
        """Reduce each block to a pixel, keeping a single NaN or Inf, or one number among NaN."""
        step = self.shrink
        may_be_classes = self.is_integer and values.shape[2] != 3  # which must not be averaged
        if may_be_classes and not (self.nan or self.inf):
            return values[::step, ::step].copy()

        def reduce(op: np.ufunc, array: NDArray[Any]) -> NDArray[Any]:
            for axis in (0, 1):
                array = op.reduceat(array, np.arange(0, array.shape[axis], step), axis, np.float64)
            return array

        with np.errstate(all="ignore"):
            if 2 * self.nan > self.size:
                pixels = reduce(np.fmax, values)
            else:
                sizes = reduce(np.add, np.ones_like(values[..., :1], bool))
                pixels = reduce(np.add, values) / sizes
                if may_be_classes:
                    pixels = np.where(np.isfinite(pixels), values[::step, ::step], pixels)
            return pixels.astype(np.float64 if values.itemsize == 8 else np.float32)


def read_tile(
    part: ImageTensor, item: int, frame: int, max_side: int, channels: int, first_channel: int = 0
) -> TileValues:
    """Read up to `channels` channels of one frame of one item."""
    tensor, layout = part
    height, width, channels = part.length("H"), part.length("W"), min(part.length("C"), channels)
    shrink = -(-max(height, width) // max_side)
    whole = {"B": range(item, item + 1), "T": range(frame, frame + 1)}
    whole |= {"C": range(first_channel, first_channel + channels)}
    whole |= {"H": range(height), "W": range(width)}

    def read(**narrowed: range) -> NDArray[Any]:
        spans = whole | narrowed
        values = decode(tensor.element, tensor.read(tuple(spans[axis] for axis in layout)))
        order = [layout.index(axis) for axis in "BTHWC" if axis in layout]
        return magnitudes(values).transpose(order).reshape([len(spans[axis]) for axis in "HWC"])

    if shrink == 1 or height * width * channels <= _MAX_VALUES_READ:
        return TileValues(read(), shrink, is_sampled=False)
    h_axis, w_axis = layout.index("H"), layout.index("W")
    stored_order = getattr(tensor.data, "order", None)
    is_transposed = stored_order and stored_order[h_axis] < stored_order[w_axis]
    if h_axis < w_axis and not is_transposed:
        rows = [read(H=range(y, y + 1))[:, ::shrink].copy() for y in range(0, height, shrink)]
        return TileValues(np.concatenate(rows), shrink, is_sampled=True)
    columns = [read(W=range(x, x + 1))[::shrink].copy() for x in range(0, width, shrink)]
    return TileValues(np.concatenate(columns, axis=1), shrink, is_sampled=True)
