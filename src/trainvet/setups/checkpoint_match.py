"""A checkpoint's weights, optimizer and scheduler, beside the live objects that would load them."""

import copy
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LambdaLR, SequentialLR

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.optimizers import describe_scheduler, optimizer_classes
from trainvet.checkpoints.renames import Rename, find_rename
from trainvet.conventions.checkpoint_structure import Optimizer, group_members
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Fields, Path
from trainvet.setups.frameworks import FRAMEWORKS
from trainvet.setups.groups import Shape, group_lrs, shape_of
from trainvet.setups.lr_curve import DryRun, can_follow
from trainvet.setups.setup import UNKNOWN_NAME, Setup
from trainvet.setups.storable_values import StateReader
from trainvet.setups.weight_loader import WeightLoader
from trainvet.setups.weight_match import (
    WeightMatch,
    live_entries,
    match_weights,
    paired_names,
    save_format,
    saved_part,
)
from trainvet.setups.weight_renames import suggest_rename
from trainvet.sources import open_source
from trainvet.user_code.tracebacks import Failure

# States that have their parameter's shape. Others may be factored, packed or flat.
_PER_ELEMENT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev")


class CheckpointMatch:
    """`optimizer` is None unless both the checkpoint and the set-up have one that can be judged."""

    def __init__(self, checkpoint: Checkpoint, setup: Setup, *, has_lost_weights: bool) -> None:
        self.checkpoint, self.setup = checkpoint, setup
        self.has_lost_weights = has_lost_weights
        if has_lost_weights:  # which is a finding, and no mistake of the call
            found = WeightMatch(live_entries(setup.model, unwrap=True), {}, ())
        else:
            found = match_weights(checkpoint, setup.model)
        self.loader = loader = _choose_loader(checkpoint, found, setup)
        live = loader.entries(found.live)
        as_saved = found if live is found.live else replace(found, live=live)
        self.weights = loader.load(as_saved)
        self.intended = loader.intended(self.weights)
        self.rename = suggest_rename(as_saved, self.weights, loader)
        self.has_saved_optimizer = bool(_saved_optimizers(checkpoint))
        self.optimizer: OptimizerMatch | None = None
        asked = (f.why_no_resume for f in FRAMEWORKS if f.why_no_resume)
        reasons = (why_no_resume(checkpoint, self.weights, setup) for why_no_resume in asked)
        self.why_no_resume = next(filter(None, reasons), None)
        if self.has_saved_optimizer and setup.optimizer is not None and not self.why_no_resume:
            self.optimizer = OptimizerMatch(checkpoint, setup, found.with_best_prefix(), loader)
            resized = (self.weights.live[name].key for name in self.weights.mismatched)
            self.optimizer.resized.update(resized)


class _Resume(WeightLoader):
    """Our own files are for `training.resume`, which looks through wrappers and runs no hook."""

    name = "trainvet.training.resume"
    accepts_tied = True

    def load(self, match: WeightMatch) -> WeightMatch:
        return match


def _choose_loader(checkpoint: Checkpoint, found: WeightMatch, setup: Setup) -> WeightLoader:
    if save_format(checkpoint):
        return _Resume(setup.model, unwraps=True)
    loaders = (f.loader(checkpoint, found, setup) for f in FRAMEWORKS if f.loader)
    return next(filter(None, loaders), None) or WeightLoader(setup.model)


class GroupParameter(NamedTuple):
    name: str | None
    shape: Shape | None

    def __str__(self) -> str:
        return self.name or ("one" if self.shape is None else f"one of shape {self.shape}")


class OptimizerMatch:
    """The file may lack either state: then `saved` and `groups`, or `scheduler`, are None."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        setup: Setup,
        weights: WeightMatch,
        loader: WeightLoader | None = None,  # None for `training.resume`, which goes by position
    ) -> None:
        self.checkpoint, self.setup, self.weights = checkpoint, setup, weights
        self.resized = set(weights.mismatched)  # parameters that `shape-mismatch` reports
        self.live_parameters = _live_parameters(setup)
        self.candidates = _closest(_saved_optimizers(checkpoint), self.live_parameters, setup)
        if loader and (fixed := loader.optimizer_path(weights.path)):
            at_path = [o for o in checkpoint.structure.optimizers if o.path == fixed]
            self.candidates = at_path or self.candidates
        self.saved = saved = next(iter(self.candidates), None)
        self.path = saved.path if saved else ()
        self.saved_parameters = _saved_parameters(saved, setup) if saved else []
        self.is_loaded_by_name = bool(loader and saved and _is_keyed_by_name(saved))
        if self.is_loaded_by_name:
            _sort_like(self.saved_parameters, self.live_parameters)
        self.groups = [StateReader().entries(g, self.path) for g in saved.groups] if saved else None
        scheduler_path, self.scheduler = self._read_scheduler()
        self.lr_path = self.path or scheduler_path
        self.next_lrs: list[list[float]] = []  # a list per group, once `dry_run` has succeeded

    def _read_scheduler(self) -> tuple[Path, dict[str, Any] | None]:
        found = self.checkpoint.schedulers
        if save_format(self.checkpoint):  # whatever keys it has
            own = saved_part(self.checkpoint, "scheduler")
            found = [] if own is None else [(("scheduler",), own)]
        if not found:
            return (), None
        # Several optimizers and their schedulers are saved in the same order.
        paths = [optimizer.path for optimizer in self.checkpoint.structure.optimizers]
        is_paired = self.path in paths and len(paths) == len(found)
        path, state = found[paths.index(self.path) if is_paired else 0]
        return path, StateReader().entries(state, path)

    def optimizer_classes(self) -> tuple[list[str], list[str]]:
        """Return the classes that the saved and the live optimizer could be, if recognised."""
        if self.saved is None:
            return [], []
        options = {key: value for key, value in self.setup.groups[0].items() if key != "params"}
        return _classes_of(self.saved.groups[:1]), _classes_of([open_source(options).root])

    def scheduler_kind(self, state: Mapping[str, Any]) -> str:
        if "name" in state and state.keys() & {"decays", "flat_until"}:  # our flat schedules
            return str(state["name"])
        keys = open_source(dict.fromkeys(state)).root
        kind = describe_scheduler((), keys, None)["kind"] if isinstance(keys, Fields) else None
        if parts := [self.scheduler_kind(part) for part in state.get("_schedulers", ())]:
            return f"{kind}({', '.join(parts)})"
        return kind or "not one of torch's"

    def lambda_lrs(self) -> tuple[int, list[float], list[float]] | None:
        """Return a LambdaLR's saved step and learning rates, and what the live function gives."""
        saved: Any = self.scheduler
        live = self.setup.scheduler
        while isinstance(live, SequentialLR):
            running = bisect_right(saved["_milestones"], saved["last_epoch"])
            saved, live = saved["_schedulers"][running], live._schedulers[running]
        # The state of callable objects is saved and loaded too.
        has_functions = isinstance(live, LambdaLR) and not any(saved["lr_lambdas"])
        if not (has_functions and {"base_lrs", "last_epoch", "_last_lr"} <= saved.keys()):
            return None
        step, pairs = saved["last_epoch"], zip(saved["base_lrs"], live.lr_lambdas, strict=False)
        return step, list(map(float, saved["_last_lr"])), [float(lr * f(step)) for lr, f in pairs]

    @property
    def next_position(self) -> int | None:
        """Where a scheduler that keeps no position goes on: after the saved epoch or step."""
        if self.setup.stepping.unit == "epoch":
            return None if (epoch := self.checkpoint.epoch.value) is None else int(epoch) + 1
        return None if (step := self.checkpoint.step.value) is None else int(step)

    def dry_run(self, steps: int) -> Failure | None:
        """Load the state into copies, and step them to get `next_lrs`. Return what that raised."""
        try:
            dry_run = DryRun(self.setup)
            scheduler = dry_run.scheduler
            for group, options in zip(dry_run.groups, self.groups or (), strict=True):
                group.update({key: value for key, value in options.items() if key != "params"})
            if self.scheduler is not None:
                scheduler.load_state_dict(copy.deepcopy(self.scheduler))
            if not can_follow(self.setup):
                rows = [group_lrs(dry_run.groups)]
            else:  # the run may be nearly over
                left = getattr(scheduler, "total_steps", 0) - getattr(scheduler, "last_epoch", 0)
                left //= self.setup.stepping.pace
                start = self.next_position if self.setup.stepping.go_to else 0
                rows = list(dry_run.run(left if 0 < left < steps else steps, start or 0))
            self.next_lrs = [list(lrs) for lrs in zip(*rows, strict=True)]
        except Exception as error:
            return Failure.of(error)
        return None


def _saved_optimizers(checkpoint: Checkpoint) -> list[Optimizer]:
    found = [o for o in checkpoint.structure.optimizers if o.node.kind == "mapping"]
    if save_format(checkpoint):  # any other belongs to `extra`
        return [o for o in found if o.path == ("optimizer",)]
    return found


def _closest(
    found: list[Optimizer], live: list[list[GroupParameter]], setup: Setup
) -> list[Optimizer]:
    """Return the saved optimizers that are most like the live one. A GAN's file has several."""
    if len(found) < 2:
        return found

    def similarity(optimizer: Optimizer) -> tuple[bool, int]:
        saved = _saved_parameters(optimizer, setup)
        pairs = zip(chain(*saved), chain(*live), strict=False)
        alike = sum((a.shape in (None, b.shape)) + (a.name == b.name) for a, b in pairs)
        return list(map(len, saved)) == list(map(len, live)), alike

    scores = list(map(similarity, found))
    return [o for o, score in zip(found, scores, strict=True) if score == max(scores)]


def _live_parameters(setup: Setup) -> list[list[GroupParameter]]:
    return [
        [GroupParameter(setup.names.get(id(p)), shape_of(p)) for p in group["params"]]
        for group in setup.groups
    ]


def _saved_parameters(saved: Optimizer, setup: Setup) -> list[list[GroupParameter]]:
    """Return them by group, under the model's names where only a prefix differs."""
    states = {repr(key): state for key, state in saved.states()}
    named_by = "params" if _is_keyed_by_name(saved) else "param_names"
    names = {
        repr(key): str(name)
        for group in saved.groups
        for key, name in zip(group_members(group), group_members(group, named_by), strict=False)
        if name != UNKNOWN_NAME
    }
    if names:
        old, live = set(names.values()), set(setup.names.values())
        own = paired_names(find_rename(old, live) or Rename(), old, live)
        names = {key: own[name] for key, name in names.items() if name in own}
    keys = (map(repr, group_members(group)) for group in saved.groups)
    return [[GroupParameter(names.get(k), _shape_in(states.get(k))) for k in ks] for ks in keys]


def _shape_in(state: Fields | None) -> Shape | None:
    """Return the shape of the parameter that this state is of, if it shows."""
    for key, value in state.entries() if state else ():
        if key in _PER_ELEMENT and isinstance(value, Tensor):
            return value.shape
    return None


def _is_keyed_by_name(saved: Optimizer) -> bool:
    """FSDP and torch.distributed.checkpoint save names in place of positions, and load by them."""
    keys = (key for group in saved.groups for key in group_members(group))
    return any(isinstance(key, str) and not key.isdecimal() for key in keys)


def _sort_like(saved: list[list[GroupParameter]], live: list[list[GroupParameter]]) -> None:
    positions = {parameter.name: number for number, parameter in enumerate(chain(*live))}
    for group in saved:
        group.sort(key=lambda parameter: positions.get(parameter.name, len(positions)))


def _classes_of(groups: list[Any]) -> list[str]:
    # From the groups alone, since the live optimizer has no state yet.
    return optimizer_classes(Optimizer((), Fields("dict"), groups, Fields("dict")))
