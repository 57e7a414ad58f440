"""Learning-rate schedules by name. Each knows the length of its run, and its unit."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR, OneCycleLR, ReduceLROnPlateau

from trainvet.core.errors import UsageError
from trainvet.core.text import count
from trainvet.core.validation import require_int
from trainvet.setups.groups import base_lr
from trainvet.training.argument_checks import choose, parameter_names, require_non_negative, warn
from trainvet.training.framework_wrappers import is_stepped_by_accelerate

_MIN_FACTOR = 0.001


class RunPlan(NamedTuple):
    name: str
    unit: str
    length: int
    warmup: int


class Schedule(LRScheduler):
    """Keeps its last learning rate past the end. Attributes are saved, so all are plain values."""

    _holds_last_lr = True  # read by the check `schedule-length`

    def __init__(self, optimizer: Optimizer, run: RunPlan, **options: Any) -> None:
        self.name, self.unit, self.total_steps = run.name, run.unit, run.length
        super().__init__(optimizer, **options)

    def step(self, *arguments: Any, **keywords: Any) -> None:
        if self.last_epoch + 1 < self.total_steps:
            super().step(*arguments, **keywords)
            return
        self.last_epoch += 1
        # A loop steps once more after its last batch or epoch.
        if self.last_epoch == self.total_steps + 1:
            hint = f"Step it once per {self.unit}."
            if is_stepped_by_accelerate():
                hint += " Leave it out of accelerator.prepare, which steps it once for each rank."
            warn(
                f"The schedule {self.name} is for {count(self.total_steps, self.unit)}, and was "
                "stepped more often: it holds its last learning rate.",
                hint,
            )


class Steps(Schedule, MultiStepLR):
    def __init__(
        self,
        optimizer: Optimizer,
        run: RunPlan,
        milestones: Iterable[int] | int = (10,),
        gamma: float = 0.2,
    ) -> None:
        listed = milestones if isinstance(milestones, Iterable) else [milestones]
        epochs = [require_int("a milestone", epoch, 0) for epoch in listed]
        if not any(epoch < run.length for epoch in epochs):
            warn(
                f"No milestone of {epochs} falls inside a run of {count(run.length, 'epoch')}, "
                "so the learning rate never drops."
            )
        gamma = require_non_negative("gamma", gamma)
        super().__init__(optimizer, run, milestones=epochs, gamma=gamma)


class FlatThenDecay(Schedule):
    def __init__(self, optimizer: Optimizer, run: RunPlan, decay: str = "all") -> None:
        is_for_all = choose("decay", decay, ("all", "multiplied")) == "all"
        self.decays = [is_for_all or "lr_mult" in group for group in optimizer.param_groups]
        if not any(self.decays):
            hint = "Pass lr_mult to make_optimizer, or leave decay out."
            raise UsageError("decay='multiplied', but no group is multiplied", hint)
        super().__init__(optimizer, run)

    def get_lr(self) -> list[Any]:
        falling = max(1, 3 * self.total_steps // 10)
        done = max(0, self.last_epoch - (self.total_steps - falling) + 1)
        factor = 0.01 ** (done / falling)
        pairs = zip(self.base_lrs, self.decays, strict=True)
        return [lr * factor if decays else lr for lr, decays in pairs]


class FlatThenAnneal(Schedule):
    def __init__(self, optimizer: Optimizer, run: RunPlan) -> None:
        self.warmup_steps = run.warmup
        self.flat_until = (7 * run.length - 10) / 10  # 0.7 × 90 is 62.99999999999999
        if run.warmup > max(self.flat_until, 0):
            raise UsageError(
                f"a warm-up of {count(run.warmup, 'step')} outlasts the flat part of {run.name}, "
                f"in a run of {run.length:,}",
                f"Use at most {max(int(self.flat_until), 0):,} warm-up steps.",
            )
        super().__init__(optimizer, run)

    def get_lr(self) -> list[Any]:
        step = self.last_epoch
        if step < self.warmup_steps:
            factor = step / self.warmup_steps
        else:
            done = max(0, step - self.flat_until) / (self.total_steps - self.flat_until)
            left = (1 + math.cos(math.pi * done)) / 2 if self.name == "flat+cos" else 1 - done
            factor = max(_MIN_FACTOR, left)
        return [lr * factor for lr in self.base_lrs]


class OneCycle(Schedule, OneCycleLR):
    def __init__(self, optimizer: Optimizer, run: RunPlan, **options: Any) -> None:
        peaks = [base_lr(group) for group in optimizer.param_groups]
        if options.get("pct_start", 0) * run.length == 1:
            raise ValueError("pct_start leaves one step for the rise, and torch divides by zero")
        super().__init__(optimizer, run, max_lr=peaks, total_steps=run.length, **options)
        # torch 2.3 keeps a function in the state, where later releases keep its name.
        vars(self).pop("anneal_func", None)
        self._anneal_func_type = options.get("anneal_strategy", "cos")

    def anneal_func(self, start: float, end: float, share: float) -> Any:
        return getattr(self, f"_annealing_{self._anneal_func_type}")(start, end, share)


class Plateau(Schedule, ReduceLROnPlateau):
    def __init__(self, optimizer: Optimizer, run: RunPlan, **options: Any) -> None:
        super().__init__(optimizer, run, **{"patience": 2, "threshold": 0.01, **options})


class _Kind(NamedTuple):
    build: Callable[..., Schedule] | None
    unit: str
    options: list[str]


# The arguments of torch's schedulers that are not the caller's to set.
_RESERVED = ("optimizer", "max_lr", "total_steps", "epochs", "steps_per_epoch", "last_epoch")
_SCHEDULES = {
    "none": _Kind(None, "epoch", []),
    "steps": _Kind(Steps, "epoch", ["milestones", "gamma"]),
    "flat+decay": _Kind(FlatThenDecay, "epoch", ["decay"]),
    "flat+linear": _Kind(FlatThenAnneal, "step", []),
    "flat+cos": _Kind(FlatThenAnneal, "step", []),
    "one-cycle": _Kind(OneCycle, "step", parameter_names(OneCycleLR, *_RESERVED)),
    "reduceplateau": _Kind(Plateau, "epoch", parameter_names(ReduceLROnPlateau, *_RESERVED)),
}


def schedule_type(name: str) -> _Kind:
    return _SCHEDULES[choose("schedule", name, _SCHEDULES)]


def make_schedule(
    optimizer: Optimizer,
    name: str,
    *,
    epochs: int,
    steps_per_epoch: int | None = None,
    warmup_steps: int = 0,
    **options: Any,
) -> Schedule | None:
    """Build a learning-rate scheduler for a run of known length.

    >>> optimizer = torch.optim.SGD(torch.nn.Linear(3, 2).parameters(), lr=0.1)
    >>> scheduler = make_schedule(optimizer, "flat+cos", epochs=9, steps_per_epoch=5)
    >>> scheduler.unit, scheduler.get_last_lr()
    ('step', [0.1])

    Args:
        optimizer: The optimizer. Each group's `lr` is the peak of its schedule.
        name: "steps", "flat+decay", "flat+linear", "flat+cos", "one-cycle", "none", or
            "reduceplateau", whose `step` takes the metric.
        epochs: The length of the run.
        steps_per_epoch: The length of the train loader, for schedules that change at every step.
        warmup_steps: The linear warm-up of "flat+linear" and "flat+cos".
        **options: The schedule's own, such as `milestones` and `gamma` for "steps".

    Returns:
        A torch scheduler to step once per its `.unit` ("step" or "epoch"), or None for "none".
    """
    name = choose("schedule", name, _SCHEDULES)
    kind = _SCHEDULES[name]
    options = {choose(f"option of {name}", key, kind.options): v for key, v in options.items()}
    length = require_int("epochs", epochs, 1)
    if kind.unit == "step":
        if steps_per_epoch is None:
            message = f"{name} changes with every step, so it needs steps_per_epoch"
            raise UsageError(message, "That is the length of the train loader.")
        length *= require_int("steps_per_epoch", steps_per_epoch, 1)
    warmup = require_int("warmup_steps", warmup_steps, 0)
    if warmup and kind.build is not FlatThenAnneal:
        hint = "Only flat+linear and flat+cos have a warm-up."
        warn(f"{name} ignores warmup_steps={warmup}.", hint)
    if kind.build is None:
        return None
    if not isinstance(optimizer, Optimizer):
        message = f"a schedule needs a torch optimizer, and got a {type(optimizer).__name__}"
        raise UsageError(message)
    if optimizer.state and "initial_lr" in optimizer.param_groups[0]:
        warn(
            "This optimizer is part-way through a schedule, and the new one starts from step 0.",
            "To resume a run, build the schedule first and load afterwards.",
        )
    try:
        return kind.build(optimizer, RunPlan(name, kind.unit, length, warmup), **options)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(f"{name} refuses {options}: {error}") from error
