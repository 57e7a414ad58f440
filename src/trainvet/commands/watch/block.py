"""`with trainvet.watch():`, around a loop in this process."""

import sys
from contextlib import nullcontext
from types import TracebackType
from typing import ClassVar, NoReturn, Self

from trainvet.commands.watch.job import WatchJob
from trainvet.commands.watch.out_folder import ReportFiles
from trainvet.commands.watch.result import Watched, WatchResult, result_of
from trainvet.core.errors import StoppedError
from trainvet.core.notices import say
from trainvet.core.signals import holding_termination
from trainvet.core.validation import require_torch
from trainvet.findings import Ignore
from trainvet.launch.command_line import as_text
from trainvet.launch.environment import session_mode
from trainvet.launch.pass_through.outside import UNDER_ANOTHER
from trainvet.loop.incidents.secrets import Secrets
from trainvet.loop.watching.summary import WatchOptions


class _Stop(BaseException):
    """The loop's `except Exception` does not catch it. The block turns it into a TrainvetError."""


class _BlockJob(WatchJob):
    def stop(self) -> NoReturn:
        """Never end the process, even if the loop swallows this: it may be a notebook's kernel."""
        raise _Stop


class Watching:
    """What `with trainvet.watch() as watching:` gives."""

    _running: ClassVar[WatchJob | None] = None  # the outermost block's job

    def __init__(self, options: WatchOptions, rules: Ignore) -> None:
        self._options, self._rules = options, rules
        self._job: WatchJob | None = None
        self._obstacles: list[str] = []
        self._saved: WatchResult | None = None
        self._owns_job: list[bool] = []  # for each `with` that it is in

    @property
    def result(self) -> WatchResult:
        """The result so far, or after the block that of all of it."""
        if self._saved:
            return self._saved
        if self._job is None:
            obstacles = [UNDER_ANOTHER] if session_mode() else self._obstacles
            return result_of(Watched(command=None, summaries=[], obstacles=obstacles), self._rules)
        summary = self._job.watcher.summary
        # A rank's own command line lacks its launcher, so it would not start the run.
        command = _own_command() if summary.world_size == 1 else None
        return result_of(Watched(command=command, summaries=[summary]), self._rules)

    def __enter__(self) -> Self:
        require_torch("watch")
        is_outermost = not Watching._running and not session_mode()
        if is_outermost:
            job = _BlockJob(self._options, self._rules)
            try:
                job.start(lambda summary: None)
                Watching._running = job
            except Exception as error:  # as when a new torch has moved a private name
                self._obstacles = [f"it could not start: {type(error).__name__}: {error}"]
                say(f"warning: the loop runs unwatched, since {self._obstacles[0]}")
        elif session_mode() != "guarded" and self._options.on_nan != "stop":
            say("the loop is being watched already, so this block's on_nan does not apply")
        self._job, self._saved = Watching._running, None
        self._owns_job.append(is_outermost)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if not self._owns_job.pop() or not self._job:
            return
        Watching._running = None
        summary = self._job.watcher.summary
        # Once the first rank has stopped, its launcher ends the one that writes the report.
        with holding_termination() if summary.has_stopped else nullcontext():
            self._job.end(None if isinstance(error, _Stop) else error)
            result = self.result
            has_report = summary.rank == 0 or bool(summary.incidents)
            is_stopped = summary.has_stopped and (error is None or isinstance(error, _Stop))
            if has_report and not result.watched.is_empty:
                result = self._saved = ReportFiles(self._job.options.out).write(result)
            if has_report and is_stopped:
                print(result, file=sys.stderr)
        if is_stopped:
            raise _stopped(result) from None


def _own_command() -> str | None:
    is_script = hasattr(sys.modules["__main__"], "__file__") and "ipykernel" not in sys.modules
    return as_text([*Secrets().masked(sys.orig_argv)]) if is_script else None


def _stopped(result: WatchResult) -> StoppedError:
    if (incident := result.watched.stopping) is None:
        return StoppedError("trainvet has stopped the loop, since a step is not finite")
    message = f"trainvet has stopped the loop, since step {incident.step:,} is not finite"
    return StoppedError(message, "The report is on stderr.", incident.folder)
