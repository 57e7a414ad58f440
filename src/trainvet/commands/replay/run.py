"""`replay`: run the step of an incident again, and find its cause and its samples."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from trainvet.checks.loop import CHECKS
from trainvet.checks.loop.incidents.diagnosis import with_the_curve
from trainvet.commands.replay.job import ReplayJob
from trainvet.commands.scripts.result import TargetResult
from trainvet.findings import Count, Ignore, Skipped, common_fields
from trainvet.findings.result import Verdict
from trainvet.launch.command_line import CommandLine, as_text
from trainvet.launch.running import run_command, script_failed
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.incidents.lookup import incident_to_replay
from trainvet.loop.incidents.reading import read_incident
from trainvet.loop.replaying.outcome import Diagnosis, Replayed
from trainvet.loop.replaying.trials import Answer, History
from trainvet.user_code.guards.file_kinds import is_within
from trainvet.user_code.tracebacks import Failure

_MAX_STARTS = 8
_TOO_EARLY = "before it reached the incident's step"
_EXISTS = re.compile(r"(?<!not )\bexists\b|already exist|not empty", re.IGNORECASE)
_PATH = re.compile(r"""[^\s'"`()\[\],]+""")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ReplayResult(TargetResult):
    """What `replay` returns. Its fields are those of the JSON document."""

    command = "replay"
    target: str
    incident: str  # its folder
    step: int
    reproduced: bool | None  # None if the step could not be tried
    loss: float | None
    incident_loss: float | None
    trials: int  # forward and backward passes that told something
    diagnosis: Diagnosis = field(repr=False)

    def _verdict(self) -> Verdict:
        labels = {True: ("Reproduced", "error"), False: ("Not reproduced", "good")}
        label = ("Not replayed", "warning") if self.reproduced is None else labels[self.reproduced]
        return Verdict([label, *self._severity_counts()], "")


def replay(
    incident: str | os.PathLike[str], command: CommandLine, *, ignore: str | Iterable[str] = ()
) -> ReplayResult:
    """Run the step of an incident again, and name the operation and the samples that spoil it.

    The script runs unchanged in a process of its own, and its existing files are guarded.

    >>> import sys, tempfile, trainvet
    >>> command = [sys.executable, "examples/train_until_nan.py"]
    >>> with tempfile.TemporaryDirectory() as out:
    ...     incident = trainvet.watch(command, out=out, replay=False).incidents[-1]
    ...     replayed = replay(incident, command)
    >>> replayed.reproduced, replayed.findings[0].origin.op
    (True, 'sqrt')

    Args:
        incident: A folder that `watch` has written, or a run's folder that has only one.
        command: The line that was watched, such as `["python", "train.py", "--lr", "0.1"]`.
        ignore: Findings to leave out, as "CODE" or "CODE:GLOB".

    Returns:
        Whether the step goes wrong again, and if so a finding with its origin and its samples.
    """
    rules, stored = Ignore(ignore), incident_to_replay(incident)
    replayed = _replayed(stored, command)
    diagnosis = Diagnosis(stored, replayed)
    outcomes = [*CHECKS.run(diagnosis), *CHECKS.run(replayed.files)]
    if replayed.untried and not any(isinstance(outcome, Skipped) for outcome in outcomes):
        outcomes.append(Skipped("the step", replayed.untried))
    return ReplayResult(
        **common_fields(outcomes, rules, Count("trial", replayed.trials)),
        target=as_text(command),
        incident=stored.folder or "",
        step=stored.step,
        reproduced=replayed.reproduced,
        loss=replayed.loss,
        incident_loss=stored.loss if replayed.loss_in_run is None else replayed.loss_in_run,
        trials=replayed.trials,
        diagnosis=diagnosis,
        files=replayed.files,
    )


def diagnose(incident: Incident, command: CommandLine) -> Diagnosis:
    """Replay quietly, for a command that has just run the script and shown its output."""
    assert incident.folder
    # Its weights may have been removed since, to bound the disk that incidents take.
    return Diagnosis(incident, _replayed(read_incident(incident.folder), command, is_quiet=True))


def _replayed(incident: Incident, command: CommandLine, is_quiet: bool = False) -> Replayed:
    """Start the script again as long as it ends before the search, and each start gets further."""
    incident = replace(incident, folder=os.path.abspath(incident.folder or ""))
    history = History({})
    created: list[str] = []
    changed: list[str] = []
    hidden: tuple[str, ...] = ()
    for _ in range(_MAX_STARTS):
        job = ReplayJob(os.getcwd(), incident, history)
        run = run_command(command, job, is_quiet=is_quiet, hidden=hidden)
        if not (run.answers or hidden) and (refused := _refused_folders(run.failure, incident)):
            created += run.files.created
            again = run_command(command, job, is_quiet=is_quiet, hidden=refused)
            if again.answers:  # Otherwise the first error is the one to report.
                run, hidden = again, refused
        created += run.files.created
        changed += run.files.changed
        if run.answers:
            answer: Answer = run.answers[min(run.answers)]
        elif history.tried:  # What the earlier starts have found still holds.
            break
        else:
            raise script_failed(
                run.require_failure("without training: it made no backward pass"), _TOO_EARLY
            )
        if answer.failure and not (answer.history and answer.history.tried):
            raise script_failed(answer.failure, _TOO_EARLY)
        if answer.history in (None, history):
            break
        history = answer.history or history
    files = replace(
        run.files, created=tuple(dict.fromkeys(created)), changed=tuple(dict.fromkeys(changed))
    )
    return replace(with_the_curve(incident, answer.replayed), files=files, hidden=hidden)


def _refused_folders(failure: Failure | None, incident: Incident) -> tuple[str, ...]:
    """Return the folders that an error says exist already, as the watched run's output does."""
    if not (failure and _EXISTS.search(failure.text)):
        return ()
    words = (word.rstrip(".:") for word in _PATH.findall(failure.text))
    folders = {os.path.realpath(word) for word in words if os.path.isdir(word)}
    needed = os.getcwd(), os.path.realpath(incident.folder or "")
    return tuple(f for f in sorted(folders) if not any(is_within(path, f) for path in needed))
