"""Run a command line with a job inside it, until the job has answered or the command has ended."""

import os
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainvet.core.errors import TargetError, UsageError, UserCodeError
from trainvet.core.signals import unwinding_on_termination
from trainvet.launch.command_line import CommandLine, runnable
from trainvet.launch.environment import install_shims, lacks_trainvet, session_variables
from trainvet.launch.files.outside import FileReport, guard_files
from trainvet.launch.job import Job, save_job
from trainvet.launch.messages import Inbox, Kind
from trainvet.launch.processes import Processes, command_if_torch_is_loaded
from trainvet.user_code.tracebacks import Failure

_POLL_SECONDS = 0.05
# Once a rank has answered, the others may wait for it for ever, and NCCL's do so busily.
_IDLE_SECONDS = 5.0
_BUSY_SECONDS = 120.0


@dataclass(frozen=True, slots=True)
class CommandRun:
    answers: dict[int, Any]  # by rank
    progress: dict[int, Any]  # the latest, by rank
    status: int | None  # None if trainvet stopped the command, and -N if signal N did
    imported_torch: bool
    failure: Failure | None  # what ended a process that gave no answer
    files: FileReport

    def require_failure(self, lacking: str) -> Failure:
        """Return why the job gave no answer, or raise an error if the command did not fail.

        `lacking` completes "the script ended ...".
        """
        if failure := self.failure or self._failure_of_status():
            return failure
        if not self.imported_torch:
            raise TargetError(
                "the command never imported torch", "Give the line that starts training."
            )
        hint = "Check its arguments. It may also have resumed a run that had finished."
        raise TargetError(f"the script ended {lacking}", hint)

    def _failure_of_status(self) -> Failure | None:
        """What can be said of a command that has failed without an exception."""
        if not self.status:
            return None
        if self.status > 0:
            return Failure(f"the command exits with status {self.status}", ())
        text = f"it is ended by a signal ({signal.strsignal(-self.status)})"
        is_killed = self.status == -signal.SIGKILL
        return Failure(f"{text}, as when memory runs out" if is_killed else text, ())


def script_failed(failure: Failure, when: str) -> UserCodeError:
    advice = "It came from here:" if failure.frames else "Its own output, above, may say why."
    return UserCodeError(f"the script failed {when}: {failure.text}", failure.hint(advice))


def run_command(
    command: CommandLine,
    job: Job,
    on_progress: Callable[[Any], None] | None = None,
    on_question: Callable[[Any], Any] | None = None,
    is_quiet: bool = False,
    hidden: tuple[str, ...] = (),
) -> CommandRun:
    """Run the command, whose stdout goes to stderr.

    Args:
        on_progress: Gets what the lowest rank has last passed to `Link.progress`.
        on_question: Gives the reply to `Link.ask`.
        is_quiet: Discard what the command prints.
        hidden: Real paths that the command does not see.

    Raises:
        TrainvetError: If the command cannot be run under the guard, or the job raised an error.
    """
    arguments = runnable(command)
    with unwinding_on_termination(), tempfile.TemporaryDirectory(prefix="trainvet-") as session:
        inbox = Inbox(session)
        save_job(session, job)
        with guard_files(session, hidden) as guard:
            environment = os.environ | guard.environment
            environment |= install_shims(session, environment, "guarded")
            environment |= session_variables(session, environment, "guarded")
            with Processes(arguments, environment, session, is_quiet) as processes:
                _follow(processes, inbox, on_progress, on_question)
        inbox.refresh()
    _raise_errors(inbox, has_ended=True)
    return CommandRun(
        answers=_by_rank(inbox, "answer"),
        progress=_by_rank(inbox, "progress"),
        status=processes.status,
        imported_torch=bool(inbox["imported_torch"]),
        failure=_first_failure(inbox),
        files=guard.report,
    )


def _follow(
    processes: Processes,
    inbox: Inbox,
    on_progress: Callable[[Any], None] | None,
    on_question: Callable[[Any], Any] | None,
) -> None:
    """Return when nothing more is to be expected of the command."""
    last_message = last_work = time.monotonic()
    while True:
        processes.wait(_POLL_SECONDS)
        alive = processes.alive()
        # Looked at before the messages, since a process reports that it is attached before this.
        strangers = [process for process in alive if process.pid not in inbox["attached"]]
        with_torch = {process.pid: command_if_torch_is_loaded(process) for process in strangers}
        news, now = inbox.refresh(), time.monotonic()
        _raise_errors(inbox, has_ended=False)
        for pid, line in with_torch.items():
            if line and pid not in inbox["attached"]:
                raise _unguarded(line)
        if on_progress and "progress" in news:
            on_progress(next(iter(_by_rank(inbox, "progress").values())))
        if on_question:
            inbox.reply(on_question)
        if _has_all_answers(inbox) or (processes.status is not None and not alive):
            return
        # A shell script may exit while the training that it started goes on in the background.
        if news or (processes.status is None and not inbox["answer"]):
            last_message = last_work = now
        elif processes.have_worked([p for p in alive if p.pid not in inbox["answer"]]):
            last_work = now
        is_overdue = inbox["answer"] and now - last_message > _BUSY_SECONDS
        if is_overdue or now - last_work > _IDLE_SECONDS:
            return


def _has_all_answers(inbox: Inbox) -> bool:
    claims = (claim.value for pid, claim in inbox["claim"].items() if pid in inbox["answer"])
    return len(_by_rank(inbox, "answer")) >= max((ranks for _, ranks in claims), default=1)


def _by_rank(inbox: Inbox, kind: Kind) -> dict[int, Any]:
    """Return the messages' values by rank. One without a claim is rank 0's, unless that has one."""
    messages, claims = inbox[kind], inbox["claim"]
    senders = sorted(messages, key=lambda pid: pid in claims)
    values = {claims[pid].value[0] if pid in claims else 0: messages[pid].value for pid in senders}
    return dict(sorted(values.items()))


def _first_failure(inbox: Inbox) -> Failure | None:
    """Return the earliest failure, from which those of a launcher or of other ranks follow."""
    with_torch = inbox["imported_torch"]
    last_import = max((message.sent for message in with_torch.values()), default=0)
    failures = [
        message
        for pid, message in inbox["failure"].items()
        if pid not in inbox["answer"]
        # Otherwise it is a helper's, after which the command went on.
        and (pid in with_torch or message.sent >= last_import)
    ]
    return min(failures, key=lambda message: message.sent).value if failures else None


def _raise_errors(inbox: Inbox, *, has_ended: bool) -> None:
    for message in inbox["error"].values():
        raise message.value
    for pid, message in inbox["lacks_trainvet"].items():
        if pid in inbox["blocked"] or (has_ended and not inbox["attached"]):
            raise lacks_trainvet(*message.value, outcome="so the script was not run")


def _unguarded(line: str) -> UsageError:
    hint = (
        "trainvet starts through PYTHONPATH. Add to it, as in `PYTHONPATH=$PYTHONPATH:.`, and run "
        "Python without -I, -E and -S."
    )
    return UsageError(f"`{line}` was stopped as it imported torch, since it ran unguarded", hint)
