"""The result of `watch`, built from the summaries that the watched processes have sent."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from trainvet.commands.check.merging import of_all_ranks
from trainvet.commands.watch.incidents import chief_incident, outcomes_of_incidents
from trainvet.commands.watch.outcomes import late_outcomes
from trainvet.commands.watch.repeats import fold_overflows, fold_spikes
from trainvet.findings import Count, Finding, Ignore, Result, Skipped, common_fields
from trainvet.findings.result import Verdict
from trainvet.loop.incidents.incident import Incident
from trainvet.loop.replaying.outcome import Diagnosis
from trainvet.loop.watching.log import logged_updates
from trainvet.loop.watching.summary import WatchSummary

_WHY_NO_SUMMARY = "it ran on another machine, or ended before its first backward pass"
_WHY_NO_SUMMARY_IN_BLOCK = "a `with` block learns only of its steps that are not finite"


@dataclass(frozen=True, kw_only=True)
class Watched:
    """What is known of a run once it has ended."""

    command: str | None  # the command line, if it is known
    summaries: Sequence[WatchSummary]  # of each process that has trained
    status: int | None = None  # None for a `with` block
    obstacles: Sequence[str] = ()  # why some of it may not have been watched

    @property
    def is_empty(self) -> bool:
        return not any(summary.backwards for summary in self.summaries)

    @property
    def was_stopped(self) -> bool:
        return any(summary.has_stopped for summary in self.summaries)

    @property
    def incidents(self) -> list[Incident]:
        return [incident for summary in self.summaries for incident in summary.incidents]

    @property
    def stopping(self) -> Incident | None:
        """The incident for which the run was stopped, unless a rank elsewhere has it."""
        return next((found for found in self.incidents if found.action == "stopped"), None)

    @property
    def world_size(self) -> int:
        return max((summary.world_size for summary in self.summaries), default=1)

    @property
    def runs(self) -> list[WatchSummary]:
        """The summaries of the lowest rank. A shell script may train several times."""
        lowest = min((summary.rank for summary in self.summaries), default=0)
        return [summary for summary in self.summaries if summary.rank == lowest]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class WatchResult(Result):
    """What `watch` gives. Its fields are those of the JSON document."""

    command = "watch"
    target: str | None  # the command line
    updates: int  # done or skipped
    incidents: list[str]  # their folders
    log: str | None
    status: int | None  # the script's, with -N for signal N; None for a `with` block
    watched: Watched = field(repr=False)
    diagnosis: Diagnosis | None = field(repr=False)  # of the chief incident
    page: str | None = field(default=None, repr=False)  # the saved report

    def _verdict(self) -> Verdict:
        if self.watched.is_empty:
            return Verdict([("Nothing was watched", "warning"), *self._severity_counts()], "")
        return super()._verdict()


def result_of(watched: Watched, rules: Ignore, *replays: Diagnosis | Skipped) -> WatchResult:
    """Build the result. `replays` has each replay's diagnosis, or why there is none."""
    diagnoses = [replay for replay in replays if isinstance(replay, Diagnosis)]
    if not diagnoses and (chief := chief_incident(watched.incidents, rules)):
        diagnoses = [Diagnosis(chief)]
    outcomes = outcomes_of_incidents(watched.incidents, diagnoses, watched.command)
    outcomes += [replay for replay in replays if isinstance(replay, Skipped)]
    outcomes += _of_the_processes(watched)
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    findings = fold_spikes(fold_overflows(findings, (f for run in watched.runs for f in run.facts)))
    skipped = [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
    updates = sum(map(_updates, watched.runs))
    return WatchResult(
        **common_fields([*findings, *skipped], rules, Count("update", updates)),
        target=watched.command,
        updates=updates,
        incidents=[incident.folder for incident in watched.incidents if incident.folder],
        log=next((run.log for run in reversed(watched.runs) if run.log), None),
        status=watched.status,
        watched=watched,
        diagnosis=next(iter(diagnoses), None),
    )


def _of_the_processes(watched: Watched) -> Iterator[Finding | Skipped]:
    by_rank: dict[int, list[Finding | Skipped]] = {}
    for summary in watched.summaries:
        by_rank.setdefault(summary.rank, []).extend(late_outcomes(summary))
    if by_rank:
        why = _WHY_NO_SUMMARY_IN_BLOCK if watched.status is None else _WHY_NO_SUMMARY
        yield from of_all_ranks(by_rank, watched.world_size, why)
    if watched.is_empty:
        for reason in watched.obstacles or ["no backward pass was seen"]:
            yield Skipped("the run", reason)
    else:
        yield from (Skipped("a part of the run", reason) for reason in watched.obstacles)


def _updates(summary: WatchSummary) -> int:
    """Count by the log, since the last summary of a killed process may be days older."""
    has_ended = any(incident.action == "ended" for incident in summary.incidents)
    if summary.log and not (summary.has_stopped or has_ended):  # The log counts that step too.
        with suppress(OSError):
            return max(summary.updates, logged_updates(summary.log))
    return summary.updates
