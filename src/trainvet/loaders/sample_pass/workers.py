"""Running the user's data code in worker processes, so that a crash or a hang can be reported.

Each worker leads a process group, so that ending it also ends whatever it started.
"""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any, Literal, NamedTuple

from trainvet.core.errors import InternalError, TrainvetError
from trainvet.loaders.sample_pass.forking import reopen_files
from trainvet.parallel.processes import end_with_parent
from trainvet.user_code.tracebacks import Failure, user_errors

STARTING, COLLATING, FETCHING = -1, -2, -3  # special positions in a batch
_MIN_START_TIMEOUT = 120  # a spawned process imports torch first
_POLL_SECONDS = 0.1
_MAX_PATH = 1024
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class WorkerStatus(ctypes.Structure):
    """What a worker is doing, in memory that its parent can read after it has died."""

    _fields_ = (
        ("is_shared", ctypes.c_bool),  # false if the work is done in the parent itself
        ("has_loaded", ctypes.c_bool),  # any sample, since it started
        ("since", ctypes.c_double),  # 0 while it is not in the user's code
        ("timeouts", ctypes.c_double),  # how many times the timeout it may take
        ("min_seconds", ctypes.c_double),  # and how many seconds in any case
        ("batch", ctypes.c_int64),
        ("position", ctypes.c_int64),
        ("file", ctypes.c_char * _MAX_PATH),
    )

    def begin(self, batch: int, position: int, timeouts: int = 1, is_start: bool = False) -> None:
        self.timeouts, self.min_seconds = timeouts, _MIN_START_TIMEOUT if is_start else 0
        self.batch, self.position, self.file = batch, position, b""
        self.since = time.monotonic()

    def set_file(self, file: str) -> None:
        self.file = os.fsencode(file)[: _MAX_PATH - 1]


class WorkerFailure(NamedTuple):
    """Returned when a worker crashes or times out."""

    cause: Literal["crash", "timeout"]
    failure: Failure
    batch: int
    position: int
    file: str | None
    has_loaded: bool


# A job runs in the worker, and returns the function that answers its tasks.
Job = Callable[[WorkerStatus], Callable[[Any], Any]]


class Worker:
    """Answers one task at a time, never with None. With no context it does so in this process."""

    def __init__(self, context: Any, job: Job, timeout: float) -> None:
        self._timeout, self._process = timeout, None
        if context is None:
            self._inline, self._task = job(WorkerStatus()), None
            return
        self._status = context.RawValue(WorkerStatus, True)
        self._status.begin(0, STARTING, is_start=True)
        descriptor, self._dump = tempfile.mkstemp(prefix="trainvet-")
        os.close(descriptor)
        self._pipe, child_pipe = context.Pipe()
        inherited = random.getstate(), multiprocessing.get_start_method(allow_none=True)
        arguments = child_pipe, self._status, self._dump, job, *inherited
        process = context.Process(target=_serve, args=arguments)
        try:
            with child_pipe, user_errors("starting a worker"):
                process.start()
        except BaseException:
            self._pipe.close()
            os.unlink(self._dump)
            raise
        self._process = process

    def send(self, task: Any) -> None:
        if self._process is None:
            self._task = task
            return
        with suppress(OSError):  # its death is noticed while waiting for the answer
            self._pipe.send(task)

    def receive(self) -> Any:
        return next_answer([self])[1]

    def _poll(self) -> Any:
        """Return the answer, or None if there is none yet."""
        if self._process is None:
            return self._inline(self._task)
        is_alive = self._process.is_alive()
        with suppress(EOFError, OSError):
            if self._pipe.poll():
                answer = self._pipe.recv()
                if isinstance(answer, TrainvetError):
                    raise answer
                return answer
        if not is_alive:
            return self._failure("crash", _cause_of_death(self._process.exitcode))
        since = self._status.since
        limit = max(self._timeout * self._status.timeouts, self._status.min_seconds)
        if since and time.monotonic() - since > limit:
            if hasattr(signal, "SIGUSR1"):
                os.kill(self._process.pid, signal.SIGUSR1)
                time.sleep(_POLL_SECONDS)  # for it to write its stack
            return self._failure("timeout", f"did not finish in {limit:g} s")
        return None

    def _failure(self, cause: Literal["crash", "timeout"], text: str) -> WorkerFailure:
        with open(self._dump, errors="replace") as dump:
            stack = dump.read().partition("Current thread")[2].partition("\n\n")[0]
        frames = _DUMPED_FRAME.findall(stack)
        ours = [number for number, frame in enumerate(frames) if frame[2] == _serve.__name__]
        failure = Failure.at(text, frames[: min(ours, default=len(frames))][::-1])
        status, file = self._status, os.fsdecode(self._status.file) or None
        self.close()
        return WorkerFailure(cause, failure, status.batch, status.position, file, status.has_loaded)

    def close(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        with suppress(OSError, AttributeError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # in case it has no group yet
        process.join()
        process.close()
        self._pipe.close()
        os.unlink(self._dump)


def run_once(context: Any, function: Callable[[WorkerStatus], Any], timeout: float) -> Any:
    """Return what the function returns in a new worker, or a `WorkerFailure`."""
    with closing(Worker(context, partial(_job_of, function), timeout)) as worker:
        worker.send(None)
        return worker.receive()


def _job_of(function: Callable[[WorkerStatus], Any], status: WorkerStatus) -> Callable[[Any], Any]:
    if status.is_shared:
        reopen_files()
    return lambda _: function(status)


def next_answer(workers: Sequence[Worker]) -> tuple[Worker, Any]:
    """Wait for the first answer or `WorkerFailure`. Every worker must have been sent a task."""
    while True:
        for worker in workers:
            if (answer := worker._poll()) is not None:
                return worker, answer
        wait([worker._pipe for worker in workers], _POLL_SECONDS)


def _cause_of_death(status: int | None) -> str:
    if status is None or status >= 0:
        return f"ended its process with status {status}"
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    usual_reason = ", as when memory runs out" if name == "SIGKILL" else ""
    return f"killed its process with {name}{usual_reason}"


def _serve(
    pipe: Any, status: WorkerStatus, dump: str, job: Job, random_state: Any, method: str | None
) -> None:
    gc.freeze()  # finalizers of the parent's objects must not run here, nor its pages be copied
    # A new process reseeds `random`, and starts its own children in the way that it was started.
    random.setstate(random_state)
    multiprocessing.set_start_method(method, force=True)
    with suppress(AttributeError):
        os.setsid()
    end_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    descriptor = os.open(dump, os.O_WRONLY | os.O_APPEND)
    faulthandler.disable()  # so that it sets its handlers again, which Lightning's `fit` removes
    faulthandler.enable(descriptor)
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1, descriptor)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        answer = job(status)
        while True:
            status.since = 0
            reply = answer(pipe.recv())
            status.since = 0
            sys.stdout.flush()
            pipe.send(reply)
    except (EOFError, BrokenPipeError):
        pass
    except TrainvetError as error:
        pipe.send(error)
    except Exception as error:
        hint = "This is a bug in trainvet. Please report it."
        pipe.send(InternalError(f"unexpected {error!r} in a worker", hint))
