"""Judging what a watcher has seen, both while the run goes on and after it."""

import os
from contextlib import suppress

from trainvet.checks.loop import CHECKS
from trainvet.findings import Finding, Ignore, Outcomes, Skipped, common_fields
from trainvet.loop.watching.summary import WatchSummary


def findings_in(outcomes: Outcomes, rules: Ignore) -> tuple[Finding, ...]:
    return common_fields(outcomes, rules)["findings"]


def outcomes_of(subject: object) -> list[Finding | Skipped]:
    """Run the checks. If one raises, return a skip, so that a long run still gets its report."""
    try:
        return list(CHECKS.run(subject))
    except Exception as error:
        reason = f"an unexpected {type(error).__name__} in trainvet: {error}"
        return [Skipped(type(subject).__name__, reason)]


def late_outcomes(summary: WatchSummary) -> list[Finding | Skipped]:
    return [*summary.outcomes, *(found for fact in summary.facts for found in outcomes_of(fact))]


def shown_path(path: str) -> str:
    with suppress(FileNotFoundError):  # The run may have outlived its working folder.
        return path.removeprefix(os.getcwd() + os.sep)
    return path
