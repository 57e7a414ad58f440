"""A signal during an atomic write leaves the old file, and nothing beside it."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import linux_only

from trainvet.core.atomic import write_atomically


def write_and(statement, folder, before=""):
    code = f"""
import os, signal
from trainvet.core.atomic import open_atomically
{before}
with open_atomically("a") as a, open_atomically("b"):
    a.write(b"new")
    {statement}
"""
    (folder / "a").write_text("old")
    status = subprocess.run([sys.executable, "-c", code], cwd=folder).returncode
    return status, {file.name: file.read_text() for file in folder.iterdir()}


@linux_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_ends_the_process_and_leaves_no_temporary_file(tmp_path, name):
    default = f"signal.signal(signal.{name}, signal.SIG_DFL)"
    outcome = write_and(f"signal.raise_signal(signal.{name})", tmp_path, default)
    assert outcome == (-signal.Signals[name], {"a": "old"})


@linux_only
@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "lambda *_: None"])
def test_the_programs_own_handler_is_kept(tmp_path, handler):
    before = f"signal.signal(signal.SIGTERM, {handler})"
    outcome = write_and("signal.raise_signal(signal.SIGTERM)", tmp_path, before)
    assert outcome == (0, {"a": "new", "b": ""})


@linux_only
def test_a_forked_child_that_is_terminated_removes_nothing(tmp_path):
    statement = "os.wait() if os.fork() else signal.raise_signal(signal.SIGTERM)"
    assert write_and(statement, tmp_path) == (0, {"a": "new", "b": ""})


def test_any_thread_can_write_and_no_handler_stays(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    write_atomically(str(tmp_path / "a"), b"1")
    with ThreadPoolExecutor() as pool:
        pool.submit(write_atomically, str(tmp_path / "b"), b"2").result()
    assert (signal.getsignal(signal.SIGTERM), sorted(os.listdir(tmp_path))) == (before, ["a", "b"])
