"""Clipping that comes at the wrong moment."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.core.text import rounded
from trainvet.findings import FindingType, Outcomes, Severity, check

if TYPE_CHECKING:
    from trainvet.loop.observers.updates.gradient_use import GradientUse

CLIP_ORDER = FindingType(
    "clip-order",
    "warning",
    cause="Gradients are clipped while a GradScaler's factor is still in them, before the backward "
    "pass, after the step, or for no parameters.",
    cure="Clip after `backward()` and before `step()`.",
    note="each part of an accumulation is clipped",
)


@check
def clip_order(use: GradientUse) -> Outcomes:
    recorder = use.recorder
    in_time = {site for site, clipped in use.clips if clipped == "fresh"}
    told = set()
    # One line is told once, and the scale matters most.
    for (site, clipped), clip in sorted(use.clips.items(), key=lambda i: i[0][1] != "scaled"):
        hint = None
        severity: Severity = "warning"
        if site in told:
            continue
        if clipped == "scaled":
            message = (
                f"the gradients are clipped to {rounded(clip.limit)} while they are still scaled "
                f"by {rounded(clip.scale)}, so the real limit is {rounded(clip.limit / clip.scale)}"
            )
            hint = "Call `scaler.unscale_(optimizer)` before clipping."
        elif clipped == "partial":
            message = "the gradients are clipped while later backward passes still add to them"
            hint = "Clip once for each step, after its last backward pass."
            severity = "note" if site in in_time else "warning"
        elif site in in_time:
            continue
        elif clipped == "no parameters":
            message = "nothing is clipped, since it is given no parameters"
            hint = "A generator such as `model.parameters()` can be read only once. Call it again."
        elif not any(id(p) in recorder.gradients.ever for p in clip.parameters):
            continue
        elif clipped == "already applied":
            message = "the gradients are clipped after the step has applied them, to no effect"
        else:
            message = "the gradients are clipped before the backward pass makes them, to no effect"
        told.add(site)
        origin = recorder.origin(site, "update", clip.function)
        yield CLIP_ORDER(message, severity=severity, hint=hint, step=clip.step, origin=origin)
