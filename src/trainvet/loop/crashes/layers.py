"""A layer cannot take its input."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainvet.core.text import shape_text
from trainvet.loop.crashes.context import CrashContext, has_whole_numbers
from trainvet.loop.tensors import dtype_text
from trainvet.user_code.usual_causes import Cause

_AUTOCAST = {torch.float32, torch.float16, torch.bfloat16}
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class _Layer(NamedTuple):
    kinds: Any
    argument: str  # that sets its size
    # Read from the weights, since a script may have set the attribute in vain.
    size: Callable[[Any], int]
    has_channels: bool = False  # on axis 1. Otherwise its features are on the last.


_LAYERS = (
    _Layer(nn.Linear, "in_features", lambda m: m.weight.shape[1]),
    _Layer(nn.RNNBase, "input_size", lambda m: m.weight_ih_l0.shape[1]),
    _Layer(nn.RNNCellBase, "input_size", lambda m: m.weight_ih.shape[1]),
    _Layer(nn.LayerNorm, "normalized_shape", lambda m: m.normalized_shape[-1]),
    _Layer(nn.modules.conv._ConvTransposeNd, "in_channels", lambda m: len(m.weight), True),
    _Layer(nn.modules.conv._ConvNd, "in_channels", lambda m: m.weight.shape[1] * m.groups, True),
    _Layer(nn.modules.batchnorm._BatchNorm, "num_features", lambda m: len(m.weight), True),
    _Layer(nn.GroupNorm, "num_channels", lambda m: len(m.weight), True),
)


def layer_input(crash: CrashContext) -> Cause | None:
    # Only torch's own `forward` is known: a subclass may move axes or cast first.
    frame = next((frame for frame in crash.frames if frame.f_code.co_name == "forward"), None)
    if not (frame and frame.f_globals["__name__"].startswith("torch.nn.modules.")):
        return None
    layer, given = frame.f_locals["self"], frame.f_locals.get("input")
    is_about_axes = crash.frames[0].f_code.co_name == "_check_input_dim"  # which torch says well
    if not (isinstance(given, Tensor) and given.ndim) or is_about_axes:
        return None
    row = next((row for row in _LAYERS if isinstance(layer, row.kinds)), None)
    if row:
        cause = _size(row, layer, given, crash) or _dtype(layer, given, crash)
    else:
        cause = _ids(given) if isinstance(layer, nn.Embedding) else None
    if cause is None:
        return None
    name, kind = crash.facts.recorder.parts.module_name(layer), type(layer).__name__
    who = f"Layer `{name}` ({kind})" if name else f"The {kind}"
    return cause._replace(text=f"{who} {cause.text}, but its input is {crash.describe(given)}")


def _size(row: _Layer, layer: Any, given: Tensor, crash: CrashContext) -> Cause | None:
    size, shape = row.size(layer), given.shape
    if not row.has_channels:
        if shape[-1] == size or len(getattr(layer, "normalized_shape", ())) > 1:
            return None
        cure = _undo_reshape(size, shape, crash) or _features_cure(row, size, shape)
        return Cause(f"takes a last axis of {size}", cure)
    text = f"takes {size} on axis 1, the channels"
    axes = len(layer.kernel_size) + 2 if hasattr(layer, "kernel_size") else given.ndim
    if given.ndim == axes - 1 and size == 1 and shape[0] != 1:  # torch takes it for one sample
        return Cause(text, "If axis 0 is the batch, add the channels with `.unsqueeze(1)`.")
    if given.ndim != axes or axes < 2 or shape[1] == size:
        return None
    if shape[2:].count(size) == 1:  # and not a square map, which is as wide by chance
        axis = -1 if shape[-1] == size else shape.index(size, 2)
        move = f"If they are on axis {axis}, move them with `.movedim({axis}, 1)`."
        return Cause(text, f"{move} If not, build it with `{row.argument}={shape[1]}`.")
    if axes == 4 and {size, shape[1]} <= _IMAGE_MODES.keys() and crash.field_like(given):
        convert = f'load the images with `.convert("{_IMAGE_MODES[size]}")`'
        return Cause(text, _either(row, shape[1], convert))
    return Cause(text, _either(row, shape[1], f"change what comes before it to give {size}"))


def _undo_reshape(size: int, shape: torch.Size, crash: CrashContext) -> str | None:
    """Return the cure if the layer fits the samples, and a `view` has cut them wrongly."""
    for site, before, after in crash.facts.reshapes.values():
        if after == shape and math.prod(before[1:]) == size:
            place = crash.facts.recorder.place(site) or "The model"
            return f"{place} makes that of {shape_text(before)}. Use `.flatten(1)` there."
    return None


def _features_cure(row: _Layer, size: int, shape: torch.Size) -> str:
    per_sample = math.prod(shape[1:])
    if len(shape) == 1:
        if size == 1:
            return "Add that axis with `.unsqueeze(1)`."
        return "Keep an axis for the samples, as `.flatten(1)` does."
    may_flatten = len(shape) > 2 and row.kinds is nn.Linear
    if may_flatten and per_sample == size:
        return "Flatten each sample with `.flatten(1)`."
    if len(shape) > 2 and shape[1] == size:
        move = "If the features are on axis 1, move them with `.movedim(1, -1)`"
        return f"{move}, or pool them with `.flatten(2).mean(2)`." if may_flatten else f"{move}."
    resize = _either(row, shape[-1], f"change the data or the layers before it to give {size}")
    flatten = f"To take whole samples, it needs `.flatten(1)` and `in_features={per_sample}`."
    if not may_flatten:
        return resize
    return flatten if len(shape) > 3 else f"{resize} {flatten}"


def _either(row: _Layer, given: int, otherwise: str) -> str:
    """Return a cure that changes either the layer or its input, since both may be wrong."""
    return f"Build it with `{row.argument}={given}`, or {otherwise}."


def _dtype(layer: nn.Module, given: Tensor, crash: CrashContext) -> Cause | None:
    weight = next(layer.parameters())
    if given.dtype == weight.dtype or given.is_complex() or not weight.is_floating_point():
        return None
    # These may differ by design, so the error must be about them, and not about devices.
    is_about_them = "type" in str(crash.error) and given.device == weight.device
    if {given.dtype, weight.dtype} <= _AUTOCAST and not is_about_them:
        return None
    cast = ".float()" if weight.dtype == torch.float32 else f".to({weight.dtype})"
    cure = f"Convert it with `{cast}`."
    if given.dtype == torch.uint8 and given.ndim > 3 and given.max() > 1:
        cure = f"Convert it with `{cast}`, and divide pixels by 255."
    elif given.dtype == torch.int64:
        cure += " Ids of tokens or categories need an nn.Embedding instead."
    return Cause(f"has {dtype_text(weight)} weights", cure)


def _ids(given: Tensor) -> Cause | None:
    if given.dtype in (torch.int32, torch.int64) or not has_whole_numbers(given):
        return None
    return Cause("takes int64 ids", "Convert it with `.long()`.")
