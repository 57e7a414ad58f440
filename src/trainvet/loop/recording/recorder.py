"""The record of a training loop, with the hooks and listeners that keep it."""

from collections.abc import Callable

from trainvet.loop.hooks.calls import CallHooks
from trainvet.loop.hooks.loading import LoadingHooks
from trainvet.loop.hooks.patcher import Patcher
from trainvet.loop.hooks.stepping import SteppingHooks
from trainvet.loop.recording.listeners import Calls, Loading, Steps
from trainvet.loop.recording.record import Record


class Recorder(Record):
    """Records from `install()` until `hooks.remove()`.

    Args:
        folder: Paths in findings are relative to it.
        on_failure: Called with an exception of the recorder's own. It must not return.
    """

    def __init__(self, folder: str, on_failure: Callable[[Exception], None]) -> None:
        super().__init__(folder)
        self.hooks, self._steps, self._on_failure = Patcher(on_failure), Steps(self), on_failure
        self.notice_manual_update = self._steps.notice_manual_update

    def install(self) -> None:
        LoadingHooks(self.hooks, Loading(self), lambda pass_: self.should_cut(pass_)).install()
        SteppingHooks(self.hooks, self._steps).install()
        CallHooks(self.hooks, Calls(self, self._steps)).install()
        if missing := self.hooks.missing:
            self._on_failure(AttributeError(f"this torch has no {', '.join(missing)}"))
