"""A loss in which each prediction meets every target."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.findings import FindingType, Outcomes, check

if TYPE_CHECKING:
    from trainvet.loop.observers.losses.broadcasts import LossBroadcasts

LOSS_BROADCAST = FindingType(
    "loss-broadcast",
    "error",
    cause="Shapes such as (N, 1) and (N,) broadcast to (N, N) in a loss, so that each prediction "
    "meets every target, and the model learns their mean.",
    cure="Give both the same shape, with `squeeze` on one or `unsqueeze` on the other.",
    warning="the loss is written by hand, or is not trained on",
)
_OPERATIONS = {"add": "a sum", "sub": "a difference", "mul": "a product", "div": "a quotient"}


@check
def loss_broadcast(broadcasts: LossBroadcasts) -> Outcomes:
    trained = [found for found in broadcasts.found if found.is_trained_on]
    # The same model's output meets the same labels again in validation.
    for found in trained or broadcasts.found:
        first, second = found.shapes
        is_direct = found.op == found.loss
        subject = found.op if is_direct else _OPERATIONS.get(found.op, f"`{found.op}`")
        where = "" if is_direct else f" in {found.loss or 'the loss'}"
        yield LOSS_BROADCAST(
            f"{subject} broadcasts {first} against {second} to {found.result}, so{where} each "
            "prediction meets every target of the batch",
            severity="error" if found.loss and found.is_trained_on else "warning",
            step=found.step,
            origin=broadcasts.recorder.origin(found.site, "forward", found.op),
        )
