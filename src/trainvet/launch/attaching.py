"""What trainvet does inside each Python process under a guarded command."""

import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import wrapt

from trainvet.core.errors import InternalError, TrainvetError, shortage
from trainvet.core.notices import end_progress_bars
from trainvet.launch.endings import call_at_end, record_exits
from trainvet.launch.environment import SESSION, session_variables
from trainvet.launch.files import inside
from trainvet.launch.job import Job, load_job
from trainvet.launch.messages import ask, post
from trainvet.launch.trackers import switch_off_trackers
from trainvet.launch.uploads import skip_uploads
from trainvet.user_code.tracebacks import Failure

_exit = os._exit  # which `call_at_end` replaces


def attach() -> None:
    """Guard the files now, and start the job once torch has been imported."""
    session = os.environ[SESSION]
    if not os.path.isdir(session):
        print("trainvet: stopped a process that is out of its reach", file=sys.stderr)
        _exit(2)
    # A shell script may have changed these, and this process's children need them.
    os.environ.update(session_variables(session, os.environ, "guarded"))
    if "resource_tracker" in sys.orig_argv[-1]:  # It frees what the killed processes held.
        warnings.simplefilter("ignore")
    _Process(session).start()


class _Process:
    """This process's `Link`. Messages carry the process id, so it also serves after a fork."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._job: Job | None = None
        self._has_claimed = False
        self._has_ended = False

    def start(self) -> None:
        with self._reporting_errors():
            inside.install(self._session)
            switch_off_trackers(self._session)
            skip_uploads()
            record_exits()
            call_at_end(self._end, joins_threads=True)
            os.register_at_fork(after_in_child=self._after_fork)
            post(self._session, "attached")
        wrapt.register_post_import_hook(self._start_job, "torch")

    def claim(self, rank: int, world_size: int) -> None:
        self._has_claimed = True
        post(self._session, "claim", (rank, world_size))

    def progress(self, value: Any) -> None:
        post(self._session, "progress", value)

    def ask(self, question: Any) -> Any:
        return ask(self._session, question)

    def mark_rehearsed(self) -> None:
        inside.mark_rehearsed()

    def scratch_folder(self) -> str:
        return self._session

    def written(self) -> list[str]:
        return inside.written()

    def finish(self, answer: Any) -> NoReturn:
        end_progress_bars()
        with self._reporting_errors():
            if isinstance(answer, Exception):
                raise answer
            post(self._session, "answer", answer)
        self._wait_to_be_killed()

    def _start_job(self, _torch: object) -> None:
        with self._reporting_errors():
            post(self._session, "imported_torch")
            job: Job = load_job(self._session)
            self._job = job
            job.start(self)

    def _after_fork(self) -> None:
        self._has_ended |= self._has_claimed  # The child of a process that trains is a worker.
        with suppress(OSError):  # If the session has ended, this process is about to as well.
            post(self._session, "attached")

    def _end(self, error: BaseException | None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        with self._reporting_errors():
            if error is not None:
                post(self._session, "failure", Failure.of(error))
            if self._job is not None:
                self._job.end(error)

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Send an exception to trainvet. Raised into the script, it would look like its own."""
        try:
            yield
        except Exception as error:
            post(self._session, "error", _sendable(error))
            self._wait_to_be_killed()

    def _wait_to_be_killed(self) -> NoReturn:
        """Sleep until the session ends. On an exit, its launcher would restart it or go on."""
        while os.path.isdir(self._session):
            with suppress(BaseException):  # from a signal handler of the script
                time.sleep(0.2)
        _exit(1)


def _sendable(error: Exception) -> TrainvetError:
    unexpected = InternalError(f"unexpected {type(error).__name__}: {error}")
    sent = error if isinstance(error, TrainvetError) else shortage(error) or unexpected
    sent.add_note("In the script's process:\n" + "".join(traceback.format_exception(error)))
    return sent
