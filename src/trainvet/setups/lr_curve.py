"""Get future learning rates from a copy of a scheduler. The user's objects stay unchanged."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim import lr_scheduler as schedulers

from trainvet.setups.groups import group_lrs
from trainvet.setups.setup import Setup
from trainvet.setups.side_effects import without_side_effects
from trainvet.user_code.tracebacks import Failure, user_errors

_DEFAULT_LENGTH = 1000
_BY_STEP = (schedulers.OneCycleLR, schedulers.CyclicLR)
_PERIODIC = (schedulers.CyclicLR, schedulers.CosineAnnealingWarmRestarts)
_USUALLY_BY_EPOCH = (schedulers.StepLR, schedulers.MultiStepLR, schedulers.ExponentialLR)


def known_unit(scheduler: Any) -> str | None:
    """Return "step" or "epoch" if the scheduler or its class says how often it is stepped."""
    if getattr(scheduler, "unit", None) in ("step", "epoch"):
        return str(scheduler.unit)
    return "step" if isinstance(scheduler, _BY_STEP) else None


def needs_argument(scheduler: Any) -> bool:
    """Return whether `step` takes a metric, as on a plateau, or an epoch, as in timm."""
    if isinstance(scheduler, schedulers.ReduceLROnPlateau):
        return True
    parameters = inspect.signature(scheduler.step).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def can_follow(setup: Setup) -> bool:
    """Return whether the learning rates follow from the position alone."""
    if setup.scheduler is None or setup.stepping.needs_metric:
        return False
    return setup.stepping.go_to is not None or not needs_argument(setup.scheduler)


def nested_schedulers(scheduler: Any) -> Iterator[Any]:
    """Yield the scheduler, and those inside a SequentialLR or ChainedScheduler."""
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from nested_schedulers(inner)


class DryRun:
    """The groups' options and the scheduler are copied. Modules and weights are shared."""

    def __init__(self, setup: Setup) -> None:
        memo: dict[int, Any] = {id(module): module for module in setup.model.modules()}
        self.optimizer = _no_op_copy(setup.optimizer, memo)
        self.groups = self.optimizer.param_groups
        for scheduler in nested_schedulers(setup.scheduler):
            driven = getattr(scheduler, "optimizer", None)
            if hasattr(driven, "param_groups") and id(driven) not in memo:
                _no_op_copy(driven, memo)
        self.scheduler = copy.deepcopy(setup.scheduler, memo)
        self.stepping = setup.stepping

    def run(self, steps: int, start: int = 0) -> Iterator[list[float]]:
        """Yield the groups' learning rates in each step. The scheduler steps after each.

        `start` is the first step, for a scheduler that keeps no position.
        """
        go_to = self.stepping.go_to
        with without_side_effects():
            for step in range(start, start + steps):
                if go_to:
                    go_to(self.scheduler, step)
                yield group_lrs(self.groups)
                if self.scheduler is not None and not go_to:
                    for _ in range(self.stepping.steps_after(step)):
                        self.scheduler.step()


class _NoOpOptimizer(Optimizer):
    """A custom scheduler may step its optimizer, which must not change the user's weights."""

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        return None

    zero_grad = step


def _no_op_copy(optimizer: Any, memo: dict[int, Any]) -> Any:
    clone: Any = _NoOpOptimizer.__new__(_NoOpOptimizer)
    for group in optimizer.param_groups:
        memo[id(group["params"])] = group["params"]
    clone.param_groups = copy.deepcopy(optimizer.param_groups, memo)
    clone.defaults = dict(getattr(optimizer, "defaults", {}))
    clone.stands_for = getattr(optimizer, "stands_for", type(optimizer))
    clone.state = defaultdict(dict)
    return memo.setdefault(id(optimizer), clone)


class LRCurve:
    """`lrs` has a list per parameter group. It and the lengths count in `unit`: step or epoch.

    With `max_length`, it has only the start of a longer run.
    """

    def __init__(
        self,
        setup: Setup,
        steps: int | None,
        epochs: int | None,
        steps_per_epoch: int | None,
        max_length: int | None = None,
    ) -> None:
        self.setup, scheduler = setup, setup.scheduler
        parts = list(nested_schedulers(scheduler))
        stepping = setup.stepping
        self.is_periodic = stepping.is_periodic or any(isinstance(p, _PERIODIC) for p in parts)
        self.has_cosine = any(isinstance(part, schedulers.CosineAnnealingLR) for part in parts)
        self.is_lambda = isinstance(scheduler, schedulers.LambdaLR)
        self.needs_argument = scheduler is not None and not can_follow(setup)
        # In the scheduler's own steps, of which a unit may have several.
        self.own_length = own_length = _remaining_length(scheduler) or stepping.length
        self.schedule_length = own_length and math.ceil(own_length / stepping.pace)
        self.unit, self.is_unit_guessed = self._unit(steps, epochs, steps_per_epoch)
        per_epoch = 1 if self.unit == "epoch" else steps_per_epoch
        self.run_length = steps or (
            epochs * per_epoch if epochs and per_epoch else stepping.run_length
        )
        self.failure: Failure | None = None  # what the scheduler raised after the last of `lrs`
        self.drives_other_optimizer = False
        self.is_stepped = bool(setup.groups) and scheduler is not None and not self.needs_argument
        self.raises_after_end = isinstance(scheduler, schedulers.OneCycleLR)
        length = self.run_length or self.schedule_length
        self.is_whole = not (max_length and length and length > max_length)
        length = length if self.is_whole else max_length
        if self.is_stepped:
            self.lrs = self._dry_run(length or _DEFAULT_LENGTH)
        else:
            self.lrs = [[lr] * (length or 1) for lr in group_lrs(setup.groups)]

    def _unit(
        self, steps: int | None, epochs: int | None, steps_per_epoch: int | None
    ) -> tuple[str, bool]:
        """Return how often the run steps the scheduler, and whether that is a guess."""
        scheduler, length = self.setup.scheduler, self.schedule_length
        if unit := self.setup.stepping.unit or known_unit(scheduler):
            return unit, False
        if epochs and not (steps or steps_per_epoch):
            return "epoch", False
        if steps or not epochs or scheduler is None:
            return "step", False
        is_usual = isinstance(scheduler, (*_USUALLY_BY_EPOCH, schedulers.ReduceLROnPlateau))
        is_by_epoch = length <= epochs if length else is_usual
        return "epoch" if is_by_epoch else "step", True

    def _dry_run(self, length: int) -> list[list[float]]:
        with user_errors("copying the scheduler"):
            dry_run = DryRun(self.setup)
        rows: list[list[float]] = []
        try:
            rows.extend(dry_run.run(length))
        except Exception as error:
            self.failure = Failure.of(error)
        driven = getattr(dry_run.scheduler, "optimizer", dry_run.optimizer)
        # A wrapper, such as accelerate's or Lookahead, shares the groups of the optimizer in it.
        groups = getattr(driven, "param_groups", None)
        self.drives_other_optimizer = groups is not dry_run.groups
        return [list(lrs) for lrs in zip(*rows, strict=True)]


def _remaining_length(scheduler: Any) -> int | None:
    """Return how many more steps it is built for. A warm-up's `total_iters` does not count."""
    if isinstance(scheduler, schedulers.SequentialLR):
        last = _total(scheduler._schedulers[-1])
        total = last and last + max(scheduler._milestones, default=0)
    else:
        total = max(filter(None, map(_total, nested_schedulers(scheduler))), default=None)
    return total and max(total - getattr(scheduler, "last_epoch", 0), 1)


def _total(scheduler: Any) -> int | None:
    is_polynomial = isinstance(scheduler, schedulers.PolynomialLR)
    names = ("total_iters",) if is_polynomial else ("total_steps", "T_max")
    return next((int(total) for name in names if (total := getattr(scheduler, name, None))), None)
