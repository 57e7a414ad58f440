"""A model that predicts the next token, and can see it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.loop.wording import in_layer
from trainvet.findings import Finding, FindingType, Outcomes, check

if TYPE_CHECKING:
    from trainvet.loop.observers.probed_models import Probed, ProbedModels
    from trainvet.loop.probes.causality import Leak
    from trainvet.loop.recording.recorder import Recorder

FUTURE_LEAK = FindingType(
    "future-leak",
    "warning",
    cause="A model that is trained to predict the next token or step can see it in its input.",
    cure="Let each position see only itself and earlier ones, and shift the targets by one.",
    note="the targets are the input of a model that reads all of it, as an autoencoder does",
)
_EFFECT = "The loss will fall, but the model learns to copy, and cannot generate."
_CURES = {
    "attention": "Mask the later keys: pass is_causal=True to scaled_dot_product_attention, or "
    "`torch.ones(T, T).triu(1).bool()` as the mask of an nn.Transformer layer. If there is a mask, "
    "check its diagonal and its sign: True hides a key in the layers, and shows it in "
    "the function. A mask of floats is added, so it needs -inf, and before the softmax.",
    "recurrent": "Set bidirectional=False, and do not reverse the sequence.",
    "convolution": "Set padding=0, and pad on the left only, by (kernel_size - 1) * dilation.",
    "norm": "Its statistics span all steps. Normalise each step alone, as LayerNorm does.",
    "softmax": "Set its `dim` to the axis of the keys or classes, which is usually -1.",
    "reduction": "It spans all steps. Use the steps so far, as `cumsum` does, or check its `dim`.",
    "reshape": "It moves values between positions. Swap axes with `transpose` or `permute`.",
    "other": "Let each position use only itself and earlier ones.",
    "unshifted": "Shift the targets: compare `logits[:, :-1]` with `tokens[:, 1:]`.",
    "autoencoder": "That is right for an autoencoder. To predict the next token, shift the targets "
    "by one and hide the later positions.",
}


@check
def future_leak(models: ProbedModels) -> Outcomes:
    for probed in models.probed.values():
        if probed.leak and not models.is_told(probed.leak.site, probed.leak.op):
            yield _describe(models.recorder, probed, probed.leak)
        elif probed.leak_error:
            yield FUTURE_LEAK.skipped(models.about(probed, probed.leak_error))


def _describe(recorder: Recorder, probed: Probed, leak: Leak) -> Finding:
    origin = recorder.origin(leak.site, "forward", leak.op)
    if leak.kind in ("unshifted", "autoencoder"):
        message = (
            "the targets of the loss are the model's input, unshifted: "
            "each position is asked for the token that it was given"
        )
    else:
        within = in_layer(recorder, leak.site)
        message = (
            f"the model is trained to predict the next step, but position {leak.position} depends "
            f"on the input from position {leak.later} on, first at `{leak.op}`{within}"
        )
    may_be_meant = leak.kind == "autoencoder"
    return FUTURE_LEAK(
        message,
        severity="note" if may_be_meant else "warning",
        hint=_CURES[leak.kind] if may_be_meant else f"{_CURES[leak.kind]} {_EFFECT}",
        step=probed.step,
        origin=origin,
    )
