"""Parameters that get gradients and do not move."""

from __future__ import annotations

import linecache
import re
from typing import TYPE_CHECKING, Any

from trainvet.checks.loop.losses.no_gradient import NO_GRADIENT
from trainvet.checks.loop.wording import unless_crashed
from trainvet.core.text import count, rounded
from trainvet.findings import FindingType, Outcomes, Skipped, check
from trainvet.loop.watching.late.facts import NeverStepped

if TYPE_CHECKING:
    from trainvet.loop.events import Update
    from trainvet.loop.observers.updates.movement import Moved, Movement
    from trainvet.loop.recording.recorder import Recorder

NO_UPDATE = FindingType(
    "no-update",
    "error",
    cause="Parameters get gradients and do not move: `step` is never called, the learning rate is "
    "0, or the updates are lost to rounding.",
    cure="Call `optimizer.step()` after the backward pass.",
    warning="some values do move, or the step may still come",
    note="other parameter groups learn, so a rate of 0 may be meant",
)
_MIN_UPDATES = 8  # of other optimizers, before one counts as never stepped
_MIN_SHARE_MOVED = 0.5


@check
def never_stepped(movement: Movement) -> Outcomes:
    recorder = movement.recorder
    if not recorder.backwards or (recorder.has_crashed and len(recorder.backwards) < 2):
        return
    backward, idle = recorder.backwards[0], []
    for optimizer in recorder.parts.optimizers:
        moved = _moved_in(optimizer.param_groups, movement)
        is_still = bool(moved) and not any(entry.share for entry in moved)
        if is_still and id(optimizer) not in recorder.parts.stepped:
            idle.append((recorder.parts.name_of(optimizer), moved))
    if not (recorder.updates or recorder.parts.optimizers) and movement.moved:
        idle.append(("an optimizer", list(movement.moved.values())))
    if not (recorder.updates or idle or recorder.has_crashed):
        yield Skipped("updates", "no optimizer step was seen outside the backward pass")
    for name, moved in idle:
        if 0 < len(recorder.updates) < _MIN_UPDATES or recorder.has_crashed:
            reason = f"{name} was not stepped, but the run was too short to tell"
            yield NO_UPDATE.skipped(unless_crashed(recorder, reason))
            continue
        if recorder.updates and _has_a_step(name, backward.site.file):  # as a GAN's generator
            yield NO_UPDATE.skipped(f"{name} was not stepped yet, but its step may come later")
            continue
        is_certain = not recorder.updates and any(b.is_discarded for b in recorder.backwards)
        is_certain |= not recorder.updates and recorder.has_ended
        yield NO_UPDATE(
            f"{name} is never stepped in {count(len(recorder.backwards), 'backward pass')}, so "
            f"{_names(recorder, moved)} get gradients and do not move",
            severity="error" if is_certain else "warning",
            hint=f"Call `{name}.step()` after the backward pass."
            if recorder.parts.optimizers
            else "Build an optimizer, and call its `step()` after the backward pass.",
            origin=recorder.origin(backward.site, "backward", "backward"),
        )


@check
def never_stepped_while_watched(fact: NeverStepped) -> Outcomes:
    message = f"no optimizer is stepped in {count(fact.backwards, 'backward pass')}"
    yield NO_UPDATE(message, severity="warning", origin=fact.origin)


def _has_a_step(name: str, file: str) -> bool:
    call = re.compile(rf"[^#]*\b({re.escape(name)}\.step\(|step\({re.escape(name)}\b)")
    return any(map(call.match, linecache.getlines(file)))


@check
def stepped_without_backward(movement: Movement) -> Outcomes:
    recorder = movement.recorder
    if recorder.backwards or any(update.parameters for update in recorder.updates):
        return
    # An optimizer of the script's own may need no gradients.
    steps = [u for u in recorder.updates if type(u.optimizer).__module__.startswith("torch.optim")]
    if len(steps) > (1 if recorder.has_crashed else 0):
        yield NO_GRADIENT(
            f"{recorder.parts.name_of(steps[0].optimizer)} makes {count(len(steps), 'step')} "
            "without any backward pass, so no parameter has a gradient and none moves",
            severity="error",
            hint="Call `loss.backward()` before the step.",
            step=steps[0].step,
            origin=recorder.origin(steps[0].site, "update", "step"),
        )


@check
def stepped_in_vain(movement: Movement) -> Outcomes:
    recorder = movement.recorder
    for optimizer in recorder.parts.stepped.values():
        own = (update for update in recorder.updates if update.optimizer is optimizer)
        updates = [update for update in own if update.gradient_norm and not update.is_skipped]
        if not updates:
            continue
        at_zero: list[dict[str, Any]] = []
        others: list[dict[str, Any]] = []
        for index, group in enumerate(optimizer.param_groups):
            is_zero = {lr for update in updates for lr in update.lrs[index : index + 1]} == {0}
            (at_zero if is_zero else others).append(group)
        still = [entry for entry in _moved_in(at_zero, movement) if not entry.share]
        moved = _moved_in(others, movement)
        if still:
            yield from _zero_rate(recorder, updates, still, has_others=bool(moved))
        if moved:
            yield from _lost_to_rounding(recorder, updates, moved)


def _zero_rate(
    recorder: Recorder, updates: list[Update], still: list[Moved], has_others: bool
) -> Outcomes:
    optimizer = updates[0].optimizer
    epochs = {batch.of for update in updates for b in update.applied for batch in b.batches}
    # A warm-up from 0 may be stepped by the epoch, and may be written by hand.
    if not recorder.has_ended and (len(updates) < 3 or len(epochs) == 1):
        yield NO_UPDATE.skipped("the learning rate was 0 so far, as at the start of a warm-up")
        return
    has_scheduler = bool(recorder.parts.schedulers_of(optimizer))
    yield NO_UPDATE(
        f"the learning rate is 0 for {count(len(updates), 'step')}, so "
        f"{_names(recorder, still)} get gradients and do not move",
        severity="note" if has_others else "error",
        hint="Check what the scheduler gives, and that it is stepped."
        if has_scheduler
        else "Give them a rate above 0, or freeze them with requires_grad_(False).",
        step=updates[0].step,
        origin=recorder.origin(updates[0].site, "update", "step"),
    )


def _lost_to_rounding(recorder: Recorder, updates: list[Update], moved: list[Moved]) -> Outcomes:
    halves = [entry for entry in moved if entry.is_half_precision]
    judged = halves or [entry for entry in moved if not entry.is_new_bias] or moved
    values = sum(entry.parameter.numel() for entry in judged)
    share = sum(entry.share * entry.parameter.numel() for entry in judged) / values
    if share >= _MIN_SHARE_MOVED if halves else share > 0:
        return
    rates = [update.lr or 0.0 for update in updates]
    if len(updates) < 2 or rates[-1] > max(rates[0], 0.99 * max(rates)):
        yield NO_UPDATE.skipped("the weights hardly moved, but the learning rate may still rise")
        return
    dtype = str(judged[0].parameter.dtype).removeprefix("torch.")
    amount = f"{1 - share:.0%} of the {dtype} weights" if share else "the weights"
    message = (
        f"{amount} get gradients and have not moved after {count(len(updates), 'step')} at a "
        f"learning rate of {rounded(max(rates))}"
    )
    yield NO_UPDATE(
        f"{message}: their updates are lost to rounding" if halves else message,
        severity="warning" if share else "error",
        hint="Keep the weights in float32 and use torch.autocast, or use an optimizer with "
        "stochastic rounding."
        if halves
        else "The learning rate or the clipping limit is too small.",
        step=updates[0].step,
        origin=recorder.origin(updates[0].site, "update", "step"),
    )


def _moved_in(groups: list[dict[str, Any]], movement: Movement) -> list[Moved]:
    found = (movement.moved.get(id(p)) for group in groups for p in group["params"])
    return [entry for entry in found if entry is not None]


def _names(recorder: Recorder, moved: list[Moved]) -> str:
    return recorder.parts.summary_of([entry.parameter for entry in moved])
