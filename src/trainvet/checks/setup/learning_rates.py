"""Holding a file's rates and schedule against each other, and against the live ones."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, SequentialLR

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.optimizers import describe_scheduler
from trainvet.conventions.checkpoint_structure import Optimizer
from trainvet.core.text import listing, rounded
from trainvet.core.tree import Fields, Path
from trainvet.findings.finding import Finding, Severity
from trainvet.setups.dry_run import base_lr, group_lrs
from trainvet.setups.serialization import StateReader
from trainvet.setups.setup import Setup
from trainvet.setups.weight_match import save_format
from trainvet.sources import open_source

# What a scheduler is built with, as against what it counts.
_SETTINGS = (
    *("total_steps", "warmup_steps", "decays", "milestones", "_milestones", "gamma", "step_size"),
    *("T_max", "T_0", "T_mult", "eta_min", "total_iters", "power", "start_factor", "end_factor"),
    *("mode", "factor", "patience", "threshold", "cooldown", "min_lrs", "_anneal_func_type"),
)
_MOST_REDUCTIONS = 64
_SAVED_WINS = "Loading puts the saved one in place. To change it, do so after loading."


@dataclass
class SavedRates:
    """The small parts of a run's state, as live values. Either may be absent."""

    groups: list[dict[str, Any]] | None
    scheduler: dict[str, Any] | None
    path: Path

    @classmethod
    def read(cls, checkpoint: Checkpoint, optimizer: Optimizer | None) -> SavedRates:
        reader = StateReader()
        groups, scheduler, path = None, None, optimizer.path if optimizer else ()
        if optimizer:
            groups = [reader.entries(group, path) for group in optimizer.groups]
        root, found = checkpoint.root, checkpoint.schedulers
        if save_format(checkpoint) and isinstance(root, Fields):  # whatever its state looks like
            own = root.get("scheduler")
            found = [(("scheduler",), own)] if isinstance(own, Fields) else []
        if found:
            # Several optimizers and their schedulers are kept in the same order.
            places = [o.path for o in checkpoint.structure.optimizers]
            is_paired = path in places and len(places) == len(found)
            place, state = found[places.index(path) if is_paired else 0]
            scheduler, path = reader.entries(state, place), path or place
        return cls(groups, scheduler, path)


def is_same_lr(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)  # a rate may have been through float32


def format_lrs(rates: list[float]) -> str:
    return listing(list(dict.fromkeys(rounded(rate, 6) for rate in rates)), 4)


def schedule_kind(state: Mapping[str, Any]) -> str:
    if str(state.get("name")).startswith("flat+"):
        return str(state["name"])
    keys = open_source(dict.fromkeys(state)).root
    kind = describe_scheduler((), keys, None)["kind"] if isinstance(keys, Fields) else None
    if parts := [schedule_kind(part) for part in state.get("_schedulers", ())]:
        return f"{kind}({', '.join(parts)})"
    return kind or "of no kind that torch has"


def check_rates(saved: SavedRates, setup: Setup) -> Iterator[Finding]:
    if saved.scheduler is not None and hasattr(setup.scheduler, "state_dict"):
        live = setup.scheduler.state_dict()
        was, now = schedule_kind(saved.scheduler), schedule_kind(live)
        if was != now:
            was, now = saved.scheduler.get("name", was), live.get("name", now)
            message = f"the saved schedule is {was}, and the live one is {now}"
            hint = "Build the saved kind, or load the weights alone and start a new run."
            yield Finding("lr-mismatch", "error", message, hint, saved.path)
            return
        if changes := list(_changed_settings(saved.scheduler, live)):
            message = f"the schedule was saved with {listing(changes)}"
            yield Finding("lr-mismatch", "warning", message, _SAVED_WINS, saved.path)
        yield from _other_function(saved.scheduler, setup.scheduler, saved.path)
    if saved.groups is not None and len(saved.groups) == len(setup.groups):
        yield from _against_each_other(saved.groups, saved.scheduler or {}, saved.path)
        yield from _against_live(saved.groups, saved, setup)


def _changed_settings(saved: Mapping[str, Any], live: Mapping[str, Any]) -> Iterator[str]:
    def text(value: Any) -> str:
        return str(sorted(value) if isinstance(value, Mapping) else value)

    changed = [key for key in _SETTINGS if key in saved and saved[key] != live.get(key, saved[key])]
    yield from (f"{k.lstrip('_')}={text(saved[k])} (live {text(live[k])})" for k in changed)
    if not changed and saved.get("_schedule_phases") != live.get("_schedule_phases"):
        yield "phases of other lengths"
    for pair in zip(saved.get("_schedulers", ()), live.get("_schedulers", ()), strict=False):
        yield from _changed_settings(*pair)


def _other_function(saved: Mapping[str, Any], live: Any, path: Path) -> Iterator[Finding]:
    if isinstance(live, SequentialLR):
        running = bisect_right(saved["_milestones"], saved["last_epoch"])
        yield from _other_function(saved["_schedulers"][running], live._schedulers[running], path)
    if not isinstance(live, LambdaLR):
        return
    if any(saved["lr_lambdas"]) or not {"base_lrs", "last_epoch", "_last_lr"} <= saved.keys():
        return  # callable objects, whose own state is loaded too
    pairs = zip(saved["base_lrs"], live.lr_lambdas, strict=False)
    now = [float(base * function(saved["last_epoch"])) for base, function in pairs]
    was = [float(rate) for rate in saved["_last_lr"]]
    if not all(map(is_same_lr, was, now)):
        yield Finding(
            "lr-mismatch",
            "warning",
            f"the saved rate is {format_lrs(was)}, and the live function gives {format_lrs(now)} "
            f"at that step, {saved['last_epoch']:,}",
            "LambdaLR does not save its function, so the rate will jump. Build the same one.",
            path,
        )


def _against_each_other(
    groups: list[dict[str, Any]], scheduler: Mapping[str, Any], path: Path
) -> Iterator[Finding]:
    held, stated = group_lrs(groups), [float(rate) for rate in scheduler.get("_last_lr", ())]
    if len(held) == len(stated) and not all(map(is_same_lr, held, stated)):
        yield Finding(
            "lr-mismatch",
            "warning",
            f"the optimizer was saved at rate {format_lrs(held)}, and the scheduler at "
            f"{format_lrs(stated)}",
            "The first step takes the optimizer's. The two were saved at different times, or the "
            "rate was set by hand, or a scheduler was built after an earlier load.",
            path,
        )


def _against_live(
    groups: list[dict[str, Any]], saved: SavedRates, setup: Setup
) -> Iterator[Finding]:
    pairs = [pair for pair in zip(groups, setup.groups, strict=True) if pair[1]["params"]]
    starts = [(base_lr(old), base_lr(new)) for old, new in pairs]
    state, has_start = saved.scheduler or {}, "initial_lr" in groups[0]
    differing = [pair for pair in starts if not _leads_to(*pair, state)]
    # A home-made scheduler moves the rate, and leaves no trace of where it started.
    if differing and (has_start or not state or "num_bad_epochs" in state):
        was, now = (format_lrs(list(side)) for side in zip(*differing, strict=True))
        # With no scheduler anywhere, the loop may well set the rate itself at every step.
        is_scheduled = has_start or saved.scheduler is not None or setup.scheduler is not None
        message = f"the saved {'base ' * has_start}rate is {was}, and the live one is {now}"
        severity: Severity = "warning" if is_scheduled else "note"
        yield Finding("lr-mismatch", severity, message, _SAVED_WINS, saved.path)
    decays = [(old.get("weight_decay"), new.get("weight_decay")) for old, new in pairs]
    if changed := next(((a, b) for a, b in decays if a != b and None not in (a, b)), None):
        message = f"the saved weight_decay is {changed[0]}, and the live one is {changed[1]}"
        yield Finding("group-mismatch", "note", message, _SAVED_WINS, saved.path)


def _leads_to(saved: float, live: float, scheduler: Mapping[str, Any]) -> bool:
    """A plateau schedule keeps no starting rate, only what its reductions made of it."""
    if "num_bad_epochs" not in scheduler:
        return is_same_lr(saved, live)
    reduced = [live * scheduler.get("factor", 1) ** times for times in range(_MOST_REDUCTIONS)]
    return any(is_same_lr(saved, rate) for rate in (*reduced, *scheduler.get("min_lrs", ())))
