"""A thread pool that Ctrl-C does not have to wait for.

Python joins the threads of a ThreadPoolExecutor before it exits, and one of them may be waiting
for a silent server for minutes.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any


class Threads(Executor):
    """Leaving its `with` block drops the jobs that have not started."""

    def __init__(self, max_threads: int) -> None:
        self._max_threads, self._is_closed = max_threads, False
        self._threads: list[threading.Thread] = []
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, partial(function, *args, **kwargs)))
        if len(self._threads) < self._max_threads:
            thread = threading.Thread(target=self._work, name="trainvet", daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def _work(self) -> None:
        while (job := self._jobs.get()) and not self._is_closed:
            future, function = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
        self._jobs.put(None)  # for the next thread

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._is_closed = True
        self._jobs.put(None)
        if kind is not KeyboardInterrupt:
            for thread in self._threads:
                thread.join()
