"""A loss function that is given something other than it takes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.loop.wording import at_line, in_layer
from trainvet.core.text import rounded
from trainvet.findings import FindingType, Outcomes, check

if TYPE_CHECKING:
    from trainvet.loop.observers.losses.inputs import LossInputs, WrongInput
    from trainvet.loop.recording.recorder import Recorder

LOSS_INPUT = FindingType(
    "loss-input",
    "error",
    cause="A loss is given probabilities where it takes logits, logits where it takes "
    "log-probabilities, a softmax over an axis other than the classes, a single class, or its "
    "arguments swapped.",
    cure="Give the loss what its documentation asks for.",
    warning="the loss is written by hand, or is not trained on",
)
_BY_HAND = ("log_softmax", "logsumexp")
_LOG_LOSSES = ("nll_loss", "kl_div", "ctc_loss")
_ONE_SCORE_CURE = (
    "Give the model one output for each class. With a single output, pass its logit to "
    "binary_cross_entropy_with_logits, or use mse_loss for regression."
)


@check
def loss_input(inputs: LossInputs) -> Outcomes:
    recorder, told = inputs.recorder, set()
    for found in inputs.wrong_inputs:
        # The same model meets the same loss again in validation.
        cause = found.activation.source if found.activation else (found.fault, found.loss)
        if cause in told and (found.activation or not found.is_trained_on):
            continue
        told.add(cause)
        message, hint = _words(found, _source(recorder, found))
        yield LOSS_INPUT(
            message,
            severity="error" if found.is_trained_on and found.loss not in _BY_HAND else "warning",
            hint=hint,
            step=found.step,
            origin=recorder.origin(found.site, "forward", found.loss),
        )


def _source(recorder: Recorder, found: WrongInput) -> str:
    if found.activation is None:
        return "a softmax"
    name, site = found.activation.name, found.activation.site
    return f"the {name}{in_layer(recorder, site)}{at_line(recorder, site, found.site)}"


def _words(found: WrongInput, source: str) -> tuple[str, str]:
    """Return the message and the hint."""
    loss, span = found.loss, f"values from {rounded(found.low)} to {rounded(found.high)}"
    name = found.activation.name if found.activation else "softmax"
    match found.fault:
        case "probabilities" if loss in _LOG_LOSSES:
            return (
                f"{loss} takes log-probabilities, and is given probabilities from {source}",
                f"Use log_softmax in place of the {name}.",
            )
        case "probabilities":
            return (
                f"{loss} takes logits, and is given probabilities from {source}, which it "
                "squashes a second time",
                f"Give the loss the logits, and apply the {name} only where you need predictions.",
            )
        case "twice":
            return (
                f"the probabilities from {source} are squashed a second time on their way to the "
                "loss, as if they were logits",
                f"Remove that {name}, and pass the logits on.",
            )
        case "logits":
            other = ", or use cross_entropy" if loss == "nll_loss" else ""
            return (
                f"{loss} takes log-probabilities, which are at most 0, and is given {span}",
                f"Apply log_softmax to the logits first{other}.",
            )
        case "target":
            return (
                f"the target of {loss} has {span}, which do not fit its `log_target`",
                "Give it probabilities, or log-probabilities with log_target=True.",
            )
        case "axis":
            return (
                f"{source} runs over the samples or another axis, and not over the classes of the "
                f"{found.shape} input of {loss}",
                _ONE_SCORE_CURE
                if found.shape[1:] in ((), (1,))
                else f"Set the {name}'s `dim` to the class axis, and move that axis with permute, "
                "not with view.",
            )
        case "single class":
            return (
                f"{loss} is given a single class for each sample, and {source} makes 1 of any "
                "single value, so nothing is learnt",
                _ONE_SCORE_CURE,
            )
        case "no classes":
            return (
                f"{loss} is given one score for each of {found.shape[0]} samples, and takes "
                "the samples for the classes of a single one",
                _ONE_SCORE_CURE,
            )
        case "swapped":
            return (
                f"{loss} is given labels as its input, and the model's output as its target",
                "Swap the two arguments.",
            )
