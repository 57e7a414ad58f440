"""Gradients that are applied twice, or never."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.loop.wording import unless_crashed
from trainvet.core.text import count
from trainvet.findings import FindingType, Outcomes, check
from trainvet.loop.watching.late.facts import StaleStep

if TYPE_CHECKING:
    from trainvet.loop.events import Backward, Update
    from trainvet.loop.observers.updates.gradient_use import GradientUse

STALE_GRADIENTS = FindingType(
    "stale-gradients",
    "error",
    cause="A backward pass adds to gradients that an earlier step has applied.",
    cure="Call `optimizer.zero_grad()` between each step and the next backward pass, on every "
    "branch.",
    warning="the leftover comes from the loss of another optimizer",
)
DISCARDED_GRADIENTS = FindingType(
    "discarded-gradients",
    "error",
    cause="The gradients of a backward pass are cleared before any step has applied them.",
    cure="Call `zero_grad()` once for each step: after it, or before the first backward pass "
    "that it applies.",
    warning="they come from another line than those that are applied",
)


@check
def stale_gradients(use: GradientUse) -> Outcomes:
    recorder, told = use.recorder, set()
    if len(recorder.updates) < 2:
        yield STALE_GRADIENTS.skipped(unless_crashed(recorder, "it takes two updates"))
    for update in recorder.updates:
        if id(update.optimizer) in told:
            continue
        origin = recorder.origin(update.site, "update", "step")
        name = recorder.parts.name_of(update.optimizer)
        if update.stale:
            told.add(id(update.optimizer))
            message = _adds_to(update.step, update.stale_from)
            if len(update.stale) < len(update.parameters):
                message += f", in {recorder.parts.summary_of(update.stale)}"
            own = [u for u in recorder.updates if u.optimizer is update.optimizer]
            stale = sum(bool(u.stale) for u in own)
            if stale < len(own) - 1:
                message += f" (so do {stale} of {count(len(own), 'step')})"
            clearing = f"Call `{name}.zero_grad()`" if update.optimizer else "Set `.grad = None`"
            hint = f"{clearing} between each step and the next backward pass, on every branch."
            yield STALE_GRADIENTS(message, hint=hint, step=update.step, origin=origin)
        elif leftover := _from_another_loss(update):
            told.add(id(update.optimizer))
            yield STALE_GRADIENTS(
                f"step {update.step} of {name} also applies gradients that are left from "
                f"{recorder.place(leftover.site)}, the loss of step {leftover.applied_at}",
                severity="warning",
                hint=f"Call `{name}.zero_grad()` just before its own backward pass.",
                step=update.step,
                origin=origin,
            )


@check
def stale_step(fact: StaleStep) -> Outcomes:
    yield STALE_GRADIENTS(_adds_to(fact.step, fact.step - 1), step=fact.step, origin=fact.origin)


def _adds_to(step: int, earlier: int | None) -> str:
    return f"step {step} adds to gradients that step {earlier} applied"


def _from_another_loss(update: Update) -> Backward | None:
    """Return an applied pass of another loss, as a generator's that reaches the discriminator."""
    own = {backward.site for backward in update.applied if backward.applied_at == update.step}
    return next((b for b in update.applied if own and b.site not in own), None)


@check
def discarded_gradients(use: GradientUse) -> Outcomes:
    recorder = use.recorder
    lost = {update: found for update in recorder.updates if (found := _lost(update, use))}
    # Once may be a search for the learning rate, or a batch that the script has chosen to skip.
    if not lost or (len(lost) == 1 and len(recorder.updates) > 2):
        return
    update, backwards = next(iter(lost.items()))
    if not update.applied:
        first = next(u for u in recorder.updates if u.optimizer is update.optimizer)
        yield DISCARDED_GRADIENTS(
            f"step {update.step} has no gradients: they are cleared between the backward pass at "
            f"{recorder.place(backwards[-1].site)} and this step",
            hint="Move `zero_grad()` before the backward pass, or after the step."
            if first.backwards
            else "The step comes before the backward pass. Call `backward()` first.",
            step=update.step,
            origin=recorder.origin(update.site, "update", "step"),
        )
        return
    is_repeated = backwards[0].site in {backward.site for backward in update.applied}
    yield DISCARDED_GRADIENTS(
        f"{len(backwards)} of the {len(update.backwards)} backward passes of step {update.step} "
        f"{'is' if len(backwards) == 1 else 'are'} thrown away: the gradients are cleared before "
        "the step",
        severity="error" if is_repeated else "warning",
        step=update.step,
        origin=recorder.origin(backwards[0].site, "backward", "backward"),
    )


def _lost(update: Update, use: GradientUse) -> list[Backward]:
    """Return its discarded passes, except an epoch's leftovers and those that the script read."""
    passes = {batch.of for backward in update.backwards[-1:] for batch in backward.batches}
    return [
        backward
        for backward in update.discarded
        if passes.issuperset(batch.of for batch in backward.batches)
        and not (update.applied and (backward.reaches_inputs or backward in use.copied))
    ]
