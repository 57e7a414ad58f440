"""How workers are started, and what keeps a fork from breaking a loader that would never fork."""

import gc
import multiprocessing
import os
import socket
import stat
import sys
import threading
from collections import deque
from contextlib import suppress
from logging import Logger
from multiprocessing.process import BaseProcess
from queue import Queue
from types import FunctionType, ModuleType
from typing import Any

_MAX_OBJECTS_SEARCHED = 2000


def context_for(loader: Any) -> Any:
    """Return the multiprocessing context for this loader, or None if it cannot use processes."""
    if not getattr(loader, "num_workers", 0):
        return fork_context()  # the dataset need not be picklable
    # Asked in this way, the default is not fixed, and the user can still set it.
    method = multiprocessing.get_start_method(allow_none=True)
    default = multiprocessing.get_context(method or multiprocessing.get_all_start_methods()[0])
    return loader.multiprocessing_context or default


def fork_context() -> Any:
    """Return the context that forks, or None where a fork is known to be unsafe."""
    torch = sys.modules.get("torch")
    uses_cuda = torch and torch.cuda.is_initialized()
    if uses_cuda or multiprocessing.current_process().daemon or sys.platform != "linux":
        return None
    return multiprocessing.get_context("fork")


def holds_connections(data: object) -> bool:
    """Whether it holds threads or processes, which a fork loses, or a socket, which it shares."""
    seen, queue = {id(data)}, deque([data])
    for _ in range(_MAX_OBJECTS_SEARCHED):
        if not queue:
            break
        if isinstance(found := queue.popleft(), threading.Thread | BaseProcess):
            return True
        if isinstance(found, socket.socket) and found.fileno() >= 0:
            return True
        if isinstance(found, Queue) and threading.active_count() > 1:
            return True
        if not isinstance(found, type | ModuleType | FunctionType | Logger):
            referents = gc.get_referents(found)[: _MAX_OBJECTS_SEARCHED // 20]
            inside = [referent for referent in referents if id(referent) not in seen]
            seen.update(map(id, inside))
            queue += inside
    return False


def reopen_files() -> None:
    """Give a forked process its own position in each open file, so that its parent's stays."""
    if sys.platform != "linux":
        return
    import fcntl

    with suppress(OSError):  # no /proc
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
                if is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as own:
                        own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                        os.dup2(own.fileno(), descriptor, os.get_inheritable(descriptor))
