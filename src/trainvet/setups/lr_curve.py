"""The learning rates of a whole run, from stepping a copy of its scheduler."""

from typing import Any

from torch.optim import lr_scheduler as schedulers

from trainvet.setups.dry_run import DryRun, known_unit, needs_argument, nested_schedulers
from trainvet.setups.groups import group_lrs
from trainvet.setups.setup import Setup
from trainvet.user_code.tracebacks import Failure, user_errors

_DEFAULT_LENGTH = 1000
_PERIODIC = (schedulers.CyclicLR, schedulers.CosineAnnealingWarmRestarts)
_USUALLY_BY_EPOCH = (schedulers.StepLR, schedulers.MultiStepLR, schedulers.ExponentialLR)


class LRCurve:
    """`lrs` has a list per parameter group. It and the lengths count in `unit`: step or epoch."""

    def __init__(
        self, setup: Setup, steps: int | None, epochs: int | None, steps_per_epoch: int | None
    ) -> None:
        self.setup, scheduler = setup, setup.scheduler
        parts = list(nested_schedulers(scheduler))
        self.is_periodic = any(isinstance(part, _PERIODIC) for part in parts)
        self.has_cosine = any(isinstance(part, schedulers.CosineAnnealingLR) for part in parts)
        self.needs_argument = scheduler is not None and needs_argument(scheduler)
        self.schedule_length = _remaining_length(scheduler)
        self.unit, self.is_unit_guessed = self._unit(steps, epochs, steps_per_epoch)
        per_epoch = 1 if self.unit == "epoch" else steps_per_epoch
        self.run_length = steps or (epochs * per_epoch if epochs and per_epoch else None)
        self.failure: Failure | None = None  # what the scheduler raised after the last of `lrs`
        self.drives_other_optimizer = False
        self.is_stepped = bool(setup.groups) and scheduler is not None and not self.needs_argument
        length = self.run_length or self.schedule_length
        if self.is_stepped:
            self.lrs = self._dry_run(length or _DEFAULT_LENGTH)
        else:
            self.lrs = [[lr] * (length or 1) for lr in group_lrs(setup.groups)]

    def _unit(
        self, steps: int | None, epochs: int | None, steps_per_epoch: int | None
    ) -> tuple[str, bool]:
        """Return how often the run steps the scheduler, and whether that is a guess."""
        scheduler, length = self.setup.scheduler, self.schedule_length
        if unit := known_unit(scheduler):
            return unit, False
        if steps or not epochs:
            return "step", False
        if not steps_per_epoch:
            return "epoch", False
        if scheduler is None:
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
        self.drives_other_optimizer = driven is not dry_run.optimizer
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
