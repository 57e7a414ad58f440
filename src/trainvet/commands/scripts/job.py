"""The job that runs a script until it has built what a command needs, and then runs the command.

It is built in trainvet's process, so it imports torch only once it has started.
"""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Generic, NoReturn

from trainvet.commands.scripts.result import AnyResult, TargetResult, with_outcomes
from trainvet.core.errors import TargetError, TrainvetError
from trainvet.findings import Skipped
from trainvet.launch.command_line import CommandLine, as_text
from trainvet.launch.job import is_whole_command
from trainvet.user_code.tracebacks import Failure

if TYPE_CHECKING:
    from trainvet.launch.job import Link
    from trainvet.loop.recording.recorder import Recorder

_PROGRESS_SECONDS = 0.1
# A rank that crashes waits this long for rank 0, which its exit would have the launcher kill.
_SECONDS_FOR_RANK_0 = 30


class ScriptJob(ABC, Generic[AnyResult]):
    needs: str  # completes "before it had ..."
    is_patient = False  # whether the script may run through many epochs until it has that
    link: Link
    recorder: Recorder

    def __init__(self, command: CommandLine, steps: int) -> None:
        """`steps` is the most updates that the script may make."""
        self.command, self.name, self._steps = command, as_text(command), steps
        self._folder = os.getcwd()
        self._last_progress = 0.0
        self._inherited: tuple[int, int] | None = None  # what had been recorded before a fork

    def watch(self) -> None:
        """Add observers to the recorder."""

    @abstractmethod
    def is_ready(self) -> bool:
        """Return whether the script may stop: before a forward, after a backward or an update."""

    @abstractmethod
    def examine(self, error: BaseException | None) -> AnyResult | None:
        """Run the command, or return None if this process has nothing for it."""

    def start(self, link: Link) -> None:
        from trainvet.loop.recording.linked import linked_recorder
        from trainvet.loop.targets.early_stop import run_until

        self.link, self.recorder = link, linked_recorder(self._folder, link)
        os.register_at_fork(after_in_child=self._after_fork)
        self.watch()
        run_until(
            self.recorder,
            link,
            self.is_ready,
            self._stop,
            steps=self._steps,
            is_patient=self.is_patient,
        )
        self.recorder.install()

    def end(self, error: BaseException | None) -> None:
        with self.recorder.hooks.paused():
            if not self._may_answer(error):
                return
            self.recorder.has_ended = error is None
            if self._is_rank_0():
                self._answer(error)
            elif error and self.recorder.passes:
                time.sleep(_SECONDS_FOR_RANK_0)

    def report_progress(self, done: int, total: int) -> None:
        if (now := time.monotonic()) - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = now
            self.link.progress((done, total))

    def title(self, names: str) -> str:
        """Return the name of the target, given the script's names for what is examined."""
        return f"{names} in `{self.name}`"

    def located(self, spec: Any) -> Any:
        """Return a path or a `file.py:name` that still holds if the script has changed folder."""
        if not isinstance(spec, str | os.PathLike) or os.getcwd() == self._folder:
            return spec
        path = os.path.join(self._folder, spec)
        return path if os.path.exists(path) or os.path.exists(path.rpartition(":")[0]) else spec

    def _may_answer(self, error: BaseException | None) -> bool:
        """Whether this process ran the script itself, and is no forked worker or helper."""
        if self._activity() == self._inherited:
            return False
        return bool(error or self.recorder.has_trained or is_whole_command())

    def _activity(self) -> tuple[int, int]:
        return len(self.recorder.passes), len(self.recorder.parts.called)

    def _after_fork(self) -> None:
        self._inherited = self._activity()

    def _is_rank_0(self) -> bool:
        """Whether it is the first rank on this machine, which need not be the run's first."""
        self.recorder.join()
        local = os.environ.get("LOCAL_RANK", "")
        return (int(local) if local.isdecimal() else self.recorder.rank) == 0

    def _stop(self) -> NoReturn:
        if self._is_rank_0():
            self._answer(None)
            self.link.finish(TargetError(f"the script trains without {self.needs}", ""))
        while True:  # until rank 0 has answered
            time.sleep(60)

    def _answer(self, error: BaseException | None) -> None:
        self.recorder.finish(error)
        self.link.claim(0, 1)
        self.link.mark_rehearsed()
        answer: AnyResult | TrainvetError | None
        try:
            answer = self.examine(error)
        except TrainvetError as raised:
            # After a crash, what the script lacks is explained by that crash.
            answer = None if error and type(raised) is TargetError else raised
        if isinstance(answer, TargetResult) and error:
            reason = f"it raised {Failure.of(error).text}, and this is what it had built by then"
            answer = with_outcomes(answer, [Skipped("the rest of the script", reason)])
        if answer is not None:
            self.link.finish(answer)
