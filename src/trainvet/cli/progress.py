"""A progress bar on stderr, for work that turns out to be long."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainvet.stats.executor import Progress

_DELAY = 1.0  # seconds; importing rich would cost a quick run more than its work


@contextmanager
def delayed_progress() -> Iterator[Progress]:
    due = time.monotonic() + _DELAY
    is_watched = sys.stderr.isatty()
    bar: Progress | None = None
    with ExitStack() as cleanup:

        def report(done: int, total: int) -> None:
            nonlocal bar
            if bar is None and is_watched and time.monotonic() >= due:
                bar = cleanup.enter_context(_bar())
            if bar:
                bar(done, total)

        yield report


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("reading"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("")
        yield lambda done, total: display.update(task, completed=done, total=total)
