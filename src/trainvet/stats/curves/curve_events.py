"""The spikes that a run has had so far, in bounded memory."""

from trainvet.core.curves import Point
from trainvet.stats.curves.spikes import Spike, SpikeDetector

_MAX_SPIKES = 100


class CurveEvents:
    def __init__(self) -> None:
        self.spikes: list[Spike] = []  # the first ones, and the latest
        self.spike_count = 0
        self._detector = SpikeDetector()

    def add(self, point: Point) -> Spike | None:
        """Return the spike that starts at this point, if one does. Later points update it."""
        if spike := self._detector.add(point):
            self.spikes[_MAX_SPIKES:] = [spike]
            self.spike_count += 1
        return spike
