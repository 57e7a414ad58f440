"""Follows a real run from outside the model, and notices the step that goes wrong."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch

from trainvet.core.notices import say
from trainvet.findings import Skipped
from trainvet.loop.hooks.light import LightHooks
from trainvet.loop.hooks.patcher import Patcher
from trainvet.loop.incidents.pruning import after_pruning, prune
from trainvet.loop.watching.late.listener import LateChecks
from trainvet.loop.watching.late.run import Run
from trainvet.loop.watching.response.responder import Responder
from trainvet.loop.watching.steps import Steps
from trainvet.loop.watching.summary import WatchOptions, WatchSummary
from trainvet.user_code.usual_causes import frames_of


class Watcher:
    """It never raises an error of its own into the script: it warns, and stands aside.

    Args:
        on_change: Called at the first backward pass, at each incident and at the end.
        stop: Ends the script. If the script trains on, it is called again.
        inner: The hooks of a rehearsal, if it runs in one.
    """

    def __init__(
        self,
        options: WatchOptions,
        on_change: Callable[[WatchSummary], None],
        stop: Callable[[], NoReturn],
        inner: Patcher | None = None,
    ) -> None:
        self._on_change, self._out = on_change, options.out
        self._has_pruned = False
        self._warnings: set[str] = set()
        self._hooks = LightHooks(self._fail, inner)
        self._responder = Responder(options, self._warn, self._changed, stop)
        self.summary = self._responder.summary
        late = LateChecks(Run(options.folder, self.summary, self._responder.models, self._changed))
        self._steps = Steps(self._responder, late)
        self._has_ended = False

    def start(self) -> None:
        steps = self._steps
        try:
            self._hooks.install(steps.micro_steps, steps, steps, self._warn)
        except Exception as error:
            self._fail(error)
        if missing := self._hooks.missing:
            self._warn(f"torch {torch.__version__} has no {', '.join(missing)}, so less is watched")

    def end(self, error: BaseException | None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        if not self._hooks.is_off:
            is_anomaly = isinstance(error, RuntimeError) and "returned nan values" in str(error)
            frames, models = frames_of(error) if error else [], self._responder.models
            models.final_frames = frames or self._steps.micro_steps.frames or None
            self._hooks.tell(self._steps.end, frames, is_anomaly)
            models.final_frames = None
        self._hooks.remove()
        self._responder.curve.close()
        self._changed()

    def _changed(self) -> None:
        if self.summary.backwards or self.summary.incidents or self.summary.outcomes:
            with suppress(OSError):
                self._look_at_folder()
            with suppress(OSError):
                self._on_change(self.summary)

    def _look_at_folder(self) -> None:
        if not (self._has_pruned or self.summary.rank):  # A killed run may have left a draft.
            self._has_pruned = True
            prune(self._out)
        self.summary.incidents[:] = map(after_pruning, self.summary.incidents)

    def _fail(self, error: Exception) -> None:
        if self.summary.has_stopped:  # `stop` has raised it
            raise error
        self._hooks.is_off = True
        self._responder.show_gradients()
        step = self.summary.updates
        self._warn(f"it has stopped watching at step {step}: {type(error).__name__}: {error}")

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self.summary.outcomes.append(Skipped("watch", text))
            say(f"warning: {text}. The run goes on.")
            self._changed()
