"""Running pieces on threads or on a cluster, with their outcomes in order and few held at once."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from trainvet.core import limits
from trainvet.core.storage import Storage
from trainvet.core.tensor import Data

if TYPE_CHECKING:
    from concurrent.futures import Executor

BYTES_PER_JOB = 32 << 20
_MOST_THREADS = 8  # more seldom reads faster, and each has buffers
_PIECES_PER_JOB = 64
_PR_SET_PDEATHSIG = 1
_LEAST_ITEMS_PER_PROCESS = 6
# Below this, threads lose more in handing the interpreter lock around than they gain.
_LEAST_BYTES_PER_PARALLEL_PIECE = 128 << 10
_WORK_ALWAYS_ALLOWED = 1 << 30  # bytes

Progress = Callable[[int, int], None]  # bytes done, bytes in all


class Work(Protocol):
    @property
    def cost(self) -> int:
        """The bytes that it handles."""

    @property
    def can_move(self) -> bool:
        """Whether another thread may take it."""


Piece = TypeVar("Piece", bound=Work)
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Cluster(NamedTuple):
    pool: Executor
    threads: int
    death: type[Exception]  # raised for a job that kills each worker that takes it


CLUSTER: ContextVar[Cluster | None] = ContextVar("cluster", default=None)


def on_cluster(where: object) -> AbstractContextManager[None]:
    """Within it, work on files goes to a dask.distributed cluster. None changes nothing."""
    if where is None:
        return nullcontext()
    from trainvet.parallel.cluster import connected

    return connected(where)


def release() -> str:
    return str(sys.modules["trainvet"].__version__)  # an import would reach up through all layers


def process_pool(processes: int) -> Executor:
    """Raises OSError or NotImplementedError without shared semaphores, as in some sandboxes."""
    from concurrent.futures import ProcessPoolExecutor

    return ProcessPoolExecutor(processes, initializer=_start_process)


def end_with_parent() -> None:
    """For a worker process, which a parent that is killed could not end."""
    if sys.platform == "linux":
        import ctypes
        import signal

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _start_process() -> None:
    import signal

    # Ctrl-C reaches the workers too. It ends them at once and in silence, and the parent answers.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ["TRAINVET_THREADS"] = "1"
    end_with_parent()


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return limits.setting("TRAINVET_THREADS", min(cores or 1, _MOST_THREADS))


def is_for_any_thread(source: Data | Storage) -> bool:
    """Not so a tensor on a device, or a long compressed stream, which must be read in order."""
    if isinstance(source, Storage):
        return not (source.source.is_sequential and source.source.size > BYTES_PER_JOB)
    return source.is_thread_safe and all(map(is_for_any_thread, source.storages))


def allowed_work(storages: Iterable[Storage]) -> int:
    """In bytes. Overlapping views let a few stored bytes stand for any amount of work."""
    stored = sum(storage.source.size for storage in storages)
    return limits.WORK.value * (stored + _WORK_ALWAYS_ALLOWED // limits.WORK.default)


def _jobs(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    job: list[Piece] = []
    cost = 0
    for piece in pieces:
        if job and (cost + piece.cost > BYTES_PER_JOB or len(job) == _PIECES_PER_JOB):
            yield job
            job, cost = [], 0
        job.append(piece)
        cost += piece.cost
    if job:
        yield job


def _is_worth_a_thread(job: Sequence[Work]) -> bool:
    cost = sum(piece.cost for piece in job)
    return cost >= _LEAST_BYTES_PER_PARALLEL_PIECE * len(job) and all(p.can_move for p in job)


def _do_all(do: Callable[[Piece], Outcome], job: list[Piece]) -> list[Outcome]:
    return [do(piece) for piece in job]


def _packed(do: Callable[[Piece], Outcome], job: list[Piece]) -> bytes | None:
    """A file travels as its name. What exists only here, such as an unpacked copy, cannot."""
    import pickle

    try:
        return pickle.dumps((do, job)) if all(piece.can_move for piece in job) else None
    except (TypeError, AttributeError, pickle.PicklingError):
        return None


def _do_packed(packed: bytes) -> list[Any]:
    import pickle

    return _do_all(*pickle.loads(packed))


def run(
    do: Callable[[Piece], Outcome], pieces: Iterable[Piece], total: int, progress: Progress | None
) -> Iterator[tuple[Piece, Outcome]]:
    """`total` is the cost of all the pieces."""
    cluster = CLUSTER.get()
    threads = cluster.threads if cluster else thread_count()
    own_threads: AbstractContextManager[Executor | None] = nullcontext()
    if not cluster and threads > 1 and total > BYTES_PER_JOB:
        from trainvet.parallel.threads import Threads

        own_threads = Threads(threads)
    waiting: deque[tuple[list[Piece], Callable[[], list[Outcome]]]] = deque()
    done = 0
    with own_threads as pool:
        for job in chain(_jobs(pieces), [None]):
            if job and cluster and (packed := _packed(do, job)):
                waiting.append((job, cluster.pool.submit(_do_packed, packed).result))
            elif job and pool and _is_worth_a_thread(job):
                waiting.append((job, pool.submit(_do_all, do, job).result))
            elif job:
                waiting.append((job, partial(_do_all, do, job)))
            while len(waiting) > (3 * threads if job else 0):
                finished, outcomes = waiting.popleft()
                yield from zip(finished, outcomes(), strict=True)
                done += sum(piece.cost for piece in finished)
                if progress:
                    progress(done, total)


def in_processes(do: Callable[[Item], Outcome], items: Sequence[Item], most: int) -> list[Outcome]:
    """For work that is all Python, such as parsing indexes, which threads cannot share."""
    processes = min(most, len(items) // _LEAST_ITEMS_PER_PROCESS)
    if processes < 2:
        return [do(item) for item in items]
    try:
        pool = process_pool(processes)
    except (OSError, NotImplementedError):
        return [do(item) for item in items]
    try:
        # Not `map`: it cancels on Ctrl-C, over which a pool whose workers have died trips.
        return [future.result() for future in [pool.submit(do, item) for item in items]]
    finally:
        pool.shutdown(cancel_futures=True)
