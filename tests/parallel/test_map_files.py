"""One function on many files, however they are shared out."""

import os
import pickle
import subprocess
import sys
import time

import pytest
from helpers import linux_only

from trainvet.parallel import files


def double_or_die(number):
    return os._exit(1) if number == 7 else 2 * number


@linux_only
def test_only_the_file_that_kills_its_process_is_lost():
    results = dict(files.map_files(double_or_die, range(40), processes=2, has_urls=False))
    assert results.pop(7).message == "reading it killed the process"
    assert results == {n: 2 * n for n in range(40) if n != 7}


def test_a_loop_replaces_a_pool_that_cannot_be_made(monkeypatch):
    monkeypatch.setattr(files, "process_pool", lambda processes: None)
    assert list(files.map_files(str, [5, 6], processes=2, has_urls=False)) == [(0, "5"), (1, "6")]


def test_the_error_of_the_first_file_is_raised():
    def fail(seconds):
        time.sleep(seconds)
        raise ValueError(f"after {seconds} s")

    with pytest.raises(ValueError, match=r"after 0\.2 s"):
        list(files.map_files(fail, [0.2, 0], processes=1, has_urls=True))


@pytest.mark.parametrize("command", ["compare", "scan"])
def test_a_pool_that_cannot_start_blames_no_file(command, tmp_path):
    for epoch in range(12):
        (tmp_path / f"epoch_{epoch}.pt").write_bytes(pickle.dumps({"epoch": epoch}))
    (script := tmp_path / "unguarded.py").write_text(
        "import multiprocessing, trainvet\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        f"print(trainvet.{command}({str(tmp_path / '*.pt')!r}, processes=2))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "epoch_" not in done.stdout + done.stderr
    assert "ExternalError: worker processes could not be started" in done.stderr
