"""A progress bar on stderr, for work that turns out to be long."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

    from trainvet.parallel.tasks import Progress

_DELAY = 1.0  # seconds; importing rich would cost a quick run more than its work
_REFRESH_INTERVAL = 0.1


@contextmanager
def delayed_progress(unit: str | None) -> Iterator[Progress]:
    next_refresh = time.monotonic() + _DELAY
    is_terminal = sys.stderr.isatty()
    bar: rich.progress.Progress | None = None
    with ExitStack() as cleanup:

        def report(done: int, total: int) -> None:
            nonlocal bar, next_refresh
            if not is_terminal or time.monotonic() < next_refresh:
                return
            if bar is None:
                bar = cleanup.enter_context(_bar(unit))
                bar.add_task("", total=None)
            next_refresh = time.monotonic() + _REFRESH_INTERVAL
            bar.update(bar.task_ids[0], completed=done, total=total or None, refresh=True)

        yield report


def _bar(unit: str | None) -> rich.progress.Progress:
    from rich import progress
    from rich.console import Console

    amounts = (
        (progress.MofNCompleteColumn(), progress.TextColumn(unit))
        if unit
        else (progress.DownloadColumn(), progress.TransferSpeedColumn())
    )
    # Workers are forked while the bar is shown, so it starts no thread and redirects no stream.
    return progress.Progress(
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
