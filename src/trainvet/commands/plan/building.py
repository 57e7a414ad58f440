"""Building what a target leaves out, from the options of `plan`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

from trainvet.checks.setup.parameter_groups import IDLE_OPTION
from trainvet.core.errors import UsageError
from trainvet.core.validation import require_int
from trainvet.findings.finding import Finding
from trainvet.setups.dry_run import DryRun
from trainvet.setups.setup import Setup
from trainvet.training.arguments import choose
from trainvet.training.optimizers import make_optimizer, optimizer_options
from trainvet.training.schedules import make_schedule, schedule_type
from trainvet.user_code.target_options import Assignments, RawValue, assignments

_DEFAULT_OPTIMIZER, _DEFAULT_LR = "adamw", 0.001
_SCHEDULE_PREFIX = "schedule."  # before an option whose name the optimizer has too


@dataclass(frozen=True, slots=True)
class PlanOptions:
    optimizer: str | None
    lr: float | None
    options: Assignments
    schedule: str | None
    epochs: int | None
    steps_per_epoch: int | None
    warmup_steps: int
    steps: int | None

    def __post_init__(self) -> None:
        for name in ("epochs", "steps_per_epoch", "steps"):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name), 1)
        if self.warmup_steps and self.schedule is None:
            hint = "Add --schedule flat+cos, or flat+linear."
            raise UsageError("--warmup-steps belongs to a --schedule", hint)

    def complete(self, given: Setup) -> tuple[Setup, list[Finding]]:
        """The whole set-up, and the library's warnings about it."""
        for part, thing, flags, is_requested in (
            ("optimizer", given.optimizer, "--optimizer and --lr", self._wants_optimizer),
            ("scheduler", given.scheduler, "--schedule", self.schedule is not None),
        ):
            if thing is not None and is_requested:
                message = f"the target has its own {part}"
                raise UsageError(message, f"Leave out {flags}.")
        builds = given.optimizer is None and (
            self._wants_optimizer or self.options or self.schedule
        )
        name = (self.optimizer or _DEFAULT_OPTIMIZER) if builds else None
        of_optimizer, of_schedule = self._split_options(name)
        setup = replace(given)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if name:
                rate = _DEFAULT_LR if self.lr is None else self.lr
                setup.optimizer = make_optimizer(setup.model, name, rate, **of_optimizer)
            elif self.schedule:  # which would change the rates of the user's optimizer
                setup.optimizer = DryRun(given).optimizer
            if self.schedule:
                setup.scheduler = self._scheduler(setup.optimizer, self.schedule, of_schedule)
        return setup, [_idle_option(w.message) for w in caught if w.category is UserWarning]

    @property
    def _wants_optimizer(self) -> bool:
        return self.optimizer is not None or self.lr is not None

    def _split_options(self, optimizer: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
        own = optimizer_options(optimizer) if optimizer else []
        others = schedule_type(self.schedule).options if self.schedule else []
        choices = [*own, *(_SCHEDULE_PREFIX * (name in own) + name for name in others)]
        given = {
            choose("option", name, choices): value.literal()
            if isinstance(value, RawValue)
            else value
            for name, value in assignments(self.options, "--option").items()
        }
        return (
            {name: value for name, value in given.items() if name in own},
            {n.removeprefix(_SCHEDULE_PREFIX): v for n, v in given.items() if n not in own},
        )

    def _scheduler(self, optimizer: Any, name: str, options: dict[str, Any]) -> Any:
        kind, epochs, per_epoch = schedule_type(name), self.epochs, self.steps_per_epoch
        is_by_step = kind.unit == "step"
        if epochs is None and (self.steps or kind.build is None):
            epochs, per_epoch = (1, self.steps) if is_by_step else (self.steps or 1, None)
        if epochs is None or (is_by_step and per_epoch is None):
            hint = f"Pass --epochs{' and --steps-per-epoch' * is_by_step}."
            raise UsageError(f"{name} needs the length of the run", hint)
        return make_schedule(
            optimizer,
            name,
            epochs=epochs,
            steps_per_epoch=per_epoch,
            warmup_steps=self.warmup_steps,
            **options,
        )


def _idle_option(warning: object) -> Finding:
    problem = getattr(warning, "problem", str(warning))  # torch's own warnings have no fields
    return IDLE_OPTION(problem.rstrip("."), hint=getattr(warning, "hint", None) or None)
