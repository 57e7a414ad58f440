"""Words for a `Cause`: what happens, and the cure that fits it."""

import math
from typing import NamedTuple

from trainvet.checks.loop.incidents import operations
from trainvet.checks.loop.incidents.operations import Advice
from trainvet.core.text import rounded
from trainvet.findings import Origin
from trainvet.loop.tracing.cause import Cause

BAD_INPUT_CURE = "Repair or drop such samples in the dataset. `trainvet audit` finds them all."
_IN_FLOAT32 = "Compute this part in float32, under `torch.autocast(..., enabled=False)`"
_SMALL_EPS = "In float16, an eps below 6e-8 is 0: compute this part in float32."
_DROPPED = (
    "The forward pass drops this value, as with `where` or a mask, but backward multiplies it by "
    "0, which gives NaN."
)
_DIVISIONS = ("div", "reciprocal", "rsqrt", "pow")


class Explanation(NamedTuple):
    what: str
    cure: str  # empty if the values are just too large, so that it depends on who is to blame


def told(cause: Cause) -> Explanation:
    if cause.kind in ("input", "state", "outside", "mask"):
        return _from_elsewhere(cause)
    if cause.origin.phase == "update":
        return _in_update(cause)
    subject = _subject(cause.origin)
    if cause.is_in_hook:
        subject = f"in a backward hook, {subject}"
    elif cause.origin.phase == "backward":
        subject = f"backward of {subject}"
    advice = _advice(cause)
    if not cause.is_discarded:
        return Explanation(f"{subject} {advice.why}", advice.cure)
    if cause.kind != "undefined":
        return Explanation(f"{subject} gives NaN, since its forward {advice.why}", advice.cure)
    safe = f"`torch.where(ok, x, 1).{cause.origin.op}()`"
    cure = f"{_DROPPED} Make the operand safe before the operation, as in {safe}."
    if cause.origin.op not in ("log", "log2", "log10", "sqrt", "rsqrt"):
        cure = f"{_DROPPED} Make the operand safe before the operation, with a second `where`."
    what = f"{subject} gives NaN for {_values(cause)}, although the forward pass drops the result"
    return Explanation(what, cure)


def _advice(cause: Cause) -> Advice:
    """Return the cure for a cause, and always a `why`."""
    op = cause.origin.op or ""
    is_backward = cause.origin.phase == "backward" and not cause.is_in_hook
    if cause.kind == "empty":
        cure = "The selection is empty. Divide its sum by `max(count, 1)`, or leave the term out."
        return Advice(cure, "gets no values")
    if cause.kind == "large":
        cure = operations.BACKWARD[op].cure if op in operations.BACKWARD else ""
        return Advice(cure, f"gives {_number(cause.value)}, so that the gradient norm overflows")
    if cause.kind == "masked":
        cure = "Leave the masked elements out before this operation, or mask with a finite value."
        other = Advice(cure, f"gets a mask's infinite value, and gives {_number(cause.value)}")
        names = (op, cause.kernel) if is_backward else (cause.kernel, op)
        advice = next(filter(None, map(operations.MASKED.get, names)), other)
        source = cause.related if cause.related and cause.related.op != op else None
        by = f" (the inf is from {source.op}{_at(source, cause)})" if source and source.op else ""
        return advice._replace(why=advice.why + by)
    if cause.kind == "overflow":
        return _overflow(cause)
    if is_backward:
        divides = f"divides by 0, as its forward got {_values(cause)}"
        divides = divides if any(cause.operands) else "divides by 0"
        why = divides if cause.kernel in _DIVISIONS else f"gives {_number(cause.value)}"
        found = operations.BACKWARD.get(op)
        cure = "It has no finite gradient at this value. Move its input away, by a clamp or an eps."
    else:
        why = f"gets {_values(cause)}, and gives {_number(cause.value)}"
        if cause.kernel == "div" and len(cause.operands) == 2:
            why = "divides {} by {}".format(*map(_number, cause.operands))
        elif cause.kernel == "reciprocal":
            why = f"divides by {_values(cause)}"
        if cause.divides_loss and not any(cause.operands):  # as the Trainer's models do
            op = "nll_loss_forward"
        found = operations.FORWARD.get(op) or operations.FORWARD.get(cause.kernel)
        cure = "It has no finite result for these values. Clamp its input, or leave them out."
    advice = found or Advice(cure, has_eps=is_backward)
    eps = f" {_SMALL_EPS}" if cause.dtype == "float16" and advice.has_eps else ""
    return Advice(advice.cure + eps, advice.why or why)


def _overflow(cause: Cause) -> Advice:
    limit = f"{cause.limit:,.0f}" if cause.dtype == "float16" else _number(cause.limit or math.inf)
    is_result = cause.exact is not None and abs(cause.exact) > (cause.limit or 0)
    if cause.kernel in ("to_copy", "copy"):
        why = f"casts {_number(cause.exact or cause.value)} to {cause.dtype}"
    else:
        gives = f"gives {_number(cause.exact or 0)}, which overflows" if is_result else "overflows"
        why = f"gets {_values(cause)} and {gives} {cause.dtype}"
    why += f", whose largest value is {limit}"
    op = cause.origin.op or ""
    if found := operations.OVERFLOW.get(cause.kernel) or operations.OVERFLOW.get(op):
        return Advice(found.cure, why)
    if cause.dtype == "float16":
        return Advice(f"{_IN_FLOAT32}, use bfloat16, or scale the values down.", why)
    if cause.origin.phase == "backward" and op in operations.BACKWARD:  # near a pole
        return Advice(operations.BACKWARD[op].cure, why)
    return Advice("", why)


def _in_update(cause: Cause) -> Explanation:
    op = cause.origin.op
    subject = "the optimizer's step" if op == "step" else f"the update ({op})"
    if cause.dtype == "float16":
        what = "overflows" if cause.kind == "overflow" else "divides by 0"
        return Explanation(
            f"{subject} {what} in float16",
            "In float16, Adam's eps of 1e-8 is 0, and so is a small gradient's square. Keep the "
            "weights in float32 and use autocast, or use bfloat16, or set eps=1e-4.",
        )
    if cause.kind == "overflow":
        return Explanation(f"{subject} overflows {cause.dtype}", "")
    return Explanation(
        f"{subject} gives {_number(cause.value)} from finite gradients, in {cause.kernel}",
        "Check that the optimizer's eps is above 0 and its betas are below 1, and that its state "
        "was loaded for these parameters.",
    )


def _from_elsewhere(cause: Cause) -> Explanation:
    value, subject = _number(cause.value), _subject(cause.origin)
    if cause.is_from_loading:
        advice = operations.FORWARD.get(cause.origin.op or "")
        cure = advice.cure if advice else "Clamp its input, or drop such samples."
        what = f"{subject} gives {held(cause.value, cause.name)} as the data is loaded"
        return Explanation(what, cure)
    if cause.kind == "input":
        what = f"the input holds {held(cause.value, cause.name)}"
        cure = BAD_INPUT_CURE
        if math.isfinite(cause.value):
            where = cause.related and f"{_subject(cause.related)}{_at(cause.related, cause)}"
            what += f", which overflows in {where}" if where else ""
            cure = "It may be a placeholder for a missing value. Replace it, or drop such samples."
        if cause.is_discarded:
            cure = f"{_DROPPED} Replace it before its first use, as with `nan_to_num`."
        return Explanation(what, cure)
    if cause.kind == "state":
        return Explanation(
            f"{subject} reads {value} from {cause.name}, which held it before this step",
            "Look at what initialises, loads or last changed it. A tensor from `torch.empty` needs "
            "initial values, and a class weight of 1 / count is Inf for a class without samples.",
        )
    return Explanation(
        f"{subject} gets {value} that no operation of this step has computed",
        "It is a constant, or comes from Python, from NumPy or from before this step. Check where "
        "its arguments are made: a class weight of 1 / count is Inf for a class without samples.",
    )


def held(value: float, field: str | None) -> str:
    """Return text such as "NaN in field `image`". A bare tensor has no field."""
    return _number(value) + (f" in field `{field}`" if field else "")


def _subject(origin: Origin) -> str:
    name = origin.op or "an operation"
    return f"{name} (`{origin.module}`)" if origin.module else name


def _at(origin: Origin, cause: Cause) -> str:
    return f" at {origin.place}" if origin.place not in ("", cause.origin.place) else ""


def _values(cause: Cause) -> str:
    if cause.operands and not cause.is_elementwise:
        return f"values up to {_number(max(cause.operands, key=abs))}"
    # `square` runs as a power of 2.
    operands = cause.operands[:1] if cause.origin.op == "square" else cause.operands
    return " and ".join(map(_number, operands)) or "finite values"


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    text = rounded(value)
    # 1.0000002 is outside the domain of acos, and 1 is not.
    return rounded(value, 8) if text in ("1", "-1") else text
