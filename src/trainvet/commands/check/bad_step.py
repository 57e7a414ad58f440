"""`check` keeps a step that is not finite as `watch` does, and replays it to find its cause."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from trainvet.checks.loop import CHECKS
from trainvet.commands.check.merging import is_about_a_bad_step
from trainvet.core.errors import InternalError, TrainvetError
from trainvet.core.notices import say
from trainvet.findings import Finding, Outcomes, Skipped
from trainvet.loop.watching.summary import WatchOptions

if TYPE_CHECKING:
    from trainvet.launch.command_line import CommandLine
    from trainvet.launch.job import Link
    from trainvet.loop.incidents.incident import Incident
    from trainvet.loop.recording.recorder import Recorder


class BadStepKeeper:
    """A watcher in the script's process. Start it after the recorder's hooks, and end it first."""

    def __init__(self, recorder: Recorder, link: Link) -> None:
        from trainvet.loop.watching.watcher import Watcher

        out = os.path.join(link.scratch_folder(), "watched")
        options = WatchOptions(
            folder=recorder.folder, out=out, on_nan="continue", is_rehearsal=True
        )
        self._link = link
        self.watcher = Watcher(options, lambda summary: None, _never_stop, recorder.hooks)

    def end(self, error: BaseException | None) -> Incident | None:
        """Return the first bad step, whose folder trainvet's own process has taken over."""
        self.watcher.end(error)
        for incident in self.watcher.summary.incidents:
            if incident.folder:
                return replace(incident, folder=self._link.ask(incident.folder))
        return None


def _never_stop() -> NoReturn:
    raise InternalError("a rehearsal was about to be stopped at a bad step")


def take_over(folder: str, into: str) -> str:
    """Move an incident out of the script's scratch folder, which is removed when that ends."""
    return shutil.move(folder, os.path.join(into, str(len(os.listdir(into)))))


def explained(
    outcomes: list[Finding | Skipped], incidents: list[Incident], command: CommandLine
) -> list[Finding | Skipped]:
    """Return the outcomes, with the replay's findings in place of those that they explain."""
    from trainvet.commands.replay.run import diagnose

    incident = min(incidents, key=lambda incident: incident.step)
    say(f"starting the script again to replay step {incident.step:,}, which is not finite")
    try:
        diagnosis = diagnose(incident, command)
    except TrainvetError as error:
        return [*outcomes, Skipped("replay", error.message)]
    if not (diagnosis.replayed and diagnosis.replayed.reproduced):
        return outcomes
    unsaved = diagnosis._replace(incident=replace(incident, folder=None))
    kept = [o for o in outcomes if not is_about_a_bad_step(o)]
    return [*(_under_its_cause(found, kept) for found in CHECKS.run(unsaved)), *kept]


def _under_its_cause(found: Finding | Skipped, others: Outcomes) -> Finding | Skipped:
    """A check may have blamed the very call that gives the NaN, as for a loss's wrong input."""
    if isinstance(found, Skipped) or not (found.origin and found.origin.phase == "forward"):
        return found
    causes = (o for o in others if isinstance(o, Finding) and o.origin == found.origin)
    return next(map(found.under, causes), found)
