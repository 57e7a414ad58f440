"""The hooks into torch, which tell listeners what the script does.

The private parts of torch that they rely on are named nowhere else.
"""

from collections.abc import Callable
from typing import Any

from trainvet.loop.hooks.calls import CallHooks, CallListener
from trainvet.loop.hooks.loading import LoadingHooks, LoadingListener
from trainvet.loop.hooks.patcher import Patcher
from trainvet.loop.hooks.stepping import SteppingHooks, SteppingListener


class Hooks(Patcher):
    """The hooks into loaders, calls and steps, together. Compiled code runs eagerly under them."""

    def __init__(
        self,
        loading: LoadingListener,
        calls: CallListener,
        stepping: SteppingListener,
        on_failure: Callable[[Exception], None],
        should_cut: Callable[[Any], bool],
    ) -> None:
        super().__init__(on_failure)
        self._loading, self._calls, self._stepping = loading, calls, stepping
        self._should_cut = should_cut

    def install(self) -> None:
        LoadingHooks(self, self._loading, self._should_cut).install()
        SteppingHooks(self, self._stepping).install()
        CallHooks(self, self._calls).install()
        if self.missing:
            self._on_failure(AttributeError(f"this torch has no {', '.join(self.missing)}"))
