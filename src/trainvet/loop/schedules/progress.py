"""One optimizer's way through the script's loops, and from that the length of the whole run."""

import math
from dataclasses import dataclass, field

from trainvet.loop.events import Batch, Pass
from trainvet.loop.schedules.loops import Limit, Loop
from trainvet.setups.setup import RunLength


@dataclass
class Progress:
    updates: int = 0
    epochs: list[tuple[Pass | None, int]] = field(default_factory=list)  # with its first update
    # How many batches, or turns of the innermost loop, make one update.
    accumulation: int | None = None
    _first: list[Loop] = field(default_factory=list)
    _second: list[Loop] = field(default_factory=list)
    _epoch: object = None

    def add(self, loops: list[Loop], batch: Batch | None) -> bool:
        """Count an update, and return whether it is the first of an epoch."""
        pass_ = batch.of if batch else None
        # A loop between the outermost and the innermost may count updates, and not epochs.
        epoch = pass_, loops[0].position if len(loops) > 1 else None
        is_new, self._epoch = epoch != self._epoch, epoch
        if is_new:
            self.epochs.append((pass_, self.updates))
        if self.updates == 0:
            self._first = loops
        elif self.updates == 1 and len(loops) == len(self._first):
            self._second = loops
            was, now = (side[-1].position if side else None for side in (self._first, loops))
            if was is not None and now is not None and now > was:
                self.accumulation = now - was
        self.updates += 1
        return is_new

    def run_length(self, has_ended: bool) -> RunLength:
        """Return the length in updates, as far as it can be told. It errs on the short side."""
        planned = self._planned()
        if not has_ended or planned.steps:
            return planned
        if not any(pass_ and pass_.was_cut for pass_, _ in self.epochs):
            return planned._replace(steps=self.updates, epochs=len(self.epochs))
        if len(self._first) == 2 and not any(loop.may_end_early for loop in self._first):
            return planned._replace(epochs=planned.epochs or len(self.epochs))
        return planned

    def min_updates(self, run: RunLength) -> int:
        """Return how many a run of unknown length has in any case."""
        first_epoch = self.epochs[1][1] if len(self.epochs) > 1 else self.updates
        return (run.epochs or 1) * (run.steps_per_epoch or first_epoch)

    def _planned(self) -> RunLength:
        if not (self._second and len(self._first) <= 2):
            return RunLength(steps_per_epoch=self._seen_per_epoch())
        *outer, inner = self._first
        whole = math.ceil if inner.steps_at_end else math.floor
        size = self.accumulation
        turns = inner.length and size and max(whole(inner.length / size), 1)
        if outer or inner.is_over_batches:
            epochs, per_epoch = outer[0].length if outer else 1, self._seen_per_epoch() or turns
            epochs = epochs if epochs and epochs >= len(self.epochs) else None
            run = RunLength(None, epochs, per_epoch)
        else:
            run = RunLength(turns)
        if not (limits := self._limits()):
            return run._replace(steps=run.total_steps)
        if None in limits:
            return RunLength()
        steps, per_epoch = min(filter(None, (run.total_steps, *limits))), run.steps_per_epoch
        return RunLength(steps, -(-steps // per_epoch) if per_epoch else None, per_epoch)

    def _seen_per_epoch(self) -> int | None:
        """Return the number of updates in the first epoch, if all of it has run."""
        if len(self.epochs) < 2 or ((pass_ := self.epochs[0][0]) and pass_.was_cut):
            return None
        return self.epochs[1][1]

    def _limits(self) -> list[int | None]:
        """Return the number of updates that each limit allows, or None where that is not clear."""
        loops = zip(self._first, self._second, strict=True)
        return [
            _updates_until(was, now)
            for first, second in loops
            for was, now in zip(first.limits, second.limits, strict=False)
        ]


def _updates_until(was: Limit, now: Limit) -> int | None:
    if was.counter is None or now.counter is None or not was.limit or was.limit < 0:
        return None
    pace = now.counter - was.counter
    return max(was.limit // pace, 1) if 0 <= was.counter <= pace and pace else None
