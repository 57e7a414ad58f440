"""Parameters that an optimizer steps and that never get a gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.loop.losses.detached_loss import cut_cure, cut_name
from trainvet.checks.loop.wording import unless_crashed
from trainvet.core.text import count
from trainvet.findings import FindingType, Outcomes, Phase, Severity, check

if TYPE_CHECKING:
    from trainvet.loop.observers.graphs.missing_gradients import Missing, MissingGradients

NO_GRADIENT = FindingType(
    "no-gradient",
    "warning",
    cause="Trainable parameters in an optimizer never get a gradient: their layer is not called, "
    "its result is not used, or the graph is cut behind it.",
    cure="Use them in the loss, or freeze them with requires_grad_(False).",
    error="the graph is cut for all that an optimizer holds",
    note="they run under no_grad, belong to a library's model, or may be chosen or used later",
)
_FREEZE = "If they are not meant to learn, freeze them with requires_grad_(False)."
_REASONS = {
    "checkpoint": (
        "none of the inputs of this reentrant checkpoint requires a gradient",
        "Pass use_reentrant=False to `checkpoint`. In transformers, that is "
        "gradient_checkpointing_kwargs={'use_reentrant': False}.",
    ),
    "rewrapped": (
        "this line uses a new nn.Parameter or Variable at each step, where the graph ends",
        "Make parameters in `__init__` only, and do not wrap a computed tensor.",
    ),
    "unused": (
        "the result of this line does not reach the loss",
        f"Check that the result is assigned and used, and not wrapped in a `Variable`. {_FREEZE}",
    ),
    "no_grad": ("this line runs under `torch.no_grad()`", _FREEZE),
    "never called": (
        "no forward pass has used {them}",
        f"Call the layer in `forward`, or remove it. {_FREEZE}",
    ),
}
_EXCUSES = {
    "library": "That is usual for a part of a library's model that this task does not need.",
    "chosen": "They may be chosen by the data, as experts and task heads are, and run later.",
    "template": "nn.TransformerEncoder and nn.TransformerDecoder train copies of this layer.",
    "branch": "They are used under a condition that may come true after these steps.",
    "later": "Their optimizer may start later.",
}


@check
def no_gradient(gradients: MissingGradients) -> Outcomes:
    recorder = gradients.recorder
    if recorder.backwards and not recorder.updates:
        yield NO_GRADIENT.skipped(unless_crashed(recorder, "no update was seen"))
    for missing in gradients.missing:
        reason, hint = _words(missing)
        names = recorder.parts.summary_of(missing.parameters)
        verb, them = ("gets", "it") if len(missing.parameters) == 1 else ("get", "them")
        what = "only gradients of 0" if missing.cut and missing.cut.is_flat else "no gradient"
        phase: Phase = "update" if missing.site == missing.update.site else "forward"
        yield NO_GRADIENT(
            f"{names} {verb} {what} in {count(missing.steps, 'step')}: {reason.format(them=them)}",
            severity=_severity(missing),
            hint=f"{_EXCUSES[missing.excuse]} {_FREEZE}" if missing.excuse else hint,
            step=missing.update.step,
            origin=recorder.origin(missing.site, phase, missing.cut.how if missing.cut else None),
        )


def _words(missing: Missing) -> tuple[str, str]:
    """Return the reason and the hint."""
    if (cut := missing.cut) is None:
        return _REASONS[missing.cause]
    if missing.cause == "taken":
        return (
            f"{cut_name(cut)} takes the result out of the graph before any loss has used it",
            f"Compute the loss from the tensor itself, with torch's operations. {_FREEZE}",
        )
    cure = cut_cure(cut, f"Keep the tensor attached on its way to the loss. {_FREEZE}")
    return f"{cut_name(cut)} cuts the graph on the way to the loss", cure


def _severity(missing: Missing) -> Severity:
    may_run_later = missing.cause == "never called" and missing.steps < 2
    if missing.excuse or missing.cause == "no_grad" or may_run_later:
        return "note"
    return "error" if missing.is_all else "warning"
