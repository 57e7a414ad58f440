"""Sharing the files out: among processes, threads or a cluster's workers."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent import futures

from trainvet.commands.scan.records import Wanted, line_for, read_file
from trainvet.core.storage import FileInfo
from trainvet.core.urls import REQUESTS_AT_ONCE, is_url
from trainvet.parallel.executor import CLUSTER, Cluster, process_pool
from trainvet.parallel.threads import Threads

_MOST_FILES_PER_JOB, _MOST_BYTES_PER_JOB = 32, 64 << 20
_LEAST_FILES_PER_PROCESS = 4  # fewer are better served by threads within each file
_FATAL = (
    "io",
    "reading it killed the process",
    "Most often it ran out of memory. Try `trainvet show` on it.",
)
_UNSEEN = (
    "network",
    "on a worker, there is no such file",
    "Workers must see the files at the same paths, or be given URLs.",
)
Job = list[tuple[int, FileInfo]]


def _read_all(job: Job, wanted: Wanted, is_elsewhere: bool) -> list[bytes]:
    return [
        line_for(file, wanted, error=_UNSEEN)
        if is_elsewhere and file.version and not is_url(file.path) and not os.path.exists(file.path)
        else read_file(file, wanted)
        for _, file in job
    ]


def _jobs(due: Job, workers: int) -> Iterator[Job]:
    most = max(1, min(_MOST_FILES_PER_JOB, len(due) // (8 * workers)))
    if _has_urls(due):  # a request may take long, and Ctrl-C or an outage waits for a job's end
        most = 1
    job: Job = []
    for entry in due:
        job.append(entry)
        if len(job) == most or sum(file.size for _, file in job) >= _MOST_BYTES_PER_JOB:
            yield job
            job = []
    yield from filter(None, [job])


def _has_urls(due: Job) -> bool:
    return any(is_url(file.path) for _, file in due)


def read_files(
    due: Job, wanted: Wanted, processes: int
) -> Generator[tuple[int, bytes], None, None]:
    """Each file's place and record, in any order."""
    if cluster := CLUSTER.get():
        due = [
            (n, f if is_url(f.path) else f._replace(path=os.path.abspath(f.path))) for n, f in due
        ]
        jobs = deque(_jobs(due, cluster.threads))
        yield from _through(cluster.pool, jobs, cluster.threads, wanted, cluster)
    elif _has_urls(due):  # the time goes into waiting
        with Threads(REQUESTS_AT_ONCE) as pool:
            yield from _through(pool, deque(_jobs(due, REQUESTS_AT_ONCE)), REQUESTS_AT_ONCE, wanted)
    elif (workers := min(processes, len(due) // _LEAST_FILES_PER_PROCESS)) > 1:
        yield from _in_processes(deque(_jobs(due, workers)), workers, wanted)
    else:
        yield from ((place, read_file(file, wanted)) for place, file in due)


def _in_processes(jobs: deque[Job], workers: int, wanted: Wanted) -> Iterator[tuple[int, bytes]]:
    """After a process has died, the files that were under way are tried one at a time."""
    suspects = deque[Job]()
    while queue := suspects or jobs:
        is_trial = queue is suspects
        try:
            pool = process_pool(workers)
        except (OSError, NotImplementedError):
            pool = futures.ThreadPoolExecutor(1)
        try:
            yield from _through(pool, queue, 0 if is_trial else workers, wanted)
        except _Died as died:
            if is_trial:
                yield from ((n, line_for(file, wanted, error=_FATAL)) for n, file in died.files)
            else:
                suspects += ([entry] for entry in died.files)
        finally:
            pool.shutdown(cancel_futures=True)


class _Died(Exception):
    def __init__(self, files: Job) -> None:
        self.files = files


def _through(
    pool: futures.Executor,
    jobs: deque[Job],
    workers: int,
    wanted: Wanted,
    cluster: Cluster | None = None,
) -> Iterator[tuple[int, bytes]]:
    running: dict[futures.Future[list[bytes]], Job] = {}
    try:
        while jobs or running:
            while jobs and len(running) <= 2 * workers:
                running[pool.submit(_read_all, jobs[0], wanted, bool(cluster))] = jobs[0]
                jobs.popleft()
            for done in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                job = running[done]
                if not (cluster and isinstance(done.exception(), cluster.death)):
                    yield from zip((place for place, _ in job), done.result(), strict=True)
                elif len(job) > 1:
                    jobs += ([entry] for entry in job)
                else:
                    yield from ((n, line_for(file, wanted, error=_FATAL)) for n, file in job)
                del running[done]
    except futures.BrokenExecutor:
        raise _Died([entry for job in running.values() for entry in job]) from None
