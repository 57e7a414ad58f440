"""Statistics for each channel of a file's tensors."""

from __future__ import annotations

from collections.abc import Iterable

from trainvet.contents.outline import TensorEntry
from trainvet.conventions.images import channel_axis
from trainvet.core import boxes
from trainvet.core.tensor import Data, Tensor
from trainvet.core.tree import Document
from trainvet.core.walk import walk
from trainvet.stats.kernel import Accumulator
from trainvet.stats.summary import Summary

MOST_CHANNELS = 1024
_VALUES_PER_READ = 1 << 21


def axis_of(shape: tuple[int, ...], given: int | str) -> int | None:
    """Unless it is given: an image's channels, a table's columns, or else the second axis."""
    if isinstance(given, int):
        axis = given
    elif len(shape) < 2:
        return None
    else:
        axis = channel_axis(shape) or 1
    fits = -len(shape) <= axis < len(shape) and 0 < shape[axis] <= MOST_CHANNELS
    return axis % len(shape) if fits else None


def by_channel(
    document: Document, entries: Iterable[TensorEntry], given: int | str
) -> dict[str, list[Summary]]:
    measured = {repr(entry.path) for entry in entries if entry.measured.summary}
    found = {}
    for path, node, _ in walk(document.root):
        is_dense = isinstance(node, Tensor) and not node.layout.startswith("sparse")
        if isinstance(node, Tensor) and is_dense and repr(path) in measured:
            axis = axis_of(node.shape, given)
            if axis is not None:
                found[repr(path)] = _summaries(node, axis)
    document.check_unchanged()
    return found


def _summaries(tensor: Tensor, axis: int) -> list[Summary]:
    accumulators = [Accumulator(tensor.element) for _ in range(tensor.shape[axis])]
    order = tensor.data.order if isinstance(tensor.data, Data) else None
    for box in boxes.split(boxes.full(tensor.shape), _VALUES_PER_READ, order):
        values = tensor.read(box).swapaxes(0, axis)
        for place, channel in enumerate(box[axis]):
            accumulators[channel].add_array(values[place : place + 1])
    return [accumulator.summary() for accumulator in accumulators]
