"""Connecting to a dask.distributed cluster, whose workers then do the reading."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from trainvet.core import limits
from trainvet.core.errors import ClusterError, MissingPackageError
from trainvet.core.notices import notify

if TYPE_CHECKING:
    from concurrent.futures import Future

Output = TypeVar("Output")

_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_A_WORKER = 60
_SECONDS_BETWEEN_COUNTS = 3  # of the workers, while no job ends


class Cluster:
    """Runs jobs on a client's workers, under the limits that are set in this process."""

    def __init__(self, client: Any, killed_worker: type[Exception]) -> None:
        self._client, self._limits = client, limits.in_environment()
        self.pool = client.get_executor(pure=False)
        self.threads: int = max(1, sum(client.nthreads().values()))
        self.killed_worker = killed_worker  # raised for a job that kills each worker that takes it

    def submit(self, function: Callable[..., Output], /, *arguments: Any) -> Future[Output]:
        future: Future[Output] = self.pool.submit(_Job(partial(function, *arguments), self._limits))
        return future

    def wait(self, futures: Collection[Future[Any]]) -> None:
        """Wait until one of the jobs has ended, and say so if no worker is left to run them."""
        from concurrent.futures import FIRST_COMPLETED, wait

        had_workers = True
        while not wait(futures, _SECONDS_BETWEEN_COUNTS, FIRST_COMPLETED).done:
            with suppress(OSError):  # a lost scheduler cancels the jobs
                has_workers = self._client.status != "running" or bool(self._client.nthreads())
                if had_workers and not has_workers:
                    notify("the cluster has no workers left; waiting for new ones (Ctrl-C stops)")
                had_workers = has_workers

    def result(self, future: Future[Output]) -> Output:
        self.wait([future])
        return future.result()


class _Job:
    """A call that shows no arguments: Dask logs those of a failed job, and a URL may be secret."""

    def __init__(self, call: Callable[[], Any], sent_limits: dict[str, int]) -> None:
        self._call, self._limits = call, sent_limits

    def __call__(self) -> Any:
        token = limits.SENT.set(self._limits)
        try:
            return self._call()
        finally:
            limits.SENT.reset(token)


CLUSTER: ContextVar[Cluster | None] = ContextVar("cluster", default=None)


@contextmanager
def on_cluster(where: Any) -> Iterator[None]:
    """Read files on a cluster: a scheduler's address or file, a Client (left open), or None."""
    if where is None:
        yield
        return
    from concurrent.futures import CancelledError
    from importlib.util import find_spec

    if not find_spec("distributed"):
        hint = "Here and on the workers: pip install distributed"
        raise MissingPackageError("--cluster needs dask.distributed", hint)
    import distributed
    from distributed.comm.core import CommClosedError

    with ExitStack() as stack:
        is_client = isinstance(where, distributed.Client)
        client = where if is_client else stack.enter_context(_connect(distributed.Client, where))
        _check_workers(client)
        token = CLUSTER.set(cluster := Cluster(client, distributed.KilledWorker))
        try:
            yield
        except distributed.KilledWorker:
            hint = "Their logs say why; most often it is their memory limit."
            raise ClusterError("one task killed several workers", hint) from None
        except Exception as error:
            # What a closed client raises depends on Dask's version, and may be a bare Exception.
            is_lost = isinstance(error, CancelledError | CommClosedError)
            if not is_lost and client.status == "running":
                raise
            raise ClusterError("the scheduler was lost", "Start it again.") from None
        finally:
            CLUSTER.reset(token)
            with suppress(RuntimeError, OSError):  # the scheduler may be gone
                cluster.pool.shutdown(wait=False)  # cancels the remaining jobs


def _connect(client_class: Any, where: Any) -> Any:
    is_file = isinstance(where, str) and where.endswith(".json")
    target = {"scheduler_file" if is_file else "address": where}
    hint = "Give the address that `dask scheduler` prints, such as tcp://host:8786."
    if not where or (is_file and not os.path.isfile(where)):
        raise ClusterError(f"there is no scheduler at {where!r}", hint)
    made = []

    def connect() -> None:
        with suppress(OSError, ValueError, TypeError):
            made.append(client_class(**target, timeout=_SECONDS_TO_CONNECT, set_as_default=False))

    # Dask's timeout does not cover a port that accepts and stays silent, as the dashboard's may.
    attempt = threading.Thread(target=connect, daemon=True)
    attempt.start()
    attempt.join(1.5 * _SECONDS_TO_CONNECT)
    if not made:
        raise ClusterError(f"no scheduler answers at {where}", hint)
    return made[0]


def _check_workers(client: Any) -> None:
    def version() -> str:  # nested, so that it is sent by value and runs on any release
        return str(importlib.import_module("trainvet").__version__)

    if not client.nthreads():
        notify(f"the cluster has no workers; waiting up to {_SECONDS_FOR_A_WORKER} s for one")
    try:
        client.wait_for_workers(1, _SECONDS_FOR_A_WORKER)
    except TimeoutError:
        message = f"no worker joined the cluster in {_SECONDS_FOR_A_WORKER} s"
        raise ClusterError(
            message, "Start a worker, or wait until its job has left the queue."
        ) from None
    try:
        versions = set(client.run(version).values())
    except ImportError:
        versions = {"none"}
    if others := versions - {version()}:
        message = f"trainvet is version {version()} here, and a worker has {others.pop()}"
        raise ClusterError(message, "Install the same version on the workers.")
