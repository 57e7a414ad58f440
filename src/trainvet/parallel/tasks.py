"""Running tasks on threads or a cluster, with their results in order and few in memory at once."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from trainvet.core import limits
from trainvet.core.storage import Storage
from trainvet.core.tensor import Data
from trainvet.parallel.cluster import CLUSTER

BYTES_PER_JOB = 32 << 20  # a job is the tasks that one worker takes at once
_TASKS_PER_JOB = 64
_MAX_THREADS = 8  # more seldom read faster, and each has buffers
# Below this, threads lose more by passing the interpreter lock around than they gain.
_MIN_BYTES_PER_PARALLEL_TASK = 128 << 10

Progress = Callable[[int, int], None]  # called with the bytes done and the total


class Task(Protocol):
    @property
    def cost(self) -> int:
        """The number of bytes that it handles."""

    @property
    def is_thread_safe(self) -> bool: ...


AnyTask = TypeVar("AnyTask", bound=Task)
Item = TypeVar("Item")
Output = TypeVar("Output")


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return limits.setting("TRAINVET_THREADS", min(cores or 1, _MAX_THREADS))


def can_read_in_parallel(source: Data | Storage) -> bool:
    """False for a tensor on a device, and for a long compressed stream, which is read in order."""
    if isinstance(source, Storage):
        return not (source.source.is_sequential and source.source.size > BYTES_PER_JOB)
    return source.is_thread_safe and all(map(can_read_in_parallel, source.storages))


def split_into_jobs(
    items: Iterable[Item], size_of: Callable[[Item], int], max_items: int, max_bytes: int
) -> Iterator[list[Item]]:
    job: list[Item] = []
    total = 0
    for item in items:
        size = size_of(item)
        if job and (total + size > max_bytes or len(job) == max_items):
            yield job
            job, total = [], 0
        job.append(item)
        total += size
    if job:
        yield job


def run_job(function: Callable[[Item], Output], job: list[Item]) -> list[Output]:
    return [function(item) for item in job]


def run_tasks(
    function: Callable[[AnyTask], Output],
    tasks: Iterable[AnyTask],
    total_cost: int,
    progress: Progress | None,
) -> Iterator[tuple[AnyTask, Output]]:
    """Yield each task with `function(task)`, in the order given."""
    cluster, pool = CLUSTER.get(), None
    threads = cluster.threads if cluster else thread_count()
    jobs = split_into_jobs(tasks, attrgetter("cost"), _TASKS_PER_JOB, BYTES_PER_JOB)
    pending: deque[tuple[list[AnyTask], Callable[[], list[Output]]]] = deque()
    done = 0
    with ExitStack() as stack:
        if not cluster and threads > 1 and total_cost > BYTES_PER_JOB:
            from trainvet.parallel.threads import Threads

            pool = stack.enter_context(Threads(threads))
        for job in chain(jobs, [None]):
            if job and cluster and (pickled := _pickle_job(function, job)):
                future = cluster.submit(_run_pickled_job, pickled)
                pending.append((job, partial(cluster.result, future)))
            elif job and pool and _is_worth_a_thread(job):
                run = copy_context().run  # on a worker, the context holds the job's limits
                pending.append((job, pool.start(partial(run, run_job, function, job))))
            elif job:
                pending.append((job, partial(run_job, function, job)))
            while len(pending) > (3 * threads if job else 0):
                oldest, get_outputs = pending.popleft()
                yield from zip(oldest, get_outputs(), strict=True)
                done += sum(task.cost for task in oldest)
                if progress:
                    progress(done, total_cost)


def _is_worth_a_thread(job: Sequence[Task]) -> bool:
    is_large = sum(task.cost for task in job) >= _MIN_BYTES_PER_PARALLEL_TASK * len(job)
    return is_large and all(task.is_thread_safe for task in job)


def _pickle_job(function: Callable[[AnyTask], Output], job: list[AnyTask]) -> bytes | None:
    """Files are pickled by name. Return None for what exists only here, like an unpacked copy."""
    import pickle

    try:
        return pickle.dumps((function, job)) if all(task.is_thread_safe for task in job) else None
    except (TypeError, AttributeError, pickle.PicklingError):
        return None


def _run_pickled_job(pickled: bytes) -> list[Any]:
    import pickle

    return run_job(*pickle.loads(pickled))
