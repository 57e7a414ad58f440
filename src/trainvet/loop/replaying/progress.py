"""The trial that is due, and the answer once none is."""

import time
from collections.abc import Callable
from typing import NoReturn

from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.replaying.batches.loaders import Loaders
from trainvet.loop.replaying.outcome import Replayed
from trainvet.loop.replaying.search import Search
from trainvet.loop.replaying.trials import History, Trial, Tried, UntriedError
from trainvet.loop.tracing.cause import Cause

_MAX_IDLE_EVENTS = 1500  # batches and backward passes, of which none has been a trial
_SECONDS_TO_STEP = 30.0
_SECONDS_TO_ESTIMATE = 3.0


class Progress:
    def __init__(
        self,
        recorder: Recorder,
        search: Search,
        loaders: Loaders,
        history: History,
        finish: Callable[[Replayed, History | None], NoReturn],
    ) -> None:
        self._recorder, self.search, self._loaders, self._finish = recorder, search, loaders, finish
        search.tried.update(history.tried)
        self._ends_script = history.ends_script
        self.trial: Trial | None = None
        self._failed_at: int | None = None  # the number of backward passes, if the last trial did
        self._has_failed = False  # any trial in this start
        self._idle = 0
        self._chosen_at = 0.0, 0  # the time and the step

    def choose(self) -> None:
        """Find the next trial, or else answer."""
        if self.trial is None and self._loaders.are_known:
            try:
                self._finish(self.search.result(), None)
            except UntriedError as untried:
                self.trial = untried.trial
                self._chosen_at = time.monotonic(), self._recorder.step

    @property
    def due(self) -> Trial | None:
        """The trial to make now, or None while the script runs as it would by itself."""
        self.choose()
        return self.trial if self.trial and self._recorder.step >= self.trial.first_step else None

    @property
    def fatal_cause(self) -> Cause | None:
        """The incident's cause if the script does not survive it, or else None."""
        return self.search.failure.cause if self._ends_script and self.search.failure else None

    def note(self, tried: Tried) -> None:
        assert self.trial
        if self._has_failed and self._is_left_over(tried.cause):
            self._finish(self.result_so_far(), History(self.search.tried, ends_script=True))
        self._has_failed |= bool(tried.fails)
        self.search.tried[self.trial] = tried
        self._failed_at = len(self._recorder.backwards) if tried.fails else None
        self.trial, self._idle = None, 0

    def _is_left_over(self, cause: Cause | None) -> bool:
        """Whether the bad value may be an earlier trial's, kept in a hidden state or an average.

        Only a new start of the script gets rid of it. An Inf from before looks like a mask's.
        """
        first = self.search.failure and self.search.failure.cause
        is_from_before = cause and cause.kind in ("outside", "state", "mask", "masked")
        return bool(is_from_before and cause and first and cause.origin != first.origin)

    def is_stuck(self) -> bool:
        """Count an event, and return whether the trial will not come, or not soon."""
        if self.trial is None or self.due:
            self._idle += 1
            return self._idle > _MAX_IDLE_EVENTS
        since, first_step = self._chosen_at
        seconds, done = time.monotonic() - since, self._recorder.step - first_step + 1
        expected = seconds * (self.trial.first_step - first_step) / done
        return seconds > _SECONDS_TO_ESTIMATE and expected > _SECONDS_TO_STEP

    @property
    def history(self) -> History:
        """What the next start needs to know, once the script has ended."""
        is_fatal = self._failed_at == len(self._recorder.backwards)
        return History(self.search.tried, self._ends_script or is_fatal)

    def result_so_far(self) -> Replayed:
        self.search.is_over = True
        return self.search.result()
