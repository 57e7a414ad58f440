"""What loading a file's optimizer and scheduler would do, tried on copies."""

from __future__ import annotations

import copy
from dataclasses import replace

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checks.setup.learning_rates import SavedRates, check_rates, format_lrs
from trainvet.checks.setup.optimizer_state import check_optimizer, saved_optimizer
from trainvet.findings.coverage import Skipped
from trainvet.findings.finding import Finding
from trainvet.setups.dry_run import DryRun, needs_argument, without_side_effects
from trainvet.setups.setup import Setup
from trainvet.setups.weight_match import live_entries, match_weights
from trainvet.user_code.tracebacks import Failure

_NEXT_STEPS = 5


def check(
    checkpoint: Checkpoint, setup: Setup
) -> tuple[list[Finding | Skipped], list[list[float]]]:
    """What was found, and each group's next rates."""
    saved = saved_optimizer(checkpoint, setup)
    if setup.optimizer is None:
        return [Skipped("resuming", "the target has no optimizer")] * (saved is not None), []
    if saved is None:
        return [Skipped("resuming", "the file has no optimizer state dict")], []
    match = match_weights(checkpoint, live_entries(setup.model)).with_best_prefix()
    rates = SavedRates.read(checkpoint, saved)
    checked = [*check_optimizer(checkpoint, saved, setup, match), *check_rates(rates, setup)]
    if setup.scheduler is None and rates.scheduler is not None:
        return [*checked, Skipped("next rates", "the file has a scheduler, the target none")], []
    if setup.scheduler is not None and rates.scheduler is None:
        message = "the file has no scheduler state, so the schedule would start again"
        hint = "Save scheduler.state_dict() too. trainvet.training.resume fast-forwards it."
        checked.append(Finding("lr-mismatch", "warning", message, hint, saved.path))
    if any(isinstance(entry, Finding) and entry.severity == "error" for entry in checked):
        return [*checked, Skipped("next rates", "the state does not fit")], []
    try:
        rows = _next_rates(setup, rates)
    except Exception as error:
        message = f"within {_NEXT_STEPS} steps the scheduler would raise {Failure.of(error).text}"
        hint = "The saved schedule may be at its end. To train on, build a new one after loading."
        return [*checked, Finding("lr-mismatch", "warning", message, hint, saved.path)], []
    columns = [list(column) for column in zip(*rows, strict=True)]
    first = next((c for c, g in zip(columns, setup.groups, strict=True) if g["params"]), [])
    coming = f"; the next rates are {', '.join(format_lrs([rate]) for rate in first)}"
    return [
        replace(entry, message=entry.message + coming)
        if isinstance(entry, Finding) and entry.code == "lr-mismatch" and len(first) > 1
        else entry
        for entry in checked
    ], columns


def _next_rates(setup: Setup, saved: SavedRates) -> list[list[float]]:
    dry_run = DryRun(setup)
    for group, options in zip(dry_run.groups, saved.groups or (), strict=True):
        group.update({key: value for key, value in options.items() if key != "params"})
    if saved.scheduler is not None:
        dry_run.scheduler.load_state_dict(copy.deepcopy(saved.scheduler))
    if dry_run.scheduler is None or needs_argument(dry_run.scheduler):
        return [next(dry_run.run(1))]
    # A run that is nearly over has fewer steps to go.
    scheduler = dry_run.scheduler
    left = getattr(scheduler, "total_steps", 0) - getattr(scheduler, "last_epoch", 0)
    with without_side_effects():
        return list(dry_run.run(left if 0 < left < _NEXT_STEPS else _NEXT_STEPS))
