"""Resume from another kind of scheduler's state, if it gives the same learning rates."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import lr_scheduler

from trainvet.core.errors import UsageError
from trainvet.setups.checkpoint_match import OptimizerMatch
from trainvet.setups.groups import group_lrs, is_same_lr
from trainvet.setups.lr_curve import DryRun, needs_argument
from trainvet.setups.side_effects import without_side_effects
from trainvet.training.schedules import schedule_type


def translate_schedule(match: OptimizerMatch) -> list[str]:
    """If the saved schedule equals the live one, give `match` the live one's state at that point.

    Return the warnings. A schedule that differs is left as it is, for the checks to refuse.
    """
    saved, live, groups = match.scheduler, match.setup.scheduler, match.groups
    if not (saved and groups and isinstance(live, lr_scheduler.LRScheduler)):
        return []
    # Only ours say how long the run is, and so how far the two must agree.
    length = next((s["total_steps"] for s in (vars(live), saved) if _is_ours(s)), None)
    kind = match.scheduler_kind(saved)
    if not length or needs_argument(live) or kind == match.scheduler_kind(live.state_dict()):
        return []
    is_function = "lr_lambdas" in saved  # which is not saved, so its future is unknown
    try:
        position = saved["last_epoch"]
        ahead = _stepped_to(match, groups, position)
        state = copy.deepcopy(ahead.scheduler.state_dict())
        behind = DryRun(match.setup)
        _set_options(behind.groups, groups)
        behind.scheduler = None if is_function else _rebuilt(match, saved, behind.optimizer)
        steps = 1 if is_function else max(1, length - position)
        with without_side_effects():
            rows = zip(_rows(ahead, steps), _rows(behind, steps), strict=True)
            if not all(all(map(is_same_lr, *pair)) for pair in rows):
                return []
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError, UsageError):
        return []  # it is no complete state of one of torch's schedulers
    match.scheduler = state
    if not is_function:
        return []
    return [
        f"its schedule is a {kind}, whose function is not saved. The live schedule has the same "
        f"learning rate after {position:,} steps, and goes on from there. Check the rest."
    ]


def _is_ours(state: Mapping[str, Any]) -> bool:
    return state.keys() >= {"name", "unit", "total_steps"}


def _rows(run: DryRun, steps: int) -> Iterator[list[float]]:
    for step in range(steps):
        if step:
            run.scheduler.step()
        yield group_lrs(run.groups)


def _set_options(live: list[dict[str, Any]], saved: list[dict[str, Any]]) -> None:
    for group, options in zip(live, saved, strict=True):
        group.update({key: copy.deepcopy(v) for key, v in options.items() if key != "params"})


def _stepped_to(match: OptimizerMatch, groups: list[dict[str, Any]], position: int) -> DryRun:
    """Return a copy of the live scheduler at this position, from the saved base learning rates."""
    run = DryRun(match.setup)
    scheduler = run.scheduler
    if hasattr(scheduler, "base_lrs"):  # a SequentialLR has none, and cannot start again
        scheduler.base_lrs = [group["initial_lr"] for group in groups]
        for group, lr in zip(run.groups, scheduler.base_lrs, strict=True):
            group["lr"] = group["initial_lr"] = copy.deepcopy(lr)
        scheduler.last_epoch = -1
        scheduler._initial_step()
    deque(run.run(position - scheduler.last_epoch), 0)
    return run


def _rebuilt(match: OptimizerMatch, state: Mapping[str, Any], optimizer: Any) -> Any:
    """Return the scheduler that has this state, which is all of its attributes."""
    name = match.scheduler_kind(state).partition("(")[0]
    kind: Any = schedule_type(state["name"]).build if _is_ours(state) else vars(lr_scheduler)[name]
    scheduler = object.__new__(kind)
    vars(scheduler).update(copy.deepcopy(state), optimizer=optimizer)
    if "_schedulers" in state:
        scheduler._schedulers = [_rebuilt(match, part, optimizer) for part in state["_schedulers"]]
    return scheduler
