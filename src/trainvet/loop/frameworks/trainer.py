"""What a rehearsal does with any trainer.

A trainer counts batches and steps to know when to validate, save and step its schedulers, so a
loader that ends early would make it skip all that. Its own switches end its epochs instead.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from trainvet.loop.cut import Cut
from trainvet.loop.events import Backward, Pass, Update
from trainvet.loop.frames import Site, objects_running
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder
from trainvet.setups.setup import RunLength

# Training is then ended, so that what follows it runs too: loading the best weights, or a test.
_EPOCHS = 2


class TrainerObserver(Observer, ABC):
    method: ClassVar[str]  # of the trainer, which is running while it trains

    def __init__(self, recorder: Recorder, cut: Cut | None) -> None:
        self._recorder, self._cut = recorder, cut
        self.length: RunLength | None = None  # of the first training
        self._trainer: Any = None
        self._epoch: object = None
        self._starts: list[int] = []  # the first step of each of its epochs

    @abstractmethod
    def is_trainer(self, value: object) -> bool: ...

    @abstractmethod
    def length_of(self, trainer: Any) -> RunLength: ...

    def start_epoch(self, trainer: Any) -> None:
        """Undo what was meant only for the end of the epoch before."""

    @abstractmethod
    def epoch_of(self, trainer: Any) -> object:
        """Return a value that differs from one epoch to the next."""

    @abstractmethod
    def is_at_last_batch(self, trainer: Any) -> bool: ...

    @abstractmethod
    def end_epoch(self, trainer: Any, is_first: bool) -> None:
        """Make this batch the last, and bring forward the validation and the save."""

    @abstractmethod
    def end_training(self, trainer: Any) -> None: ...

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        trainer = next(filter(self.is_trainer, objects_running(self.method)), None)
        if trainer is not self._trainer:
            self._trainer, self._epoch, self._starts = trainer, None, []
        if trainer is not None and self._epoch != (epoch := self.epoch_of(trainer)):
            self.length = self.length or self.length_of(trainer)
            self._epoch = epoch
            self._starts.append(backward.step)
            self.start_epoch(trainer)

    def after_update(self, update: Update) -> None:
        if self._cut is None or (trainer := self._trainer) is None:
            return
        if not self.is_at_last_batch(trainer):
            if _updates_left(self._cut, self._starts[-1]) > 0:
                return
            for batch in self._recorder.batches:
                batch.of.was_cut = True
        self.end_epoch(trainer, len(self._starts) == 1)
        # While a scaler skips, it takes more steps to tell whether it will ever stop.
        is_enough = len(self._starts) >= _EPOCHS and not update.is_skipped
        if is_enough or _updates_left(self._cut, self._recorder.step) <= 0:
            self.end_training(trainer)


def _updates_left(cut: Cut, first_step: int) -> int:
    """Return the quota of an epoch. That is not always one pass, since loaders may be cycled."""
    return cut.updates_left(Pass(None, Site(), first_step, None))
