"""The part of `watch` that runs inside the script's process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from trainvet.commands.watch.launchers import hide_traceback_after_stop, note_stop
from trainvet.commands.watch.out_folder import keep_out_of_git
from trainvet.commands.watch.outcomes import findings_in, late_outcomes, outcomes_of, shown_path
from trainvet.core.notices import say
from trainvet.findings import Finding, Ignore
from trainvet.launch.environment import session_mode
from trainvet.loop.replaying.outcome import Diagnosis
from trainvet.loop.watching.summary import WatchOptions, WatchSummary

if TYPE_CHECKING:
    from trainvet.loop.incidents.incident import Incident
    from trainvet.loop.watching.watcher import Watcher


@dataclass
class WatchJob:
    """Starts the watcher, and prints each finding at once, since the report may be days away."""

    options: WatchOptions
    rules: Ignore
    watcher: Watcher = field(init=False)
    _send: Callable[[WatchSummary], None] = field(init=False)
    _told: set[object] = field(init=False, default_factory=set)
    _was_stopped: bool = field(init=False, default=False)

    def start(self, send: Callable[[WatchSummary], None]) -> None:
        from trainvet.loop.watching.watcher import Watcher

        if session_mode():
            hide_traceback_after_stop()
        self._send = send
        self.watcher = Watcher(self.options, self._changed, self.stop)
        self.watcher.start()

    def end(self, error: BaseException | None) -> None:
        self.watcher.end(error)

    def stop(self) -> NoReturn:
        """SystemExit escapes `except Exception`, runs `finally`, and prints no traceback."""
        if not self._was_stopped:
            self._was_stopped = True
            note_stop()
            raise SystemExit(1)
        try:  # The script has swallowed the first SystemExit.
            self.end(None)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)

    def _changed(self, summary: WatchSummary) -> None:
        self._send(summary)
        keep_out_of_git(self.options.out)
        with suppress(Exception):  # The report tells the same, or that a check has failed.
            self._tell_news(summary)

    def _tell_news(self, summary: WatchSummary) -> None:
        for incident in summary.incidents:
            if self._is_new((incident.kind, incident.step)):
                kept = f" Incident: {shown_path(incident.folder)}" if incident.folder else ""
                for finding in findings_in(outcomes_of(Diagnosis(incident)), self.rules)[:1]:
                    say(f"{_news_of(incident, finding)}.{kept}")
        if summary.rank == 0:  # The others would mostly repeat it.
            for finding in findings_in(late_outcomes(summary), self.rules):
                if self._is_new((finding.code, finding.origin)):
                    say(f"{finding.code}: {finding.text}.")

    def _is_new(self, news: object) -> bool:
        is_new = news not in self._told
        self._told.add(news)
        return is_new


def _news_of(incident: Incident, finding: Finding) -> str:
    if incident.action == "stopped":  # The report follows at once.
        return f"stopping the run, since step {incident.step:,} is not finite"
    skipped = ". The update is skipped" if incident.action == "skipped" else ""
    return f"{finding.code}: {finding.text}{skipped}"
