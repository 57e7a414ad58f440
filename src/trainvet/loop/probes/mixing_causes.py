"""Find the operation at which samples first mix, and tell whether it is a known accident."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Literal

from torch import nn

from trainvet.loop.frames import Site
from trainvet.loop.graph import ADD_AN_AXIS
from trainvet.loop.probes.calls import ProbeError
from trainvet.loop.probes.reruns import Operation, Value
from trainvet.loop.probes.samples import Samples

# "routing" is a choice of rows by their values, and "other" anything that may well be meant.
Kind = Literal["reshape", "layer", "index", "softmax", "norm", "broadcast", "routing", "other"]

RESHAPES = ("view", "reshape", "view_as", "reshape_as", "unflatten", "resize")
_SOFTMAXES = ("softmax", "log_softmax", "softmin", "gumbel_softmax")
_NORMS = ("normalize", "layer_norm", "rms_norm")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "truediv")


@dataclass(frozen=True)
class MixingCause:
    """The operation at which samples first mix.

    Attributes:
        shapes: Those of the operation's changed inputs, and then of its result.
        is_narrow: Whether it is just as right for one sequence or set as it is wrong for a batch.
    """

    kind: Kind
    op: str
    site: Site
    shapes: tuple[tuple[int, ...], ...]
    is_narrow: bool = False

    @property
    def is_accident(self) -> bool:
        return self.kind not in ("routing", "other")


def find_cause(output: Value, samples: Samples) -> MixingCause | None:
    """Return why this output of a traced comparison does not keep the samples apart."""
    astray = [value for value in output.ancestry(samples.are_astray) if value.changed_inputs]
    starts = [v for v in astray if not any(map(samples.are_astray, v.changed_inputs))]
    mixed = [v for v in astray if samples.overlap(v)]
    mixers = [v for v in mixed if not any(map(samples.overlap, v.changed_inputs))]
    for value in starts:
        if _scrambles(value, samples) and (not mixers or value.order < mixers[0].order):
            return _cause("reshape", value)
    if not mixers:
        return _cause_without_overlap(output, starts, samples)
    kind = _kind(mixers[0], samples)
    if kind == "broadcast" and any(_kind(value, samples) != kind for value in mixers):
        kind = "other"  # one term of pairwise distances
    return _cause(kind, mixers[0], _is_narrow(kind, mixers[0], samples))


def _cause_without_overlap(
    output: Value, starts: list[Value], samples: Samples
) -> MixingCause | None:
    # Each sample may be taken on its own in a loop, so one must also be missing in the end.
    is_one_lost = output.shape and not all(change.any() for change in output.changes)
    for value in starts if is_one_lost else ():
        if _operation(value).name in ("getitem", "select") and _drops_an_axis(value):
            return _cause("index", value, is_narrow=samples.axis(value.changed_inputs[0]) != 0)
    # A value may come from NumPy, or from a plain index, which torch 2.3 shows to no mode.
    if any(not v.changed_inputs for v in output.ancestry(samples.are_astray) if v.operation):
        raise ProbeError("the model's operations cannot be followed")
    # Rows that are only sorted are not mixed. In a graph, the two may have no neighbour in common.
    return _cause("other", starts[0]) if starts and samples.reach_several_rows(output) else None


def _operation(value: Value) -> Operation:
    assert value.operation is not None  # it has inputs
    return value.operation


def _cause(kind: Kind, value: Value, is_narrow: bool = False) -> MixingCause:
    operation = _operation(value)
    shapes = tuple(tuple(each.shape) for each in (*value.changed_inputs, value))
    return MixingCause(kind, operation.name, operation.site, shapes, is_narrow)


def _scrambles(value: Value, samples: Samples) -> bool:
    if _operation(value).name not in RESHAPES or value.is_ragged:
        return False
    old, new = value.changed_inputs[0].shape, value.shape
    axis = samples.axis(value.changed_inputs[0]) or 0
    if old[axis] != samples.size:  # it was flattened, and is unfolded in the other order
        return new.count(samples.size) > old.count(samples.size)
    return breaks_axis(old, new, axis)


def breaks_axis(old: Sequence[int], new: Sequence[int], axis: int) -> bool:
    """Return whether a reshape does other than keep this axis, split it or merge whole axes."""
    old_edges, new_edges = ({1, *accumulate(shape, mul)} for shape in (old, new))
    is_split = {math.prod(old[:axis]), math.prod(old[: axis + 1])} <= new_edges
    return not is_split and not new_edges <= old_edges


def _drops_an_axis(value: Value) -> bool:
    return len(value.shape) < len(value.changed_inputs[0].shape)


def _kind(value: Value, samples: Samples) -> Kind:
    operation, inputs = _operation(value), value.changed_inputs
    axes = [samples.axis(each) for each in inputs]
    if value.is_ragged or any(each.is_ragged for each in operation.inputs):
        return "routing"
    if None in axes:
        return "other"
    if isinstance(layer := operation.site.module, nn.RNNBase | nn.MultiheadAttention):
        time_axis = int(layer.batch_first and len(inputs[0].shape) == 3)
        if axes[0] == time_axis and inputs[0].shape[time_axis] == samples.size:
            return "layer"
    if operation.name in _SOFTMAXES:
        return "softmax"
    if operation.name in _NORMS:
        return "norm"
    if operation.name.removeprefix("i") in _ARITHMETIC and _is_column_and_vector(inputs):
        return "broadcast"
    return "other"


def _is_column_and_vector(operands: list[Value]) -> bool:
    """Return whether they are (N, 1) and (N,), and the 1 was not added in order to broadcast."""
    vector, *_, column = sorted([*operands, operands[0]], key=lambda value: len(value.shape))
    is_on_purpose = column.operation is not None and column.operation.name in ADD_AN_AXIS
    return column.shape == (*vector.shape, 1) and not is_on_purpose


def _is_narrow(kind: Kind, value: Value, samples: Samples) -> bool:
    """Such as a layer that takes its input for a batch of one, or a softmax of one score a row."""
    shape = value.changed_inputs[0].shape
    rows = shape[:-1] if kind == "layer" else shape
    return kind != "broadcast" and math.prod(rows) == samples.size
