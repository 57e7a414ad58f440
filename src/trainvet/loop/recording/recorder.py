"""The record of a training loop, with the hooks and listeners that keep it."""

from collections.abc import Callable

from trainvet.loop.hooks import Hooks
from trainvet.loop.recording.listeners import Calls, Loading, Steps
from trainvet.loop.recording.record import Record


class Recorder(Record):
    """Records from `hooks.install()` until `hooks.remove()`.

    Args:
        folder: Paths in findings are relative to it.
        on_failure: Called with an exception of the recorder's own. It must not return.
    """

    def __init__(self, folder: str, on_failure: Callable[[Exception], None]) -> None:
        super().__init__(folder)
        self._steps = Steps(self)
        loading, calls = Loading(self), Calls(self, self._steps)
        self.hooks = Hooks(
            loading, calls, self._steps, on_failure, lambda pass_: self.should_cut(pass_)
        )

    def notice_manual_update(self) -> None:
        self._steps.notice_manual_update()
