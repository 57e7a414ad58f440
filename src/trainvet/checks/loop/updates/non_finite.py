"""Steps that are not finite, and those that a GradScaler skips."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING

from trainvet.checks.loop.incidents import symptoms
from trainvet.checks.loop.incidents.symptoms import NON_FINITE_STEP
from trainvet.core.text import count, rounded
from trainvet.findings import FindingType, Outcomes, Severity, check
from trainvet.loop.watching.late.facts import SkippedRun

if TYPE_CHECKING:
    from trainvet.loop.events import Update
    from trainvet.loop.observers.updates.non_finite import NonFinite

_CAUSES = "Look for a logarithm, root or division at 0, or for NaN or Inf in the data."
SKIPPED_STEPS = FindingType(
    "skipped-steps",
    "error",
    cause="A GradScaler skips step after step, and a lower scale does not help.",
    cure="Compute that part in float32, under `torch.autocast(..., enabled=False)`, or use "
    "bfloat16. If it is NaN in float32 too, the scaler only hides it.",
    warning="under `watch`, training goes on after them",
    note="every step was skipped, but the scale may still be finding its level",
)
_BUILD_IT_ONCE = "Build the GradScaler once, outside the loop, so that its scale can fall."
_MIN_SKIPS = 3
_HARMLESS_SCALE = 2**24  # without float16, a scale up to this makes no sound gradient overflow


def _skipped_at_the_end(found: NonFinite) -> list[Update]:
    updates = found.recorder.updates
    optimizer = next((u.optimizer for u in reversed(updates) if u.is_skipped), None)
    own = (update for update in reversed(updates) if update.optimizer is optimizer)
    return list(takewhile(lambda update: update.is_skipped, own))[::-1]


def _never_recovers(found: NonFinite) -> bool:
    """Whether the skips go on although the scale is low enough, or does not fall."""
    backwards = [update.applied[-1] for update in _skipped_at_the_end(found) if update.applied]
    if len(backwards) < _MIN_SKIPS:
        return False
    lowest = 1 if found.may_use_float16 else _HARMLESS_SCALE
    is_stuck = backwards[-1].scale <= lowest or backwards[-1].scale >= backwards[0].scale
    return is_stuck or sum(backward.has_bad_loss for backward in backwards) >= _MIN_SKIPS


@check
def skipped_steps(found: NonFinite) -> Outcomes:
    recorder, skipped = found.recorder, _skipped_at_the_end(found)
    never_recovers = _never_recovers(found)
    if not (never_recovers or (skipped and len(skipped) == len(recorder.updates))):
        return
    scales = [backward.scale for update in skipped for backward in update.applied] or [1.0]
    message = _skips(len(skipped), skipped[0].step, scales[0], scales[-1])
    origin, hint = recorder.origin(skipped[0].site, "update", "step"), None
    if not never_recovers:
        hint = "A new scaler may skip its first steps. Run more with --steps to see them end."
    elif any(backward.has_bad_loss for backward in skipped[-1].applied):
        origin = recorder.origin(found.output or skipped[-1].applied[-1].site, "forward")
        module = f"module {origin.module}" if origin.module else "the model"
        where = f"the output of {module}" if found.output else "the loss"
        message += f": {where} is not finite"
    elif scales[-1] >= scales[0] > 1:
        hint = _BUILD_IT_ONCE
    elif found.gradients:
        bad = set(map(id, list(found.gradients.values())[-1]))
        last = next((p for p in reversed(recorder.parts.parameters) if id(p) in bad), None)
        if last is not None:
            name = recorder.parts.parameter_name(last)
            message += f": the loss is finite, and the gradients overflow from {name} backwards"
    if not (hint or found.may_use_float16):
        hint = f"Nothing runs in float16, so the scaler only hides this. {_CAUSES}"
    severity: Severity = "error" if never_recovers else "note"
    yield SKIPPED_STEPS(message, severity=severity, hint=hint, step=skipped[0].step, origin=origin)


def _skips(steps: int, first: int, first_scale: float, last_scale: float) -> str:
    return (
        f"the scaler skips {count(steps, 'step')} in a row from step {first:,}, as its scale goes "
        f"from {rounded(first_scale)} to {rounded(last_scale)}"
    )


@check
def skipped_run(skips: SkippedRun) -> Outcomes:
    message = _skips(skips.count, skips.step, skips.first_scale, skips.last_scale)
    severity: Severity = "error"
    hint = None
    if skips.has_ended:
        message, severity = f"{message}. Then training goes on", "warning"
    elif skips.last_scale >= skips.first_scale:
        hint = _BUILD_IT_ONCE
    elif skips.is_at_start and skips.last_scale > 1:
        severity, hint = "note", "A new scaler may skip its first steps. Train for longer."
    yield SKIPPED_STEPS(message, severity=severity, hint=hint, step=skips.step, origin=skips.origin)


@check
def non_finite_step(found: NonFinite) -> Outcomes:
    """Only the first is told, since all after it follow from it."""
    recorder = found.recorder
    if _never_recovers(found):
        return
    last_step = found.weights[0].step if found.weights else recorder.step
    for backward in takewhile(lambda backward: backward.step <= last_step, recorder.backwards):
        is_applied = backward.applied_at is not None
        is_harmless = not is_applied or recorder.updates[backward.applied_at or 0].is_skipped
        if backward.has_bad_loss:
            message = symptoms.bad_loss(backward.step, backward.loss)
            origin = recorder.origin(backward.site, "forward")
        elif backward in found.gradients and found.weights and not is_harmless:
            names = recorder.parts.summary_of(found.gradients[backward])
            message = symptoms.bad_gradients(backward.step, names)
            origin = recorder.origin(backward.site, "backward")
        else:
            continue
        severity: Severity = "warning" if is_harmless and recorder.updates else "error"
        yield NON_FINITE_STEP(message, severity=severity, step=backward.step, origin=origin)
        return
    if found.weights:
        update, parameters = found.weights
        yield NON_FINITE_STEP(
            symptoms.bad_update(update.step, recorder.parts.summary_of(parameters)),
            hint=symptoms.UPDATE_CURE,
            step=update.step,
            origin=recorder.origin(update.site, "update", "step"),
        )


@check
def spoilt_buffers(found: NonFinite) -> Outcomes:
    """With NaN weights, the buffers are only a consequence."""
    if found.buffers is None or (found.weights and found.weights[0].step <= found.buffers[0].step):
        return
    recorder, (update, buffers, has_nan) = found.recorder, found.buffers
    modules = (module for model in recorder.parts.models for module in model.modules())
    order = {module: number for number, module in enumerate(modules)}
    buffers = sorted(buffers, key=lambda entry: order.get(entry[0], 0))
    names = [recorder.parts.buffer_name(*buffer) for buffer in buffers]
    origin = recorder.origin(update.site._replace(module=buffers[0][0]), "update")
    yield symptoms.bad_buffers(update.step, names, has_nan, update.is_skipped, origin=origin)
