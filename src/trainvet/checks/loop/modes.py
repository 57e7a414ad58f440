"""Models that validate in train mode, or train in eval mode."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trainvet.checks.loop.wording import unless_crashed
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.text import listing
from trainvet.findings import FindingType, Outcomes, check
from trainvet.loop.watching.late.facts import TrainedInEvalMode, ValidatedInTrainMode

if TYPE_CHECKING:
    from trainvet.loop.observers.validation import ModelCalls, Validation
    from trainvet.loop.recording.recorder import Recorder

WRONG_MODE = FindingType(
    "wrong-mode",
    "warning",
    cause="A model with dropout or BatchNorm validates in train mode, goes on training in eval "
    "mode, or drops values in eval mode too.",
    cure="Call `model.eval()` before validation, and `model.train()` after it.",
    note="it trains in eval mode from the start, or the script has just set that mode",
)


@check
def validation_in_train_mode(validation: Validation) -> Outcomes:
    recorder = validation.recorder
    calls = [c for c in validation.evaluations if c.is_in_train_mode and _is_judged(c, recorder)]
    if call := next((call for call in calls if call.training_layers), None):
        layers = [layer for c in calls if c.step == call.step for layer in c.training_layers]
        norms = [getattr(layer, "running_mean", None) is not None for layer in layers]
        origin = recorder.origin(call.site._replace(module=call.module), "forward")
        named = recorder.parts.classes_by_name(layers)
        yield from validated_in_train_mode(ValidatedInTrainMode(call.step, origin, named, norms))


@check
def validated_in_train_mode(fact: ValidatedInTrainMode) -> Outcomes:
    effects = [] if all(fact.keep_statistics) else ["dropout is on"]
    if any(fact.keep_statistics):
        effects.append("BatchNorm uses and keeps the statistics of its batches")
    yield WRONG_MODE(
        f"the validation at step {fact.step:,} runs in train mode, so {' and '.join(effects)}: "
        + _names(fact.layers),
        severity="warning" if fact.is_left_over else "note",
        hint="Call `model.eval()` before it, and `model.train()` after it."
        if fact.is_left_over
        else "Unless that is meant, as for MC dropout, call `model.eval()` before it.",
        step=fact.step,
        origin=fact.origin,
    )


def _is_judged(call: ModelCalls, recorder: Recorder) -> bool:
    """Whether it is a real validation: no GAN's samples, BatchNorm update or MC dropout."""
    batches = sum(pass_.batches for pass_ in call.passes)
    if batches and call.count >= 2 * batches:
        return False
    trained = [pass_.loader.dataset for pass_ in recorder.passes if pass_.is_training]
    is_held_out = not any(p.loader.dataset is data for p in call.passes for data in trained)
    is_named = call.is_named_validation and len(recorder.parts.stepped) <= 1
    return call.has_loss or call.has_score or is_named or (is_held_out and batches > 1)


@check
def training_in_eval_mode(validation: Validation) -> Outcomes:
    recorder, evaluations = validation.recorder, validation.evaluations
    if evaluations and evaluations[0].step == recorder.step and not recorder.has_ended:
        yield WRONG_MODE.skipped(
            unless_crashed(recorder, "no update after the validation was reached")
        )
    by_module: dict[Any, list[ModelCalls]] = {}
    is_evaluation = set(evaluations).__contains__
    for call in validation.calls:
        if call.has_grad and not is_evaluation(call):
            by_module.setdefault(call.module, []).append(call)
    found: list[tuple[ModelCalls, list[Any], bool]] = []
    for module, calls in by_module.items():
        in_training = [call for call in calls if call.is_in_train_mode or call.training_layers]
        last = max((call.step for call in in_training), default=-1)
        later = [call for call in calls if last < call.step < recorder.step]
        layers = [layer for call in in_training for layer in call.training_layers]
        layers = layers if in_training else validation.layers_with_modes(module)
        if later and layers and recorder.is_updated(module, later[0].step):
            found.append((later[0], layers, any(c.step <= later[0].step for c in evaluations)))
    if found:
        first, _, was_validated = min(found, key=lambda entry: entry[0].step)
        layers = [layer for _, of_one, _ in found for layer in of_one]
        origin = recorder.origin(first.site._replace(module=first.module), "forward")
        named = recorder.parts.classes_by_name(layers)
        yield from trained_in_eval_mode(TrainedInEvalMode(first.step, origin, named, was_validated))


@check
def trained_in_eval_mode(fact: TrainedInEvalMode) -> Outcomes:
    end = "on" if fact.until is None else f"until step {fact.until:,}"
    yield WRONG_MODE(
        f"from step {fact.step:,} {end}, the model trains in eval mode, so these layers act as in "
        f"validation: {_names(fact.layers)}",
        severity="warning" if fact.is_left_over else "note",
        hint="Call `model.train()` after each validation."
        if fact.is_left_over
        else "Unless that is meant, call `model.train()`. from_pretrained gives eval mode.",
        step=fact.step,
        origin=fact.origin,
    )


@check
def dropout_in_eval_mode(validation: Validation) -> Outcomes:
    recorder = validation.recorder
    if not validation.evaluations:
        yield WRONG_MODE.skipped(unless_crashed(recorder, "no validation was reached"))
    for site, (op, step) in validation.ignoring_mode.items():
        origin = recorder.origin(site, "forward", op)
        is_attention = op == "scaled_dot_product_attention"
        yield WRONG_MODE(
            f"{op} in {origin.module or 'the model'} acts as in training, although the model is "
            "in eval mode",
            hint="Pass `dropout_p=p if self.training else 0.0`."
            if is_attention
            else "Pass `training=self.training`, or use a layer that is built in `__init__`.",
            step=step,
            origin=origin,
        )


def _names(layers: dict[str, str]) -> str:
    return f"{summarize_names(list(layers))} ({listing(list(dict.fromkeys(layers.values())), 3)})"
