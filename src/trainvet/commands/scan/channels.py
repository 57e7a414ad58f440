"""Statistics for each channel of a file's tensors."""

from collections.abc import Iterator, Sequence

from trainvet.contents.measured import Contents
from trainvet.conventions.image_axes import channel_axis
from trainvet.core import boxes
from trainvet.core.paths import path_text
from trainvet.core.tensor import Data, Tensor
from trainvet.core.text import listing
from trainvet.findings import Skipped
from trainvet.stats.across_files.path_stats import PathStats
from trainvet.stats.kernel import Accumulator
from trainvet.stats.summary import Summary

_MAX_CHANNELS = 1024
_VALUES_PER_READ = 1 << 21


def summaries_by_channel(contents: Contents, axis: int | str) -> dict[str, list[Summary]]:
    """Return the channels of each dense tensor that could be read, by the `repr` of its path."""
    return {
        repr(path): _summaries(tensor, axis)
        for path, tensor in contents.selected_tensors
        if contents.summary_of(tensor) and "sparse" not in tensor.layout
    }


def _summaries(tensor: Tensor, axis: int | str) -> list[Summary]:
    shape = tensor.shape
    if isinstance(axis, str):  # an image's channels, or else axis 1, which has a table's columns
        axis = channel_axis(shape) or 1
    if not (-len(shape) <= axis < len(shape) and 0 < shape[axis] <= _MAX_CHANNELS):
        return []
    accumulators = [Accumulator(tensor.element) for _ in range(shape[axis])]
    order = tensor.data.order if isinstance(tensor.data, Data) else None
    for box in boxes.split(boxes.full(shape), _VALUES_PER_READ, order):
        values = tensor.read(box).swapaxes(0, axis % len(shape))
        for index, channel in enumerate(box[axis]):
            accumulators[channel].add_array(values[index : index + 1])
    return [accumulator.summary() for accumulator in accumulators]


def skipped_channels(tensors: Sequence[PathStats]) -> Iterator[Skipped]:
    if names := [path_text(t.path) for t in tensors if len(t.shape) > 1 and not t.by_channel]:
        reason = f"these are sparse, have no channel axis, or have over {_MAX_CHANNELS:,} channels"
        yield Skipped("channels", f"{reason}: {listing(names)}")
    if partial := [
        f"{path_text(t.path) or '(the whole)'} ({files:,} of {t.measured:,} files)"
        for t in tensors
        if 0 < (files := max(t.channel_counts.values(), default=0)) < t.measured
    ]:
        reason = "only files with the most common number of channels are included"
        yield Skipped("channels", f"{reason}: {listing(partial)}")
