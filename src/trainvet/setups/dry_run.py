"""Step a copy of a scheduler, so that the user's objects stay unchanged."""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from trainvet.setups.groups import group_lrs
from trainvet.setups.setup import Setup
from trainvet.user_code.random_state import fork_random_state


@contextmanager
def without_side_effects() -> Iterator[None]:
    """Hide a scheduler's warning that no optimizer has stepped, and restore the random state."""
    with warnings.catch_warnings(), fork_random_state(None):
        warnings.simplefilter("ignore")
        yield


def known_unit(scheduler: Any) -> str | None:
    """Return "step" or "epoch" if the scheduler or its class says how often it is stepped."""
    if getattr(scheduler, "unit", None) in ("step", "epoch"):
        return str(scheduler.unit)
    return "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else None


def needs_argument(scheduler: Any) -> bool:
    """Return whether `step` takes a metric, as on a plateau, or an epoch, as in timm."""
    if isinstance(scheduler, ReduceLROnPlateau):
        return True
    parameters = inspect.signature(scheduler.step).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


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

    def run(self, steps: int) -> Iterator[list[float]]:
        """Yield the groups' learning rates in each step. The scheduler steps after each."""
        with without_side_effects():
            for _ in range(steps):
                yield group_lrs(self.groups)
                if self.scheduler is not None:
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
    clone.state = defaultdict(dict)
    return memo.setdefault(id(optimizer), clone)
