"""Find the axis of a model's input on which the samples lie."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainvet.loop.events import Op
from trainvet.loop.probes.calls import Call, ProbeError
from trainvet.loop.probes.reruns import compare

ONE_SAMPLE = "a batch has only one sample"


class Loaded(NamedTuple):
    """What is known of the batch from which an input was made.

    Attributes:
        is_stacked: Whether torch's own collation made its tensors, which puts the samples first.
    """

    size: int
    tensors: Sequence[Tensor] = ()
    is_stacked: bool = False


class BatchAxes(NamedTuple):
    """The input that holds the batch, and the axes on which it may.

    Attributes:
        is_known: If not, the input may as well be one sequence, set or graph.
        has_one_row_each: Whether the loss needs that, so that no output may be flattened.
    """

    data: Tensor
    axes: list[int]
    is_known: bool
    has_one_row_each: bool = False


def drawn_batch(op: Op, result: Tensor) -> Loaded | None:
    """Recognise sequences that are drawn at random from more of them, as by `data[indices]`."""
    are_sequences = result.ndim == (3 if result.is_floating_point() else 2)
    if op.name != "__getitem__" or not are_sequences or result.requires_grad:
        return None
    source, index = op.args
    is_draw = isinstance(index, Tensor | np.ndarray | list) and source.ndim == result.ndim
    if not is_draw or len(result) >= len(source):
        return None
    rows = index if isinstance(index, list) else index.tolist()
    is_shuffled = type(rows[0] if rows else None) is int and rows != sorted(rows)
    return Loaded(len(result), [result], is_stacked=True) if is_shuffled else None


def batch_axes(
    call: Call, loaded: Loaded | None, output_shapes: list[torch.Size] | None
) -> BatchAxes:
    """Return the input that holds the batch, by the loader's batch size or else by the outputs."""
    if loaded and loaded.size == 1:
        raise ProbeError(ONE_SAMPLE)
    inputs = sorted(call.data_inputs(), key=Tensor.numel, reverse=True)
    if inputs and loaded and (axes := _axes_of(loaded, inputs[0])):
        return BatchAxes(inputs[0], axes, is_known=True)
    if output_shapes is None:
        output_shapes = [output.shape for output in compare(call, [], freeze_norms=False)]
    for data in inputs:
        sizes = _leading_sizes(data)[: 1 if data.ndim == 4 else 2]  # images are not sequence-first
        if axes := _axes_with_rows(sizes, output_shapes):
            return BatchAxes(data, axes, is_known=False)
    raise ProbeError("no axis of the model's input is known to be the batch")


def _axes_with_rows(sizes: torch.Size, output_shapes: list[torch.Size]) -> list[int]:
    """Return the axes for which an output has rows, perhaps flattened with others."""
    flattened = [shape[0] for shape in output_shapes if shape and shape[0] not in sizes]
    return [
        axis
        for axis, size in enumerate(sizes)
        if size > 1
        and (any(size in s[:2] for s in output_shapes) or any(n % size == 0 for n in flattened))
    ]


def _axes_of(loaded: Loaded, data: Tensor) -> list[int]:
    sizes = _leading_sizes(data)
    axes = [axis for axis, size in enumerate(sizes) if size == loaded.size]
    whole = [tensor for tensor in loaded.tensors if tensor.numel() == data.numel()]
    if axes == [0, 1] and loaded.is_stacked and any(torch.equal(t.to(data), data) for t in whole):
        return [0]
    # A micro-batch, or two views of each sample, may have as many steps as the batch has samples.
    if axes == [1] and not whole and 1 < math.gcd(*sizes) == min(sizes):
        return [0, 1]
    return axes


def _leading_sizes(data: Tensor) -> torch.Size:
    """Return the sizes of the axes that may be the batch: not the last of floats, for features."""
    return (data.shape[:-1] if data.is_floating_point() and data.ndim > 1 else data.shape)[:2]
