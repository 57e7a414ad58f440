"""The work that trainvet does inside the user's script, and its way back to the command."""

import os
import pickle
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

_JOB_FILE = "job.pickle"  # in the session folder


def is_whole_command() -> bool:
    """Return whether this process is the command itself, and not one that it has started."""
    return os.getppid() == os.getsid(0)  # The supervisor leads the session.


class Link(Protocol):
    """From a process of the script to the trainvet that started it. Values are pickled."""

    def claim(self, rank: int, world_size: int) -> None:
        """Say that this process trains, and that this many will each give an answer."""

    def progress(self, value: Any) -> None:
        """Leave the latest state, which is still there if the process is killed."""

    def ask(self, question: Any) -> Any:
        """Wait for trainvet's reply. It has the terminal, and may write the user's files."""

    def mark_rehearsed(self) -> None:
        """Say that what is written from now on comes from a run that was cut short."""

    def scratch_folder(self) -> str:
        """Return a folder that the guard on files leaves alone. It ends with the command."""

    def written(self) -> list[str]:
        """Return the files that the script has written and that still exist, the newest last."""

    def finish(self, answer: Any) -> NoReturn:
        """Hand over this process's answer. No more of the script runs.

        If it is an exception, the command ends at once, and trainvet raises it as a TrainvetError.
        """


class Job(Protocol):
    """It is unpickled in each Python process under the command, once that has imported torch."""

    def start(self, link: Link) -> None: ...

    def end(self, error: BaseException | None) -> None:
        """The script has ended in this process, perhaps by this exception. Python is still whole.

        A process that has nothing to say, such as a launcher or a worker, just returns.
        """


class PassThroughJob(Protocol):
    """Like a `Job`, in a real run. It sends its latest state, and never waits for trainvet."""

    def start(self, send: Callable[[Any], None]) -> None: ...

    def end(self, error: BaseException | None) -> None:
        """As for a `Job`, except that an uncaught SystemExit may arrive as None."""


def save_job(session: str, job: Job | PassThroughJob) -> None:
    with open(os.path.join(session, _JOB_FILE), "wb") as file:
        pickle.dump(job, file)


def load_job(session: str) -> Any:
    with open(os.path.join(session, _JOB_FILE), "rb") as file:
        return pickle.load(file)
