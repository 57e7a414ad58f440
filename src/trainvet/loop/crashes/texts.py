"""Strings are used as a tensor."""

from torch import Tensor

from trainvet.loop.crashes.context import Scene
from trainvet.loop.tensors import is_text
from trainvet.user_code.usual_causes import Cause


def text_as_tensor(scene: Scene) -> Cause | None:
    error = scene.error
    if isinstance(error, AttributeError) and hasattr(Tensor, error.name or ""):
        used = [error.obj]
    else:
        used = list(op.args) if (op := scene.op) and op.is_loss else []
    for value in filter(is_text, used):
        if field := scene.field_like(value):
            return Cause(
                f"This is {field}, which holds strings, and those are not collated into a tensor",
                "If they are labels, return the index of each class from the dataset. Otherwise "
                "tokenize the field, or leave it out here.",
            )
    return None
