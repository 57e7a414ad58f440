"""Where a rehearsal cuts each pass over a loader, and where it stops the script.

The first two epochs get a fifth of the steps each. Later ones get one update, so that a script of a
dozen epochs reaches its end, where it may test and save.
"""

import re
import threading
import time
from collections.abc import Callable
from typing import Literal

from torch import Tensor

from trainvet.loop.events import Backward, Forward, Pass, Update
from trainvet.loop.frames import innermost_users_frame, site_here, site_of, users_frames
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.source.stages import intervals
from trainvet.loop.source.syntax import loops_around

StopReason = Literal["steps", "enough", "no update"]

_MIN_UPDATES_PER_PASS = 3
_EVALUATION_BATCHES = 3
# Limits for what may only look stuck: accumulation, or losses that are summed before `backward`.
_MAX_BACKWARDS_PER_UPDATE = 256
_MAX_DISCARDED_BACKWARDS = 66
_MAX_BATCHES_PER_BACKWARD = 32
_MAX_EPOCHS_WITHOUT_BACKWARD = 12
# A pass that feeds no model may compute a mean, and one before training may extract features. The
# script needs all of those, so they are cut only if they are slow.
_IDLE_SECONDS = 2.0
_ENOUGH_SECONDS = 5.0
_SECONDS_AFTER_LAST_STEP = 60.0


class Cut(Observer):
    """Ends passes early, and stops the script once it has made enough updates.

    Args:
        steps: The most updates that the script may make.
        full_epochs: Cut no pass. The script is stopped in its second epoch, after `steps` of it.
        is_satisfied: Says whether the script has validated and saved, so that a slow one may stop.
        on_change: Called when the run stops being what a real one would be.
        on_stop: Ends the script, and does not return.
    """

    def __init__(
        self,
        recorder: Recorder,
        *,
        steps: int,
        full_epochs: bool,
        is_satisfied: Callable[[], bool],
        on_change: Callable[[], None],
        on_stop: Callable[[StopReason], None],
    ) -> None:
        self._recorder, self._steps, self._full_epochs = recorder, steps, full_epochs
        self._is_satisfied, self._on_change, self._on_stop = is_satisfied, on_change, on_stop
        self._started: dict[Pass, float] = {}
        self._first_update_at = self._last_update_at = 0.0
        recorder.should_cut = self.cuts

    def cuts(self, pass_: Pass) -> bool:
        if pass_.was_cut:
            return True
        if self._full_epochs or pass_.batches == pass_.length or not self._has_had_enough(pass_):
            return False
        if pass_.is_open and _expects_an_end():
            pass_.was_cut = True
            self._on_change()
        return pass_.was_cut

    def is_about_to_cut(self, pass_: Pass) -> bool:
        """Whether the coming batch is the last, once the first epoch has run as a real one does."""
        if self._full_epochs or pass_.batches + 1 == pass_.length or not self._epochs_before(pass_):
            return False
        if pass_.is_evaluation:
            return pass_.batches + 1 == _EVALUATION_BATCHES and _expects_an_end()
        return pass_.is_training and self.updates_left(pass_) == 1 and _expects_an_end()

    def updates_left(self, pass_: Pass) -> int:
        """Return how many more updates this pass gets, if it is one of training."""
        recorder = self._recorder
        quota = max(self._steps // 5, _MIN_UPDATES_PER_PASS)
        if any(id(o) not in recorder.parts.stepped for o in recorder.parts.optimizers):
            quota *= 2  # a GAN's generator may be stepped only after several of its critic's steps
        elif self._epochs_before(pass_) >= 2 and recorder.world_size == 1:
            quota = 1
        # It takes more steps to tell whether a scaler will ever stop skipping them.
        quota += sum(update.is_skipped for update in recorder.updates[pass_.first_step :])
        return min(pass_.first_step + quota, self._steps) - recorder.step

    def _has_had_enough(self, pass_: Pass) -> bool:
        recorder = self._recorder
        if pass_.is_training:
            return self._has_trained_enough(pass_)
        is_slow = time.monotonic() - self._started[pass_] > _IDLE_SECONDS
        if pass_.forwards and not pass_.forwards_in_training:
            # The clock would not cut all ranks at the same batch.
            may_be_needed = not (recorder.updates or is_slow or recorder.world_size > 1)
            return pass_.batches >= _EVALUATION_BATCHES and not may_be_needed
        return pass_.batches >= _MAX_BATCHES_PER_BACKWARD and (pass_.forwards > 0 or is_slow)

    def _has_trained_enough(self, pass_: Pass) -> bool:
        recorder = self._recorder
        recorder.notice_manual_update()
        # At half of what stops the script, since the step may come at the end of the pass.
        if pending := [b for b in recorder.pending if pass_ in (x.of for x in b.batches)]:
            is_lost = sum(b.is_discarded for b in pending) >= _MAX_DISCARDED_BACKWARDS // 2
            return is_lost or len(pending) >= _MAX_BACKWARDS_PER_UPDATE // 2
        if self.updates_left(pass_) > 0:
            return False
        return recorder.step >= self._steps or not (_is_the_only_loop() or self._awaits(pass_))

    def _awaits(self, pass_: Pass) -> bool:
        """Whether the first epoch must go on, to a validation or a save due every N steps."""
        if self._epochs_before(pass_):
            return False
        done = min(pass_.batches, self._recorder.step - pass_.first_step)
        return any(done <= interval < self._steps for _, interval in intervals())

    def _epochs_before(self, pass_: Pass) -> int:
        return sum(epoch.first_step < pass_.first_step for epoch in self._recorder.epochs)

    def on_pass_start(self, pass_: Pass) -> None:
        self._started[pass_] = time.monotonic()
        recorder = self._recorder
        if not recorder.has_trained:
            alike = [p for p in recorder.passes if p.loader.dataset is pass_.loader.dataset]
            if sum(p.forwards_in_training > 0 for p in alike) >= _MAX_EPOCHS_WITHOUT_BACKWARD:
                self._on_stop("no update")

    def after_update(self, update: Update) -> None:
        self._last_update_at = time.monotonic()
        if not update.step:
            self._first_update_at = self._last_update_at

    def before_update(self, update: Update) -> None:
        if not update.step:
            self._on_change()
        # Without a backward pass of its own, it may be the second optimizer of the last step.
        recent = self._recorder.updates[-len(self._recorder.parts.stepped) :]
        is_repeated = any(u.optimizer is update.optimizer and not u.backwards for u in recent)
        if update.backwards or is_repeated:
            self._stop_after_last_step()

    def before_forward(self, forward: Forward) -> None:
        is_late = time.monotonic() - self._last_update_at > _SECONDS_AFTER_LAST_STEP
        if is_late and not self._full_epochs:  # such as sampling without end
            self._stop_after_last_step()

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        """Stop the script here, and not at an update, so that what follows the last one runs."""
        self._stop_after_last_step()
        recorder, pending = self._recorder, self._recorder.pending
        discarded = sum(earlier.is_discarded for earlier in pending)
        is_never_stepped = discarded >= _MAX_DISCARDED_BACKWARDS and not recorder.updates
        is_stuck = len(pending) >= _MAX_BACKWARDS_PER_UPDATE
        if is_stuck or (is_never_stepped and recorder.parts.optimizers):
            self._on_stop("no update")
        is_slow = time.monotonic() - self._first_update_at > _ENOUGH_SECONDS
        passes = [batch.of for batch in backward.batches if not batch.of.is_training]
        # The clock would not stop all ranks at the same step.
        may_stop = is_slow and recorder.world_size == 1 and not self._full_epochs
        if may_stop and any(self._epochs_before(p) >= 2 for p in passes) and self._is_satisfied():
            self._on_stop("enough")

    @property
    def _last_step(self) -> float:
        if not self._full_epochs:
            return self._steps
        epochs = self._recorder.epochs
        if not epochs or epochs[0].length is None:
            return self._steps
        return epochs[1].first_step + self._steps if epochs[1:] else float("inf")

    def _stop_after_last_step(self) -> None:
        if self._recorder.step >= self._last_step:
            self._on_stop("steps")


def _is_the_only_loop() -> bool:
    """Whether no other pass would follow this one, as with a stream that is read once."""
    if threading.current_thread() is not threading.main_thread():  # it may only prefetch
        return False
    return sum(len(loops_around(site_of(frame))) for frame in users_frames()) == 1


def _expects_an_end() -> bool:
    """Return False for a bare `next(batches)`, whose caller would crash if it was cut."""
    frame = innermost_users_frame()
    is_bare = re.search(r"\bnext\([^,]*$|\bnext\([\w.]+\)|\.__next__\(", site_here().source)
    return not is_bare or frame is None or "StopIteration" in frame.f_code.co_names
