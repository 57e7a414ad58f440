"""Where each update's values go: into the log, and to what looks for spikes."""

from collections import deque
from collections.abc import Callable

from trainvet.core.curves import Point
from trainvet.loop.watching.log import StepLog
from trainvet.loop.watching.summary import WatchSummary
from trainvet.stats.curves.curve_events import CurveEvents
from trainvet.stats.curves.spikes import Spike, SpikeDetector

_RECENT_POINTS = 200


class Curve:
    def __init__(self, out: str, summary: WatchSummary, warn: Callable[[str], None]) -> None:
        self._out, self._summary, self._warn = out, summary, warn
        self._events, self._shared_spikes = CurveEvents(), SpikeDetector()
        summary.facts.append(self._events)
        self.recent = deque[Point](maxlen=_RECENT_POINTS)
        self._log: StepLog | None = None
        self._can_log = True

    def spike_at(self, point: Point, shares_gradients: bool) -> tuple[Spike | None, bool]:
        """Return a spike that should get an incident, and whether all ranks have seen it.

        Each rank has a loss of its own, so they can agree only on the gradient.
        """
        own = self._events.add(point)
        shared = self._shared_spikes.add(point._replace(loss=None)) if shares_gradients else None
        spike = (own or shared) if shared or not self._summary.rank else None
        return spike, shared is not None

    def add(self, point: Point) -> None:
        self.recent.append(point)
        if self._summary.rank or not self._can_log:
            return
        try:
            if self._log is None:
                self._log = StepLog(self._out)
                self._summary.log = self._log.path
            self._log.add(point)
        except OSError as error:
            self._can_log = False
            self._warn(f"its log in {self._out} ends at step {point.step}: {error.strerror}")

    def close(self) -> None:
        if self._log:
            self._log.close()
