"""Calling one function on many files: on a cluster, on threads, in processes or in a loop."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from trainvet.core.errors import ExternalError
from trainvet.core.urls import MAX_CONCURRENT_REQUESTS
from trainvet.parallel.cluster import CLUSTER, Cluster
from trainvet.parallel.processes import process_pool
from trainvet.parallel.tasks import Item, Output, run_job, split_into_jobs

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from trainvet.parallel.threads import Threads

_MAX_FILES_PER_JOB, _MAX_BYTES_PER_JOB = 32, 64 << 20
_KILLED = ExternalError(
    "reading it killed the process", "Most often it ran out of memory. Try `trainvet show` on it."
)
_Job = list[tuple[int, Any]]  # (index, file)


def map_files(
    function: Callable[[Item], Output],
    files: Sequence[Item],
    processes: int,
    has_urls: bool,
    size_of: Callable[[Item], int] = lambda file: 0,
) -> Generator[tuple[int, Output | ExternalError], None, None]:
    """Yield each file's index with `function(file)`, as soon as it is ready.

    A file that kills its worker gets an error as its result. Close the generator to stop early.
    """

    def jobs_for(workers: int) -> deque[_Job]:
        # A request may take long, and Ctrl-C or an outage has to wait for the end of a job.
        max_files = 1 if has_urls else max(1, min(_MAX_FILES_PER_JOB, len(files) // (8 * workers)))
        jobs = split_into_jobs(range(len(files)), sizes.__getitem__, max_files, _MAX_BYTES_PER_JOB)
        return deque([(index, files[index]) for index in job] for job in jobs)

    sizes = [size_of(file) for file in files]
    if cluster := CLUSTER.get():
        yield from _run_jobs(cluster, function, jobs_for(cluster.threads), cluster.threads)
    elif has_urls:  # most of the time is spent waiting
        from trainvet.parallel.threads import Threads

        with Threads(threads := MAX_CONCURRENT_REQUESTS) as pool:
            yield from _run_jobs(pool, function, jobs_for(threads), threads)
    elif processes > 1:
        yield from _run_in_processes(function, jobs_for(processes), processes)
    else:
        yield from enumerate(map(function, files))


def _run_in_processes(
    function: Callable[[Any], Output], jobs: deque[_Job], processes: int
) -> Iterator[tuple[int, Output | ExternalError]]:
    """A process that dies breaks the pool. The unfinished files are then retried one at a time."""
    retries = deque[_Job]()
    while (queue := retries or jobs) and (pool := process_pool(processes)):
        is_retry = queue is retries
        try:
            unfinished = yield from _run_jobs(pool, function, queue, 0 if is_retry else processes)
        finally:
            pool.shutdown(cancel_futures=True)
        if is_retry:
            yield from ((index, _KILLED) for index, _ in unfinished)
        else:
            retries += ([entry] for entry in unfinished)
    # Jobs are left only if no pool could be made.
    yield from ((index, function(file)) for job in retries + jobs for index, file in job)


def _run_jobs(
    pool: Executor | Threads | Cluster,
    function: Callable[[Any], Output],
    jobs: deque[_Job],
    workers: int,
) -> Generator[tuple[int, Output | ExternalError], None, _Job]:
    """Keep `2 * workers + 1` jobs submitted. If the pool breaks, return their files."""
    from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, wait

    cluster = pool if isinstance(pool, Cluster) else None
    running: dict[Future[list[Output]], _Job] = {}
    try:
        while jobs or running:
            while jobs and len(running) <= 2 * workers:
                future = pool.submit(run_job, function, [file for _, file in jobs[0]])
                running[future] = jobs.popleft()
            if cluster:
                cluster.wait(running)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, error = running[future], future.exception()
                if error is None:
                    yield from zip((index for index, _ in job), future.result(), strict=True)
                elif not (cluster and isinstance(error, cluster.killed_worker)):
                    for earlier in running:  # the first file's error is raised, as in a loop
                        if cluster:
                            cluster.wait([earlier])
                        earlier.result()
                elif len(job) > 1:
                    jobs += ([entry] for entry in job)
                else:
                    yield job[0][0], _KILLED
                del running[future]
    except BrokenExecutor:
        pass
    return [entry for job in running.values() for entry in job]
