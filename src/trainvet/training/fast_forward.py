"""Step a scheduler to a run's position, for a file that has no scheduler state."""

from collections import deque
from typing import Any

from trainvet.core.text import count
from trainvet.setups.groups import format_lrs, group_lrs, is_same_lr
from trainvet.setups.lr_curve import DryRun, known_unit, needs_argument, nested_schedulers
from trainvet.setups.setup import Setup
from trainvet.setups.side_effects import without_side_effects

_LR_KEYS = ("initial_lr", "max_lr", "min_lr")


def fast_forward(
    setup: Setup, saved: list[dict[str, Any]] | None, epoch: float | None, step: float | None
) -> str:
    """Step the scheduler, adapt the `saved` groups to it, and return what was done, in words."""
    scheduler = setup.scheduler
    unit = known_unit(scheduler)
    positions = []
    if epoch is not None and unit != "step":
        # A saved epoch may be the last one finished, or the next one to run.
        positions += [(int(epoch), "epoch"), (int(epoch) + 1, "epoch")]
    if step is not None and unit != "epoch":
        positions.append((int(step), "step"))
    if needs_argument(scheduler):
        if positions and hasattr(scheduler, "last_epoch"):
            scheduler.last_epoch = positions[0][0]
        return "the schedule starts with no history"
    outcome = f"it names no {unit or 'epoch or step'}, so the schedule starts again"
    if positions:
        with without_side_effects():
            likely = (p for p in positions if saved and _gives_saved_lrs(setup, p[0], saved))
            target, counted = next(likely, positions[0]) if len(positions) > 1 else positions[0]
            for _ in range(target - getattr(scheduler, "last_epoch", 0)):
                scheduler.step()
        outcome = f"the schedule was fast-forwarded by {count(target, counted)}"
        if not unit:
            outcome += " (set scheduler.unit to 'step' or 'epoch' if that is the wrong unit)"
    return outcome + (_scale_to_saved_lrs(setup, saved) if saved else "")


def _base_ratio(saved: dict[str, Any], live: dict[str, Any]) -> float:
    for key in ("max_lr", "initial_lr"):
        if saved.get(key) and live.get(key):
            return float(saved[key]) / float(live[key])
    return 1.0


def _gives_saved_lrs(setup: Setup, position: int, saved: list[dict[str, Any]]) -> bool:
    dry_run = DryRun(setup)
    deque(dry_run.run(position - getattr(setup.scheduler, "last_epoch", 0)), 0)
    ratios = map(_base_ratio, saved, dry_run.groups)
    reached = [lr * ratio for lr, ratio in zip(group_lrs(dry_run.groups), ratios, strict=True)]
    return all(map(is_same_lr, reached, group_lrs(saved)))


def _scale_to_saved_lrs(setup: Setup, saved: list[dict[str, Any]]) -> str:
    """Scale the whole schedule, or its next step would undo the saved learning rate."""
    held, reached = group_lrs(saved), group_lrs(setup.groups)
    for number, (old, new) in enumerate(zip(saved, setup.groups, strict=True)):
        scale = held[number] / reached[number] if held[number] and reached[number] else None
        scale = _base_ratio(old, new) if scale is None else scale
        scale = 1.0 if is_same_lr(scale, 1.0) else scale
        old.update({key: new[key] * scale for key in _LR_KEYS if key in new})
        for scheduler in nested_schedulers(setup.scheduler):
            for name in ("base_lrs", "max_lrs"):
                if lrs := getattr(scheduler, name, None):
                    lrs[number] = lrs[number] * scale
            scheduler._last_lr = list(held)
    if all(map(is_same_lr, held, reached)):
        return ""
    return (
        f". That gives learning rate {format_lrs(reached)}, and the saved {format_lrs(held)} "
        "wins: the schedule is scaled to go on from it"
    )
