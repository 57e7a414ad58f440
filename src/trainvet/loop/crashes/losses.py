"""A loss cannot take its target."""

import torch
from torch import Tensor

from trainvet.core.text import shape_text
from trainvet.loop.crashes.context import CrashContext, has_whole_numbers
from trainvet.user_code.usual_causes import Cause


def class_target(crash: CrashContext) -> Cause | None:
    if not ((op := crash.op) and op.name in ("cross_entropy", "nll_loss")):
        return None
    loss, output, target = op.name, op.argument(0, "input"), op.argument(1, "target")
    if output.ndim < 2 or not has_whole_numbers(target):  # probabilities are another matter
        return None
    if output.ndim == 2 and target.ndim == 1 and len(output) != len(target):
        return _changed_rows(crash, len(target), len(output))
    wanted = output.shape[:1] + output.shape[2:]
    is_index = target.dtype == torch.int64 or (target.dtype == torch.uint8 and output.ndim == 2)
    cast = "" if is_index else ".long()"
    if output.shape[1] == 1:  # with one score, it is the loss that is wrong
        return None
    if target.shape == wanted:
        fix = cast
    elif target.shape == output.shape:
        are_probabilities = target.is_floating_point() and loss == "cross_entropy"
        fix = ".argmax(1)" if _is_one_hot(target) and not are_probabilities else ""
    elif axes := [a for a in (1, -1) if target.ndim > 1 and target.squeeze(a).shape == wanted]:
        fix = f".squeeze({axes[0]}){cast}"
    elif output.ndim == 2 and target.numel() == len(output):
        fix = f".flatten(){cast}"
    elif target.shape == output.shape[:-1] and target.max() < output.shape[-1]:
        return Cause(
            f"{loss} takes the classes on axis 1, but the output is {shape_text(output.shape)}, "
            f"and the target {crash.describe(target)}",
            "Move them there with `.movedim(-1, 1)` on the output.",
        )
    else:
        return None
    text = f"For an output of {shape_text(output.shape)}, {loss} takes int64 class indices of "
    text += f"shape {shape_text(wanted)}, but the target is {crash.describe(target)}"
    cure, classes = f"Call `{fix}` on the target.", output.shape[1]
    if (highest := int(target.max())) >= classes and highest != op.kwargs.get("ignore_index"):
        cure = f"Its values reach {highest}, with only {classes} classes. If they stand for "
        cure += f"classes, number them from 0 and call `{fix}`. Quantities need another loss."
    return Cause(text, cure) if fix else None


def _is_one_hot(target: Tensor) -> bool:
    return bool((target >= 0).all() and (target.sum(1) == 1).all())


def _changed_rows(crash: CrashContext, targets: int, rows: int) -> Cause | None:
    if not (reshape := crash.facts.reshapes.get((targets, rows))):
        return None
    site, before, after = reshape
    text = f"{crash.facts.recorder.place(site) or 'The model'} reshapes {shape_text(before)} to "
    text += f"{shape_text(after)}, so the loss gets {rows} rows for {targets} targets"
    if len(before) in (3, 5) and rows == before[0] * before[1]:  # the steps of a text or a video
        cure = "For one label per sample, take one position, or the mean of them, in its place."
        return Cause(text, cure)
    features = rows * after[1] // targets
    return Cause(text, f"Use `.flatten(1)` there, and give the next layer {features} features.")


def binary_target(crash: CrashContext) -> Cause | None:
    if not ((op := crash.op) and op.name.startswith("binary_cross_entropy")):
        return None
    loss, output, target = op.name, op.argument(0, "input"), op.argument(1, "target")
    if output.squeeze().shape != target.squeeze().shape or output.dtype != torch.float32:
        return None
    fix = "" if target.shape == output.shape else ".reshape(output.shape)"
    if not target.is_floating_point() or (target.dtype != output.dtype and "logits" not in loss):
        fix += ".float()"
    text = f"{loss} takes a target of floats in its output's shape, {shape_text(output.shape)}, "
    text += f"but the target is {crash.describe(target)}"
    return Cause(text, f"Call `{fix}` on the target.") if fix else None
