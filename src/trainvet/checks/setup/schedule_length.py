"""A run's rates, from a copy of its scheduler, and whether the schedule suits the run's length."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.optim import lr_scheduler as torchs

from trainvet.core.text import count, rounded
from trainvet.findings.coverage import Skipped
from trainvet.findings.finding import Finding, Severity
from trainvet.setups.dry_run import (
    DryRun,
    group_lrs,
    needs_argument,
    nested_schedulers,
    without_side_effects,
)
from trainvet.setups.setup import Setup
from trainvet.training.schedules import Schedule
from trainvet.user_code.tracebacks import Failure, user_errors

_STEPS_OF_A_SAMPLE = 1000
_IDLE_SHARE = 0.02  # of the run, that it may spend at a rate of 0
_PERIODIC = (torchs.CyclicLR, torchs.CosineAnnealingWarmRestarts)
_USUALLY_BY_EPOCH = (torchs.StepLR, torchs.MultiStepLR, torchs.ExponentialLR)
_SAME_LENGTH = "Give the schedule the run's length, in the unit by which you step it."


def _own_length(scheduler: Any) -> int | None:
    """How many more steps it is built for. A warm-up's `total_iters` is no length."""
    if isinstance(scheduler, torchs.SequentialLR):
        last = _total(scheduler._schedulers[-1])
        total = last and last + max(scheduler._milestones, default=0)
    else:
        total = max(filter(None, map(_total, nested_schedulers(scheduler))), default=None)
    return total and max(total - getattr(scheduler, "last_epoch", 0), 1)


def _total(scheduler: Any) -> int | None:
    is_polynomial = isinstance(scheduler, torchs.PolynomialLR)
    names = ("total_iters",) if is_polynomial else ("total_steps", "T_max")
    return next((int(total) for name in names if (total := getattr(scheduler, name, None))), None)


class Curve:
    def __init__(
        self, setup: Setup, steps: int | None, epochs: int | None, steps_per_epoch: int | None
    ) -> None:
        self._setup, self._scheduler = setup, setup.scheduler
        self._length = _own_length(setup.scheduler)
        self.checked: list[Finding | Skipped] = []
        self.unit = self._unit(steps, epochs, steps_per_epoch)
        per_epoch = 1 if self.unit == "epoch" else steps_per_epoch
        run = steps or (epochs * per_epoch if epochs and per_epoch else None)
        self.rates: list[list[float]] = [[rate] for rate in group_lrs(setup.groups)]
        if self._scheduler is None:
            self.rates = [rates * (run or 1) for rates in self.rates]
        elif needs_argument(self._scheduler):
            self.rates = [rates * (run or self._length or 1) for rates in self.rates]
            reason = "the scheduler's step takes a metric or the like, so only its start is known"
            self.checked.append(Skipped("later rates", reason))
        elif setup.optimizer is not None:
            self._dry_run(run)

    def _unit(self, steps: int | None, epochs: int | None, steps_per_epoch: int | None) -> str:
        scheduler = self._scheduler
        if getattr(scheduler, "unit", None) in ("step", "epoch"):
            return str(scheduler.unit)
        if steps or not epochs or isinstance(scheduler, torchs.OneCycleLR | torchs.CyclicLR):
            return "step"
        if not steps_per_epoch:
            return "epoch"
        if scheduler is None:
            return "step"
        is_usual = isinstance(scheduler, (*_USUALLY_BY_EPOCH, torchs.ReduceLROnPlateau))
        unit = "epoch" if (self._length <= epochs if self._length else is_usual) else "step"
        reason = f"taken to be once per {unit}; --steps says how often the run steps it"
        self.checked.append(Skipped("when the scheduler is stepped", reason))
        return unit

    def _dry_run(self, run: int | None) -> None:
        rows: list[list[float]] = []
        with user_errors("copying the scheduler"):
            dry_run = DryRun(self._setup)
        failure = None
        try:
            with without_side_effects():
                rows.extend(dry_run.run(run or self._length or _STEPS_OF_A_SAMPLE))
        except Exception as error:
            failure = Failure.of(error).text
        self.rates = [list(rates) for rates in zip(*rows, strict=True)]
        driven = getattr(dry_run.scheduler, "optimizer", dry_run.optimizer)
        if driven is not dry_run.optimizer:
            message = "the scheduler belongs to another optimizer, so these rates never move"
            hint = "Build the scheduler after the optimizer's last rebuild."
            self.checked.append(Finding("lr-mismatch", "error", message, hint))
        elif failure:
            where = f"{self.unit} {len(rows):,}" + (f" of {run:,}" if run else "")
            message = f"the run would crash at {where}, with {failure}"
            self._report("error" if run or self._length else "warning", message)
        elif run is None:
            shown = "the schedule's own length" if self._length else "a sample"
            reason = f"the curve is for {shown}; give the run's with --steps or --epochs"
            self.checked.append(Skipped("schedule-length", reason))
        elif fault := next(self._describe_mismatch(run), None):
            self._report(*fault)

    def _report(self, severity: Severity, message: str) -> None:
        self.checked.append(Finding("schedule-length", severity, message, _SAME_LENGTH))

    def _describe_mismatch(self, run: int) -> Iterator[tuple[Severity, str]]:
        groups = zip(self._setup.groups, self.rates, strict=True)
        moving = [rates for group, rates in groups if group["params"] and min(rates) != max(rates)]
        length, unit = self._length, self.unit
        if isinstance(self._scheduler, Schedule) and length and length < run:
            yield "warning", f"the schedule ends at {unit} {length:,} of {run:,}, and stays there"
        for rates in moving:
            yield from self._early_end(rates)
        if length and run < 0.95 * length:
            last = rounded((moving or self.rates)[0][-1])
            yield (
                "warning" if 2 * run <= length else "note",
                f"the run ends after {count(run, unit)} of a schedule for {length:,}, with the "
                f"rate still at {last}",
            )

    def _early_end(self, rates: list[float]) -> Iterator[tuple[Severity, str]]:
        """Judged by the curve, since a schedule made of a function states no length."""
        run, peak, parts = len(rates), max(rates), list(nested_schedulers(self._scheduler))

        def at(step: int) -> str:
            return f"at {self.unit} {step:,} of {run:,}"

        if (below := next((n for n, r in enumerate(rates) if r < -1e-9 * peak), None)) is not None:
            yield "error", f"the rate turns negative {at(below)}"
        last_moving = next((n for n in reversed(range(run)) if rates[n] > 1e-12 * peak), 0)
        if run - last_moving - 1 > max(1, _IDLE_SHARE * run):
            yield "warning", f"the rate reaches 0 {at(last_moving + 1)}, and nothing learns after"
        if any(isinstance(part, _PERIODIC) for part in parts):
            return
        has_cosine = any(isinstance(part, torchs.CosineAnnealingLR) for part in parts)
        last_part = max(getattr(self._scheduler, "_milestones", ()), default=0)
        for step in range(last_part + 1, run - 1):
            before, rate, after = rates[step - 1 : step + 2]
            if not before > rate <= after:
                continue
            # A restart jumps, or warms up in a line. A cosine comes up the way that it went down.
            is_mirrored = has_cosine and abs(after - before) <= 1e-3 * (after - rate)
            if is_mirrored or _is_round(rates[max(step - 2, 0) : step + 3]):
                low = "0" if rate <= 1e-12 * peak else rounded(rate)
                yield "warning", f"the rate reaches {low} {at(step)} and rises again"


def _is_round(rates: list[float]) -> bool:
    """Whether five rates bend upwards evenly, as they do at the bottom of a cosine."""
    bends = [a - 2 * b + c for a, b, c in zip(rates, rates[1:], rates[2:], strict=False)]
    return len(bends) == 3 and min(bends) > 0.7 * max(bends) > 0
