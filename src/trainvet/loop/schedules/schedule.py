"""One scheduler: how the script steps it, and what it was built for."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from torch.optim import lr_scheduler

from trainvet.loop.events import Update
from trainvet.loop.frames import Site
from trainvet.loop.schedules.source_lines import SchedulerLines
from trainvet.setups.groups import is_same_lr
from trainvet.setups.lr_curve import LRCurve
from trainvet.setups.setup import RunLength, Setup

_MAX_CURVE = 4000  # steps of the scheduler, which take a tenth of a second
_MAX_POSITIONS_KEPT = 32


@dataclass(eq=False)
class Schedule:
    scheduler: Any
    start: Setup  # with copies of the groups and the scheduler, as at the first update
    lines: SchedulerLines
    first_update: Update
    is_alone: bool  # no other scheduler drives its optimizer
    after_training: list[Site]  # the lines that step it only once the loops are over
    before_update: list[Site]  # those that step it in the same loop as the update, but earlier
    run: RunLength = field(default_factory=RunLength)  # in updates
    min_updates: int = 0  # for a run of unknown length
    accumulation: int | None = None
    is_under_trainer: bool = False
    # How far it has moved from one update to the next: within an epoch, and into the next.
    _within: Counter[float] = field(default_factory=Counter)
    _across: Counter[float] = field(default_factory=Counter)
    _lrs: dict[float, list[float | None]] = field(default_factory=dict)  # by position
    _position: float | None = None
    has_rates_by_hand: bool = False  # they have changed while its position has not

    def add(self, update: Update, starts_epoch: bool, follows_skip: bool) -> None:
        # One that keeps no position stands still, and may only be seen to change the rates.
        if not isinstance(position := getattr(self.scheduler, "last_epoch", 0), int | float):
            return
        if self._position is not None and not follows_skip:
            (self._across if starts_epoch else self._within)[position - self._position] += 1
        self._position = position
        if position in self._lrs or len(self._lrs) < _MAX_POSITIONS_KEPT:
            self.has_rates_by_hand |= self._lrs.setdefault(position, update.lrs) != update.lrs

    @property
    def stands_still(self) -> bool:
        return set(self._within + self._across) == {0}

    @property
    def first_position(self) -> int:
        return int(min(self._lrs, default=0))

    @property
    def lr_at_zero(self) -> float | None:
        """The first group's rate before any step, where the scheduler has a formula for it."""
        rewound = copy.copy(self.start.scheduler)
        if isinstance(rewound, lr_scheduler.LambdaLR):
            return float(rewound.base_lrs[0] * rewound.lr_lambdas[0](0))
        if rewound is None or not hasattr(rewound, "_get_closed_form_lr"):
            return None
        rewound.last_epoch = 0
        return float(rewound._get_closed_form_lr()[0])

    @property
    def is_resumed(self) -> bool:
        return self.first_position > max(self.pace[1] if self.pace else 0, 1)

    @property
    def pace(self) -> tuple[str, int] | None:
        """The unit, "step" or "epoch", and how often it is stepped in each, if that is regular."""
        if not self._within and (self.run.steps_per_epoch or 1) > 1:
            return None  # with one update seen in each epoch, the two units look alike
        unit, moves = ("step", self._within) if any(self._within) else ("epoch", self._across)
        move = next(iter(moves), 0)
        is_regular = len(moves) == 1 and move > 0 and all(type(p) is int for p in self._lrs)
        return (unit, int(move)) if is_regular else None

    @property
    def extra_steps(self) -> int:
        """How often the whole run steps it after an epoch, besides after each update."""
        is_both = set(self._within) == {1} and set(self._across) == {2} and self.accumulation == 1
        return (self.run.epochs or 0) if is_both else 0

    @property
    def setup(self) -> Setup:
        """The set-up at the start, with the stepping that was seen."""
        if self.pace is None:
            return self.start
        (unit, times), stepping = self.pace, self.start.stepping
        length = stepping.length or self._length_of_function(unit)
        stepping = replace(stepping, unit=unit, pace=Fraction(times), length=length)
        return replace(self.start, stepping=stepping)

    @property
    def run_length(self) -> int | None:
        """The length of the whole run, in the unit in which the scheduler is stepped."""
        unit = self.setup.stepping.unit
        units = self.run.epochs if unit == "epoch" else unit and self.run.total_steps
        # One that is stepped before the update has had its first step.
        is_ahead = self.first_position > 0 and not self.is_resumed
        return units - is_ahead if units else None

    def curve(self, units: int) -> LRCurve:
        setup = self.setup
        return LRCurve(setup, units, None, None, max(_MAX_CURVE // setup.stepping.pace, 1))

    def explains_rates(self, curve: LRCurve) -> bool:
        """Whether the rates of the run were those of the curve, so that nothing else sets them."""
        first, pace = self.first_position, curve.setup.stepping.pace
        units = {(position - first) / pace: lrs for position, lrs in self._lrs.items()}
        return not self.has_rates_by_hand and all(
            is_same_lr(lr or 0.0, expected[int(unit)])
            for unit, lrs in units.items()
            for lr, expected in zip(lrs, curve.lrs, strict=False)
            if unit % 1 == 0 and unit < len(expected)
        )

    @property
    def first_cycle(self) -> int | None:
        """After how many steps a cosine first restarts, if its cycles do not grow."""
        is_restarting = isinstance(self.scheduler, lr_scheduler.CosineAnnealingWarmRestarts)
        return self.scheduler.T_0 if is_restarting and self.scheduler.T_mult == 1 else None

    @property
    def patience(self) -> int | None:
        is_plateau = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        return self.scheduler.patience if is_plateau else None

    @property
    def last_milestone(self) -> int | None:
        is_multi_step = isinstance(self.scheduler, lr_scheduler.MultiStepLR)
        return max(self.scheduler.milestones, default=None) if is_multi_step else None

    def _length_of_function(self, unit: str) -> int | None:
        """Return the length that a LambdaLR's function was made for, where that can be told."""
        if not isinstance(self.start.scheduler, lr_scheduler.LambdaLR):
            return None
        function, updates = self.start.scheduler.lr_lambdas[0], self.run.total_steps
        if type(stated := _arguments_of(function).get("num_training_steps")) is int:
            return stated
        is_suspect = unit == "epoch" and updates and updates >= 4 * (self.run.epochs or updates)
        return updates if is_suspect and updates and _spans(function, updates) else None


def _arguments_of(function: Any) -> dict[str, Any]:
    """Return what is bound to it: by a partial in transformers, and in a closure in diffusers."""
    if inspect.isfunction(function):
        return dict(inspect.getclosurevars(function).nonlocals)
    return dict(getattr(function, "keywords", {}))


def _spans(function: Callable[[int], float], length: int) -> bool:
    """Whether it is still high half way, and low at the end, as no exponential decay is."""
    try:
        factors = [function(length * eighths // 8) for eighths in range(9)]
    except Exception:  # such as a table with a rate for each epoch
        return False
    return factors[4] >= 0.4 * max(factors) and factors[8] < 0.15 * max(factors)
