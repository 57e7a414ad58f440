"""Running a script only until it has built what a command needs."""

import sys
import time
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import nn

from trainvet.launch.job import Link
from trainvet.loop import frameworks
from trainvet.loop.cut import Cut
from trainvet.loop.events import Backward, Forward, Pass, Update
from trainvet.loop.frames import users_frames
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.setups.groups import count_values
from trainvet.user_code.usual_causes import frames_of

# For a loader that is built only after many epochs, or after the last.
_PATIENT_STEPS = 500
_PATIENT_SECONDS = 30.0
_PATIENT_UPDATES_PER_PASS = 3


def run_until(
    recorder: Recorder,
    link: Link,
    is_ready: Callable[[], bool],
    stop: Callable[[], NoReturn],
    *,
    steps: int,
    is_patient: bool,
) -> None:
    """Call `stop` as soon as `is_ready` says so, and at the latest after this many updates.

    Passes are cut short meanwhile, since a validation loader may be built only after the first.
    If `is_patient`, a loop over epochs may go on for longer.
    """

    def stop_in_plain_mode(_reason: object = None) -> NoReturn:
        """The script may be in a mode that would change what a dataset computes."""
        with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
            stop()

    stopper = recorder.add(_StopWhenReady(recorder, is_ready, steps, stop_in_plain_mode))
    cut = (_PatientCut if is_patient else Cut)(
        recorder,
        steps=_PATIENT_STEPS if is_patient else steps,
        full_epochs=False,
        is_satisfied=lambda: not is_patient or stopper.seconds_of_training > _PATIENT_SECONDS,
        on_change=link.mark_rehearsed,
        on_stop=stop_in_plain_mode,
    )
    for observer in (cut, *frameworks.observers(recorder, cut)):
        recorder.add(observer)


def find_unused_model(recorder: Recorder, error: BaseException | None) -> None:
    """Tell the recorder of the largest model that a script has built, and never got to call."""
    frames = list(users_frames(frames_of(error) if error else ()))
    scopes = [vars(sys.modules["__main__"]), *(frame.f_locals for frame in reversed(frames))]
    values = (value for scope in scopes for value in scope.values())
    built = [v for v in values if issubclass(type(v), nn.Module) and "_modules" in vars(v)]
    sizes = {model: count_values(model.parameters()) for model in built}
    if any(sizes.values()):
        recorder.parts.add_call(max(sizes, key=sizes.__getitem__))
        recorder.parts.look_again()
        recorder.names.look_for([*recorder.parts.models, *recorder.parts.optimizers], frames)


class _PatientCut(Cut):
    """Spends its steps on many epochs, and not on long ones."""

    def updates_left(self, pass_: Pass) -> int:
        own = pass_.first_step + _PATIENT_UPDATES_PER_PASS - self._recorder.step
        return min(super().updates_left(pass_), own)


class _StopWhenReady(Observer):
    def __init__(
        self,
        recorder: Recorder,
        is_ready: Callable[[], bool],
        steps: int,
        stop: Callable[[], NoReturn],
    ) -> None:
        self._recorder, self._is_ready, self._steps, self._stop = recorder, is_ready, steps, stop
        self._first_update_at: float | None = None

    @property
    def seconds_of_training(self) -> float:
        return time.monotonic() - self._first_update_at if self._first_update_at else 0.0

    def before_forward(self, forward: Forward) -> None:
        self._look()

    def after_backward(self, backward: Backward) -> None:
        self._look()

    def after_update(self, update: Update) -> None:
        self._first_update_at = self._first_update_at or time.monotonic()
        self._look()
        if self._recorder.step > self._steps and not self._recorder.epochs[1:]:
            self._stop()  # Patience would not help in a loop that counts steps.

    def _look(self) -> None:
        if self._is_ready():
            self._stop()
