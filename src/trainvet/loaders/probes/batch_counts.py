"""Counting the batches of an epoch, which must agree between the ranks of a distributed run."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from trainvet.core.errors import UsageError
from trainvet.loaders.data_source import DataSource
from trainvet.loaders.sample_pass.forking import fork_context
from trainvet.loaders.sample_pass.workers import WorkerFailure, WorkerStatus, run_once
from trainvet.loaders.samplers import is_stock, outer_sampler, sampled_source, samplers_restored
from trainvet.loaders.wrappers import length
from trainvet.user_code.tracebacks import Failure


class BatchCount(NamedTuple):
    batches: int
    is_complete: bool = True  # or else there are at least so many
    error: str | None = None


@dataclass(frozen=True, slots=True)
class RankCounts:
    counts: dict[int, BatchCount]  # by rank
    world_size: int
    name: str  # of the loader
    is_evaluation: bool = False
    may_end_together: bool = False  # The loop need not end where the loader does.

    @property
    def batches_before_hang(self) -> int | None:
        """The number that the first rank to run out has, or None if no other has more."""
        counts = self.counts.values()
        fewest = min((count.batches for count in counts if count.is_complete), default=None)
        return fewest if fewest != max(count.batches for count in counts) else None


def count_batches(source: DataSource, seconds: float, timeout: float) -> BatchCount:
    """Count for up to `seconds`. With a `timeout` for each batch, a forked process does it."""
    batches: Any = outer_sampler(source.loader) if source.is_indexed else source.batches
    # A sampler of the user's own, or a stream, may claim the same length on every rank.
    is_exact = is_stock(batches, "BatchSampler") and sampled_source(batches.sampler) is not None
    if (is_exact or isinstance(batches, list | tuple)) and (known := length(batches)) is not None:
        return BatchCount(known)
    context, count = fork_context() if timeout else None, partial(_count, batches, seconds)
    with samplers_restored(source.loader):
        answer: BatchCount | WorkerFailure = run_once(context, count, timeout)
    if isinstance(answer, WorkerFailure):
        return BatchCount(answer.batch, False, f"it {answer.failure.text}")
    is_cut_short = not (answer.is_complete or answer.error)
    if is_cut_short and source.is_indexed and (claimed := length(batches)) is not None:
        return BatchCount(claimed)
    return answer


def _count(batches: Any, seconds: float, status: WorkerStatus) -> BatchCount:
    number, deadline = 0, time.monotonic() + seconds
    status.begin(0, 0)
    try:
        for number, _ in enumerate(batches, 1):
            status.begin(number, 0)
            if time.monotonic() > deadline:
                return BatchCount(number, False)
    except Exception as error:
        return BatchCount(number, False, f"it raised {Failure.of(error).text}")
    return BatchCount(number)


@contextmanager
def as_rank(rank: int, world_size: int) -> Iterator[None]:
    """Let torch.distributed and torchrun's variables say that this process is that rank.

    The process group is torch's fake one, which opens no socket and whose collectives do nothing.
    """
    from torch import distributed

    with ExitStack() as stack:
        if distributed.is_available():
            from torch.testing._internal.distributed.fake_pg import FakeStore

            if distributed.is_initialized():
                hint = "Leave it out, or audit in a process that has no process group."
                raise UsageError("--ranks cannot be used inside a distributed run", hint)
            stack.callback(setattr, sys, "excepthook", sys.excepthook)  # which the group wraps
            distributed.init_process_group(
                "fake", rank=rank, world_size=world_size, store=FakeStore()
            )
            stack.callback(distributed.destroy_process_group)
        for name, value in (("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", world_size)):
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, str(value))
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
