"""A thread pool that Ctrl-C does not have to wait for.

Python joins the threads of a ThreadPoolExecutor before it exits, and one of them may be waiting
for a silent server for minutes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

Output = TypeVar("Output")
_Job = tuple[Callable[[], Any], Callable[[Any], None], Callable[[BaseException], None]]


class Threads:
    """Leaving its `with` block drops the jobs that have not started."""

    def __init__(self, max_threads: int) -> None:
        self._max_threads, self._is_closed = max_threads, False
        self._threads: list[threading.Thread] = []
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()  # each with where its outcome goes

    def start(self, function: Callable[[], Output]) -> Callable[[], Output]:
        """Return a function that waits for the result. Futures are slow to import."""
        outcomes: SimpleQueue[list[Output] | BaseException] = SimpleQueue()
        self._add((lambda: [function()], outcomes.put, outcomes.put))

        def wait() -> Output:
            if isinstance(outcome := outcomes.get(), BaseException):
                raise outcome
            return outcome[0]

        return wait

    def submit(self, function: Callable[..., Output], /, *args: Any) -> Future[Output]:
        from concurrent.futures import Future

        future: Future[Output] = Future()
        future.set_running_or_notify_cancel()  # only the end of the block drops a job
        self._add((partial(function, *args), future.set_result, future.set_exception))
        return future

    def _add(self, job: _Job) -> None:
        self._jobs.put(job)
        if len(self._threads) < self._max_threads:
            thread = threading.Thread(target=self._work, name="trainvet", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _work(self) -> None:
        while (job := self._jobs.get()) and not self._is_closed:
            function, set_result, set_exception = job
            try:
                set_result(function())
            except BaseException as error:
                set_exception(error)
        self._jobs.put(None)  # for the next thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._is_closed = True
        self._jobs.put(None)
        if kind is not KeyboardInterrupt:
            for thread in self._threads:
                thread.join()
