"""Running pieces on threads, with their outcomes in order and few of them held at once."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from trainvet.core.limits import setting
from trainvet.stats.pieces import BYTES_PER_PIECE, Outcome, Piece, do_all

if TYPE_CHECKING:
    from concurrent.futures import Executor

_MOST_THREADS = 8  # more seldom reads faster, and each has buffers
_PIECES_PER_JOB = 64
# Below this, threads lose more in handing the interpreter lock around than they gain.
_LEAST_BYTES_PER_PARALLEL_PIECE = 128 << 10


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return setting("TRAINVET_THREADS", min(cores or 1, _MOST_THREADS))


def _jobs(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    job: list[Piece] = []
    cost = 0
    for piece in pieces:
        if job and (cost + piece.cost > BYTES_PER_PIECE or len(job) == _PIECES_PER_JOB):
            yield job
            job, cost = [], 0
        job.append(piece)
        cost += piece.cost
    if job:
        yield job


def _can_move(piece: Piece) -> bool:
    """Whether another thread may take it. A long compressed stream has to be read in order."""
    if piece.plan and not piece.plan.data.is_thread_safe:
        return False
    storages = (piece.run.storage,) if piece.run else piece.plan.data.storages if piece.plan else ()
    return not any(s.source.is_sequential and s.source.size > BYTES_PER_PIECE for s in storages)


def _is_worth_a_thread(job: list[Piece]) -> bool:
    cost = sum(piece.cost for piece in job)
    return cost >= _LEAST_BYTES_PER_PARALLEL_PIECE * len(job) and all(map(_can_move, job))


def run(pieces: Iterable[Piece], total_cost: int) -> Iterator[tuple[Piece, Outcome]]:
    threads = thread_count()
    pool: Executor | None = None
    if threads > 1 and total_cost > BYTES_PER_PIECE:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(threads, "trainvet")
    waiting: deque[tuple[list[Piece], Callable[[], list[Outcome]]]] = deque()
    try:
        for job in _jobs(pieces):
            if pool and _is_worth_a_thread(job):
                waiting.append((job, pool.submit(do_all, job).result))
            else:
                waiting.append((job, partial(do_all, job)))
            if len(waiting) > 3 * threads:
                done, outcomes = waiting.popleft()
                yield from zip(done, outcomes(), strict=True)
        for done, outcomes in waiting:
            yield from zip(done, outcomes(), strict=True)
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
