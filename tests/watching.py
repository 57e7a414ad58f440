"""Runs a script under the watcher in this process, which saves the seconds to start torch."""

import contextlib
import os
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import heap
import torch
from rehearsing import HEADER

from trainvet.loop.watching.summary import WatchOptions, WatchSummary
from trainvet.loop.watching.watcher import Watcher


class Stopped(BaseException):
    pass


@dataclass
class Watched:
    summary: WatchSummary
    variables: dict  # the script's globals, as it left them
    error: BaseException | None  # the script's own

    @property
    def incident(self):
        (incident,) = self.summary.incidents
        return incident


def run_script(source):
    """Run it as train.py in the current folder, after HEADER. Return its globals and its error."""
    path = Path("train.py").absolute()
    path.write_text(HEADER + "\n" + textwrap.dedent(source).removeprefix("\n"))
    variables, argv, sys.argv = (
        {"__name__": "__main__", "__file__": str(path)},
        sys.argv,
        ["train.py"],
    )
    try:
        exec(compile(path.read_text(), path, "exec"), variables)
    except (Exception, SystemExit, Stopped) as error:
        return variables, error.with_traceback(error.__traceback__.tb_next)
    finally:
        sys.argv = argv
        torch.set_grad_enabled(True)
    return variables, None


def watch(source, may_fail=False, **options):
    """Watch a script in the current folder. Its incidents and its log go into `watched`."""

    def stop():
        raise Stopped

    folder = os.getcwd()
    options = WatchOptions(folder=folder, out=os.path.join(folder, "watched"), **options)
    watcher, error = Watcher(options, lambda summary: None, stop), None
    heap.set_aside()  # so that the search for modules finds only those of the script
    watcher.start()
    try:
        variables, error = run_script(source)
    finally:
        with contextlib.suppress(Stopped):
            watcher.end(error)
    error = None if isinstance(error, Stopped) else error
    if not may_fail:
        assert not watcher.summary.outcomes
        if error:
            raise error
    return Watched(watcher.summary, variables, error)
