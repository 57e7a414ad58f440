"""Strings are used as a tensor."""

from torch import Tensor

from trainvet.loop.crashes.context import CrashContext
from trainvet.loop.tensors import is_text
from trainvet.user_code.usual_causes import Cause


def text_as_tensor(crash: CrashContext) -> Cause | None:
    error = crash.error
    if isinstance(error, AttributeError) and hasattr(Tensor, error.name or ""):
        used = [error.obj]
    else:
        used = list(op.args) if (op := crash.op) and op.is_loss else []
    for value in filter(is_text, used):
        if field := crash.field_like(value):
            return Cause(
                f"This is {field}, which holds strings, and those are not collated into a tensor",
                "If they are labels, return the index of each class from the dataset. Otherwise "
                "tokenize the field, or leave it out here.",
            )
    return None
