"""Connecting to a dask.distributed cluster, whose workers then do the reading."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from trainvet.core.errors import ClusterError, MissingPackageError

if TYPE_CHECKING:
    from concurrent.futures import Executor

_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_A_WORKER = 60


class Cluster(NamedTuple):
    pool: Executor
    threads: int
    killed_worker: type[Exception]  # raised for a job that kills each worker that takes it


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
        hint = "Install trainvet with its `cluster` extra, here and on the workers."
        raise MissingPackageError("--cluster needs dask.distributed", hint)
    import distributed
    from distributed.comm.core import CommClosedError

    with ExitStack() as stack:
        is_client = isinstance(where, distributed.Client)
        client = where if is_client else stack.enter_context(_connect(distributed.Client, where))
        _check_workers(client)
        pool, threads = client.get_executor(pure=False), sum(client.nthreads().values())
        token = CLUSTER.set(Cluster(pool, threads, distributed.KilledWorker))
        try:
            yield
        except distributed.KilledWorker:
            hint = "Their logs say why; most often it is their memory limit."
            raise ClusterError("one task killed several workers", hint) from None
        except (CancelledError, CommClosedError, distributed.client.ClosedClientError):
            raise ClusterError("the scheduler was lost", "Start it again.") from None
        finally:
            CLUSTER.reset(token)
            with suppress(RuntimeError, OSError):  # the scheduler may be gone
                pool.shutdown(wait=False)  # cancels the remaining jobs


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

    try:
        client.wait_for_workers(1, _SECONDS_FOR_A_WORKER)
    except TimeoutError:
        message = f"no worker joined the cluster in {_SECONDS_FOR_A_WORKER} s"
        raise ClusterError(message, "Wait until its jobs have started.") from None
    try:
        versions = set(client.run(version).values())
    except ImportError:
        versions = {"none"}
    if others := versions - {version()}:
        message = f"trainvet is version {version()} here, and a worker has {others.pop()}"
        raise ClusterError(message, "Install the same version on the workers.")
