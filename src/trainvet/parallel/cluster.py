"""A dask.distributed cluster in the place of the threads."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from trainvet.core.errors import ClusterError, MissingPackageError
from trainvet.parallel.executor import CLUSTER, Cluster, release

_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_A_WORKER = 60


@contextmanager
def connected(where: Any) -> Iterator[None]:
    """`where` is a scheduler's address or file, or a Client, which is left open."""
    if not importlib.util.find_spec("distributed"):
        hint = "Install trainvet with its `cluster` extra, here and on the workers."
        raise MissingPackageError("--cluster needs dask.distributed", hint)
    import distributed
    from distributed.comm.core import CommClosedError

    with ExitStack() as stack:
        client = (
            where if isinstance(where, distributed.Client) else stack.enter_context(_client(where))
        )
        _check_workers(client)
        pool = client.get_executor(pure=False)
        stack.callback(_cancel_the_rest, pool)
        token = CLUSTER.set(
            Cluster(pool, sum(client.nthreads().values()), distributed.KilledWorker)
        )
        stack.callback(CLUSTER.reset, token)
        try:
            yield
        except distributed.KilledWorker:
            hint = "Their logs say why; most often it is their memory limit."
            raise ClusterError("one piece of the work killed several workers", hint) from None
        except (CancelledError, CommClosedError, distributed.client.ClosedClientError):
            raise ClusterError("the scheduler was lost", "Start it again.") from None


def _cancel_the_rest(pool: Any) -> None:
    with suppress(RuntimeError, OSError):  # the scheduler may be gone
        pool.shutdown(wait=False)


def _client(where: Any) -> Any:
    distributed = importlib.import_module("distributed")
    is_file = isinstance(where, str) and where.endswith(".json")
    place = {"scheduler_file" if is_file else "address": where}
    hint = "Give the address that `dask scheduler` prints, such as tcp://host:8786."
    if not where or (is_file and not os.path.isfile(where)):
        raise ClusterError(f"there is no scheduler at {where!r}", hint)
    clients = []

    def connect() -> None:
        with suppress(OSError, ValueError, TypeError):
            clients.append(
                distributed.Client(**place, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
            )

    # Its own timeout does not cover a port that accepts and stays silent, as the dashboard's may.
    attempt = threading.Thread(target=connect, daemon=True)
    attempt.start()
    attempt.join(1.5 * _SECONDS_TO_CONNECT)
    if not clients:
        raise ClusterError(f"no scheduler answers at {where}", hint)
    return clients[0]


def _check_workers(client: Any) -> None:
    try:
        client.wait_for_workers(1, _SECONDS_FOR_A_WORKER)
    except TimeoutError:
        message = f"no worker joined the cluster in {_SECONDS_FOR_A_WORKER} s"
        raise ClusterError(message, "Wait until its jobs have started.") from None
    try:
        versions = set(client.run(release).values())
    except ImportError:
        versions = {"none"}
    if others := versions - {release()}:
        message = f"trainvet is at {release()} here, and a worker has {others.pop()}"
        raise ClusterError(message, "Install the same version on the workers.")
