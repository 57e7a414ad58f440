"""A model in which one sample's output depends on another sample."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.loop.wording import in_layer, unless_crashed
from trainvet.findings import Finding, FindingType, Outcomes, check

if TYPE_CHECKING:
    from trainvet.loop.observers.probed_models import Probed, ProbedModels
    from trainvet.loop.probes.mixing import Mixing
    from trainvet.loop.probes.mixing_causes import MixingCause
    from trainvet.loop.recording.recorder import Recorder

BATCH_MIXING = FindingType(
    "batch-mixing",
    "warning",
    cause="One sample's output depends on another sample of its batch, or lands in another's row.",
    cure="Swap axes with transpose or permute, set batch_first, and check each `dim`.",
    note="the operation is one that may be meant, such as a mean over the batch",
)
_CURES = {
    "reshape": "`{op}` keeps the order of the values. Swap axes with `transpose` or `permute`, "
    "and flatten with `x.flatten(1)`, which keeps the batch axis.",
    "index": "Index the time axis: `x[:, -1]` is the last step of a batch-first tensor.",
    "softmax": "Set its `dim` to the axis of the classes or steps, and not to that of the samples.",
    "norm": "Normalise over the features alone, which is usually dim=-1.",
    "broadcast": "Give both the same shape, with `squeeze(-1)` or `unsqueeze(-1)`.",
    "other": "If that is not meant, check the operation's axes. If it is, a prediction will depend "
    "on the rest of its batch in evaluation too, unless this is for training only.",
}


@check
def batch_mixing(models: ProbedModels) -> Outcomes:
    for probed in models.probed.values():
        if (mixing := probed.mixing) and not models.is_told(mixing.cause.site, mixing.cause.op):
            yield _describe(models.recorder, probed, mixing)
        elif probed.mixing_error:
            yield BATCH_MIXING.skipped(models.about(probed, probed.mixing_error))
    if not models.probed:
        yield BATCH_MIXING.skipped(
            unless_crashed(models.recorder, "no plain call of a trained module was seen")
        )


def _describe(recorder: Recorder, probed: Probed, mixing: Mixing) -> Finding:
    cause = mixing.cause
    origin = recorder.origin(cause.site, "forward", cause.op)
    effect = "the samples of a batch are mixed"
    if mixing.example:
        effect = "sample {}'s output depends on sample {}".format(*mixing.example)
    within = in_layer(recorder, cause.site)
    cut = f" (in a run on {mixing.cut_to} of the samples)" if mixing.cut_to else ""
    return BATCH_MIXING(
        f"{effect}, first at {_operation(cause, within)}{cut}",
        severity="warning" if cause.is_accident else "note",
        hint=_layer_cure(cause)
        if cause.kind == "layer"
        else _CURES[cause.kind].format(op=cause.op),
        step=probed.step,
        origin=origin,
    )


def _operation(cause: MixingCause, within: str) -> str:
    given, *others, made = cause.shapes
    match cause.kind:
        case "reshape":
            return f"`{cause.op}`{within}, which turns {given} into {made} across the batch axis"
        case "layer":
            layer = type(cause.site.module).__name__
            return f"the {layer}{within}, which takes the batch axis of {given} for time"
        case "index":
            return f"an index{within}, which picks one sample of {given}"
        case "broadcast":
            return f"`{cause.op}`{within}, which broadcasts {given} and {others[0]} to {made}"
        case "softmax" | "norm":
            return f"`{cause.op}`{within}, which runs over the batch axis of {given}"
    return f"`{cause.op}`{within}"


def _layer_cure(cause: MixingCause) -> str:
    if len(cause.shapes[0]) == 2:
        return "It takes a 2-D input for one sequence. Give it a time axis, with batch_first=True."
    if getattr(cause.site.module, "batch_first", False):
        return "It has batch_first=True, and needs (batch, time, features). Transpose its input."
    is_recurrent = hasattr(cause.site.module, "hidden_size")
    around = "" if is_recurrent else " or to the Transformer layer around it"
    return f"Pass batch_first=True to it{around}, or transpose its input."
