"""The bytes of small stored tensors, which are read together with their neighbours."""

from collections.abc import Sequence
from typing import cast

from trainvet.core.tensor import Tensor
from trainvet.core.tensor_data.gather import packed
from trainvet.core.tensor_data.strided import Strided
from trainvet.stats.dense_layout import DenseLayout, dense_layout
from trainvet.stats.reading.joined_reads import MAX_SIZE, Block, Ranges


def small_layout(tensor: Tensor) -> DenseLayout | None:
    """Return None unless the tensor is one short run of numbers, which the kernel can read."""
    data = tensor.data
    if type(data) is Strided and data.is_verbatim:
        layout = dense_layout(data.dtype.name, tensor.shape, data.strides)
        if layout and layout.size <= MAX_SIZE:
            return layout
    return None


class SmallViews:
    """Tensors with their `small_layout`, and the byte ranges that hold them."""

    def __init__(self, tensors: Sequence[Tensor], layouts: Sequence[DenseLayout]) -> None:
        self.layouts = layouts
        self.views = views = cast(list[Strided], [tensor.data for tensor in tensors])
        sources, starts = [view.storage.source for view in views], [view.offset for view in views]
        self.ranges = Ranges.of(sources, starts, [layout.size for layout in layouts])

    def stored(self, block: Block, number: int) -> memoryview:
        """Return the bytes of one tensor, from the block into which all were read."""
        start = block.offsets[number]
        return block.data[start : start + self.layouts[number].size]

    def row_major(self, block: Block, number: int) -> memoryview:
        layout, stored = self.layouts[number], self.stored(block, number)
        if layout.is_row_major:
            return stored
        return packed(stored, self.views[number].dtype.size, layout.shape, layout.strides)
