"""Passes each event on to the checks that stay on."""

from typing import Any

from torch import Tensor

from trainvet.core.curves import Point
from trainvet.loop.frames import Site
from trainvet.loop.watching.late.facts import NeverStepped
from trainvet.loop.watching.late.gradients import Skips, StaleGradients
from trainvet.loop.watching.late.graphs import Graphs
from trainvet.loop.watching.late.memory import follow_memory, gpu_bytes, resident_bytes
from trainvet.loop.watching.late.modes import Modes
from trainvet.loop.watching.late.run import Run
from trainvet.loop.watching.readings import Reading
from trainvet.stats.curves.dead_rates import DeadRates

_MAX_ACCUMULATION = 10_000
_MIN_BACKWARDS = 8  # of a run that has ended without an update


class LateChecks:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.modes, self._graphs = Modes(run), Graphs(run)
        self._skips, self._stale = Skips(run), StaleGradients(run)
        self._rates = DeadRates()
        # Generators, which are advanced after each update.
        self._followers = (
            self._graphs.updates,
            follow_memory(run, "the process's memory", resident_bytes),
            follow_memory(run, "the GPU's memory", gpu_bytes),
        )
        self._site = Site()  # of the last backward pass

    def before_backward(self, roots: list[Tensor]) -> None:
        self._graphs.before_backward(roots)
        if self._stale.is_following:
            self._stale.before_backward()

    def after_backward(self, site: Site) -> None:
        self._site = site
        if self._stale.is_following:
            self._stale.after_backward()
        if self._run.summary.backwards == _MAX_ACCUMULATION:
            self._look_for_no_update()

    def after_update(self, point: Point, site: Site, optimizer: Any, reading: Reading) -> None:
        """Advance each check. `optimizer` is None for an update by hand."""
        self.modes.after_update(optimizer, reading)
        self._skips.after_update(point, site, reading.scale)
        self._stale.after_update(optimizer, point, site)
        self._follow_rate(point)
        for follower in self._followers:
            next(follower, None)

    def _follow_rate(self, point: Point) -> None:
        """Tell of a rate that has fallen to 0. One that starts at 0 waits for the run's end."""
        rate = self._rates.add(point)
        if rate and rate.has_died and not rate.is_told:
            rate.is_told = True
            self._run.tell(rate)

    def end(self, has_crashed: bool) -> None:
        self._run.summary.facts += [rate for rate in self._rates if not rate.is_told]
        self.modes.end()
        self._skips.end()
        if self._graphs.unconfirmed:
            self._run.tell(self._graphs.unconfirmed)
        if self._run.summary.backwards >= _MIN_BACKWARDS and not has_crashed:
            self._look_for_no_update()

    def _look_for_no_update(self) -> None:
        """Tell of an optimizer that is never stepped, if a model has run in train mode."""
        run = self._run
        if run.step or run.has(NeverStepped) or not self.modes.has_trained:
            return
        if run.models.parts().optimizers:
            origin = run.origin(self._site, "backward", "backward")
            run.tell(NeverStepped(0, origin, run.summary.backwards))
