"""A recorder in a script that trainvet has started."""

from typing import NoReturn

from torch import Tensor

from trainvet.launch.job import Link
from trainvet.loop.events import Backward, Update
from trainvet.loop.observer import Observer
from trainvet.loop.recording.recorder import Recorder


def linked_recorder(folder: str, link: Link) -> Recorder:
    """Return a recorder that tells the command how far the script is. Its hooks are not installed.

    If the recorder itself fails, its exception is the answer.
    """

    def fail(error: Exception) -> NoReturn:
        link.claim(recorder.rank, recorder.world_size)
        link.finish(error)

    recorder = Recorder(folder, fail)
    recorder.add(_Progress(recorder, link))
    return recorder


class _Progress(Observer):
    def __init__(self, recorder: Recorder, link: Link) -> None:
        self._recorder, self._link = recorder, link

    def before_backward(self, backward: Backward, roots: list[Tensor]) -> None:
        if not self._recorder.backwards:
            self._link.claim(self._recorder.rank, self._recorder.world_size)

    def after_update(self, update: Update) -> None:
        self._link.progress(self._recorder.step)
