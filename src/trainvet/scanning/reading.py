"""Sharing the files out: among processes, threads or a cluster's workers."""

from __future__ import annotations

import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent import futures
from functools import partial

from trainvet.core.storage import Listed
from trainvet.core.urls import REQUESTS_AT_ONCE, is_url
from trainvet.scanning.records import Wanted, line_for, read_file
from trainvet.stats.executor import CLUSTER, end_with_parent

_MOST_FILES_PER_JOB, _MOST_BYTES_PER_JOB = 32, 64 << 20
_LEAST_FILES_PER_PROCESS = 4  # fewer are better served by threads within each file
Job = list[tuple[int, Listed]]


def _read_all(job: Job, wanted: Wanted) -> list[bytes]:
    return [read_file(file, wanted) for _, file in job]


def _jobs(due: Sequence[tuple[int, Listed]], workers: int) -> Iterator[Job]:
    most = max(1, min(_MOST_FILES_PER_JOB, len(due) // (8 * workers)))
    job: Job = []
    for entry in due:
        job.append(entry)
        if len(job) == most or sum(file.size for _, file in job) >= _MOST_BYTES_PER_JOB:
            yield job
            job = []
    yield from filter(None, [job])


def _start_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent alone answers Ctrl-C
    os.environ["TRAINVET_THREADS"] = "1"
    end_with_parent()


def read_files(
    due: Sequence[tuple[int, Listed]], wanted: Wanted, processes: int
) -> Generator[tuple[int, bytes], None, None]:
    """Each file's place and record, in any order."""
    make_pool: Callable[[], futures.Executor]
    workers = min(processes, len(due) // _LEAST_FILES_PER_PROCESS)
    if cluster := CLUSTER.get():
        due = [
            (place, f if is_url(f.path) else f._replace(path=os.path.abspath(f.path)))
            for place, f in due
        ]
        yield from _through(
            cluster.pool, deque(_jobs(due, cluster.threads)), cluster.threads, wanted
        )
        return
    if any(is_url(file.path) for _, file in due):  # the time goes into waiting
        workers, make_pool = REQUESTS_AT_ONCE, partial(futures.ThreadPoolExecutor, REQUESTS_AT_ONCE)
    elif workers > 1:
        make_pool = partial(futures.ProcessPoolExecutor, workers, initializer=_start_process)
    else:
        yield from ((place, read_file(file, wanted)) for place, file in due)
        return
    jobs, suspects = deque(_jobs(due, workers)), deque[Job]()
    while jobs or suspects:
        # After a process has died, the files that were under way are tried one at a time.
        is_trial = bool(suspects)
        pool = make_pool()
        try:
            yield from _through(
                pool, suspects if is_trial else jobs, 0 if is_trial else workers, wanted
            )
        except _Died as died:
            if is_trial:
                ((place, file),) = died.files
                hint = "Most often it ran out of memory. Try `trainvet show` on it."
                yield (
                    place,
                    line_for(file, wanted, error=["io", "reading it killed the process", hint]),
                )
            else:
                suspects += ([entry] for entry in died.files)
        finally:
            pool.shutdown(cancel_futures=True)


class _Died(Exception):
    def __init__(self, files: Job) -> None:
        self.files = files


def _through(
    pool: futures.Executor, jobs: deque[Job], workers: int, wanted: Wanted
) -> Iterator[tuple[int, bytes]]:
    running: dict[futures.Future[list[bytes]], Job] = {}
    try:
        while jobs or running:
            while jobs and len(running) <= 2 * workers:
                running[pool.submit(_read_all, jobs[0], wanted)] = jobs[0]
                jobs.popleft()
            for done in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                lines = done.result()
                yield from zip((place for place, _ in running.pop(done)), lines, strict=True)
    except futures.BrokenExecutor:
        raise _Died([entry for job in running.values() for entry in job]) from None
