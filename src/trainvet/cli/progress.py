"""A progress bar on stderr, for work that turns out to be long."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainvet.parallel.executor import Progress

_DELAY = 1.0  # seconds; importing rich would cost a quick run more than its work
_REFRESH = 0.1


@contextmanager
def delayed_progress(unit: str | None) -> Iterator[Progress]:
    due = time.monotonic() + _DELAY
    is_watched = sys.stderr.isatty()
    bar: Progress | None = None
    with ExitStack() as cleanup:

        def report(done: int, total: int) -> None:
            nonlocal bar
            if bar is None and is_watched and time.monotonic() >= due:
                bar = cleanup.enter_context(_bar(unit))
            if bar:
                bar(done, total)

        yield report


@contextmanager
def _bar(unit: str | None) -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    amounts = (
        (progress.MofNCompleteColumn(), progress.TextColumn(unit))
        if unit
        else (progress.DownloadColumn(), progress.TransferSpeedColumn())
    )
    # No thread of its own, and the streams left alone: workers are forked while it is shown.
    display = progress.Progress(
        progress.TextColumn("reading"),
        progress.BarColumn(),
        *amounts,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with display:
        task, due = display.add_task("", total=None), 0.0

        def update(done: int, total: int) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _REFRESH
                display.update(task, completed=done, total=total or None, refresh=True)

        yield update
