"""Workers end with their parent, and a pool that cannot start leaves none behind."""

import signal
import subprocess
import sys

import pytest
from helpers import linux_only

pytestmark = linux_only


def run_until_all_have_ended(code):
    """Workers inherit the pipes, which therefore close only when the last of them has ended."""
    prelude = "import multiprocessing, os, resource, signal\n"
    prelude += "from trainvet.parallel.processes import process_pool\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + code], capture_output=True, text=True, timeout=60
    )
    return done.returncode, done.stdout


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_end_with_a_terminated_parent(method):
    code = f"""
multiprocessing.set_start_method({method!r})
pool = process_pool(2)
print(pool.submit(abs, -1).result(), flush=True)
signal.raise_signal(signal.SIGTERM)
"""
    assert run_until_all_have_ended(code) == (-signal.SIGTERM, "1\n")


def test_too_few_descriptors_give_no_pool():
    code = """
multiprocessing.set_start_method("fork")
resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
print(process_pool(32), multiprocessing.active_children(), len(os.listdir("/proc/self/fd")) < 16)
"""
    assert run_until_all_have_ended(code) == (0, "None [] True\n")
