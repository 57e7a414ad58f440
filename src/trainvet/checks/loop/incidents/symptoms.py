"""What can be said of a step that is not finite without a replay of it."""

import math
from collections.abc import Sequence
from typing import Any

from trainvet.checks.files.non_finite import INF, NAN
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.text import rounded
from trainvet.findings import Finding, FindingType

NON_FINITE_STEP = FindingType(
    "non-finite-step",
    "error",
    cause="A step's loss, gradients or update hold NaN or Inf. A replay names the operation, its "
    "line, the values that it got, and the samples.",
    cure="Look for a logarithm, root or division at 0, a row that is all masked or ignored, "
    "float16, or a learning rate that is too high.",
    warning="the loss is not finite, and the step is skipped",
    note="a GradScaler skips the step, and no replay has shown that a lower scale would not help",
)
UPDATE_CURE = (
    "In float16, Adam's eps of 1e-8 is 0: keep the weights in float32. Otherwise lower the "
    "learning rate."
)


def bad_loss(step: int, loss: float | None) -> str:
    value = "not finite" if loss is None or math.isfinite(loss) else rounded(loss)
    return f"the loss is {value} at step {step:,}"


def bad_gradients(step: int, names: str, has_loss: bool = True) -> str:
    what = f"the gradient of {names}" if names else "the gradient norm"
    if not has_loss:
        return f"at step {step:,} {what} is not finite"
    return f"at step {step:,} the loss is finite, but not {what}"


def bad_update(step: int, names: str) -> str:
    return f"step {step:,} leaves NaN or Inf in {names or 'the weights'}"


def bad_buffers(
    step: int,
    names: Sequence[str],
    has_nan: bool,
    is_skipped: bool,
    are_restored: bool = False,
    **location: Any,
) -> Finding:
    subject = f"step {step:,}" + (", which the scaler skips," if is_skipped else "")
    where = f"{'NaN' if has_nan else 'Inf'} in {summarize_names(names)}"
    if are_restored:
        message, hint = f"{subject} put {where}, which trainvet has restored", ""
    else:
        message = f"{subject} leaves {where}"
        hint = "Buffers change in the forward pass, so skipping a step does not protect them, and "
        hint += "they spoil the model in eval mode. "
    hint += "Find the input or the layer that overflows."
    return (NAN if has_nan else INF)(message, severity="error", hint=hint, step=step, **location)
