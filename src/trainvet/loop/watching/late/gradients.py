"""Steps that a GradScaler skips in a row, and gradients that are applied twice."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainvet.core.curves import Point
from trainvet.loop.frames import Site
from trainvet.loop.watching.late.facts import SkippedRun, StaleStep
from trainvet.loop.watching.late.run import Run
from trainvet.loop.watching.readings import is_bad

_MIN_SKIPS = 10  # Each halves the scale.
_MIN_FIRST_SKIPS = 30  # A new scaler halves 65,536 until the gradients fit, which may be below 1.
_MIN_SKIPS_OF_A_WHOLE_RUN = 3
# After the first updates, only some are followed. A prime meets each branch of a loop in turn.
_ALWAYS_UNTIL, _INTERVAL = 100, 13


class Skips:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._running: dict[int, SkippedRun] = {}  # by optimizer
        self._last_stepped = -1  # Optimizers are numbered in order, so a later one is new.

    def after_update(self, point: Point, site: Site, scale: float) -> None:
        """Count a skip for bad gradients. One for a bad loss is an incident, and ends the run."""
        run, skips = self._run, self._running.get(point.optimizer)
        if not point.is_skipped:
            self._last_stepped = max(self._last_stepped, point.optimizer)
        if not (point.is_skipped and is_bad(point.gradient_norm)) or is_bad(point.loss):
            if skips:
                self._running.pop(point.optimizer).has_ended = not point.is_skipped
            return
        if skips is None:
            if scale == 1:  # There is no scaler.
                return
            origin = run.origin(site, "update", "step")
            is_at_start = point.optimizer > self._last_stepped
            skips = SkippedRun(point.step, origin, scale, is_at_start, scale)
            self._running[point.optimizer] = skips
        skips.count, skips.last_step = skips.count + 1, point.step
        skips.last_scale = min(skips.last_scale, scale)  # A scale of 0 is read as 1.
        is_searching = skips.is_at_start and scale < skips.first_scale
        if skips.count == (_MIN_FIRST_SKIPS if is_searching else _MIN_SKIPS):
            self._tell(skips)

    def end(self) -> None:
        for skips in self._running.values():
            if skips.is_at_start and skips.count >= _MIN_SKIPS_OF_A_WHOLE_RUN:
                self._tell(skips)

    def _tell(self, skips: SkippedRun) -> None:
        """Keep one such fact, and replace it only if training went on after it."""
        facts = self._run.summary.facts
        told = [fact for fact in facts if isinstance(fact, SkippedRun)]
        if all(fact.has_ended for fact in told):
            facts[:] = [fact for fact in facts if fact not in told]
            self._run.tell(skips)


class StaleGradients:
    """Follows one gradient from an update to the next, by its version, which needs no wait.

    It is stale if the backward passes, and nothing else, have changed it since it was applied.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        # No tensor is held weakly, since `swap_tensors` then raises, as in `to` for some models.
        self._owner: Callable[[], Any] = lambda: None  # the optimizer
        self._gradient: int | None = None  # its id, until the script changes it
        self._version = self._applied_version = 0
        self._optimizer = 0  # that has applied it
        self._is_on = True
        self.is_following = False

    def _current(self) -> Tensor | None:
        if self._gradient is None or (owner := self._owner()) is None:
            return None
        gradient = _followed_gradient(owner)
        return gradient if id(gradient) == self._gradient else None

    def before_backward(self) -> None:
        gradient = self._current()
        if gradient is None or gradient._version != self._version:
            self._gradient = None
        elif not gradient.any():
            # `.data.zero_()` leaves the version as it was. Looking at each step would be a wait.
            self._gradient, self._is_on = None, False

    def after_backward(self) -> None:
        if (gradient := self._current()) is not None:
            self._version = gradient._version

    def after_update(self, optimizer: Any, point: Point, site: Site) -> None:
        is_due = point.step < _ALWAYS_UNTIL or point.step % _INTERVAL == 0
        if not (is_due or self.is_following):
            return
        number, self.is_following = point.optimizer, is_due
        # With several optimizers, one's backward pass may rightly add to another's old gradients.
        self._is_on &= number == 0 or len(self._run.models.optimizers) == 1
        has_grown = self._current() is not None and self._version != self._applied_version
        if self._is_on and has_grown and number == self._optimizer:
            self._run.tell(StaleStep(self._run.step, self._run.origin(site, "update", "step")))
            self._is_on = False
        self._gradient, self._optimizer = None, number
        if self._is_on and optimizer and is_due:
            gradient = _followed_gradient(optimizer)
            if type(gradient) is Tensor and not gradient.is_sparse:
                self._owner, self._gradient = weakref.ref(optimizer), id(gradient)
                self._version = self._applied_version = gradient._version


def _followed_gradient(optimizer: Any) -> Tensor | None:
    """Return that of the last parameter in its first group."""
    return next((p.grad for group in optimizer.param_groups for p in group["params"][-1:]), None)
