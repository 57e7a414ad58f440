"""`check`: a dress rehearsal of a training script."""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trainvet.checks.loop import CHECKS
from trainvet.commands.check.answer import Answer
from trainvet.commands.check.bad_step import explained, take_over
from trainvet.commands.check.job import CheckJob
from trainvet.commands.check.merging import merged_outcomes
from trainvet.core.validation import require_int
from trainvet.findings import Count, Finding, Ignore, Origin, Result, Skipped, common_fields
from trainvet.launch.command_line import CommandLine, as_text
from trainvet.launch.files.outside import FileReport
from trainvet.launch.running import CommandRun, run_command
from trainvet.loop.crashes.crash import Crash
from trainvet.user_code.tracebacks import Failure, is_library_file

DEFAULT_STEPS = 25


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CheckResult(Result):
    """What `check` returns. Its fields are those of the JSON document."""

    command = "check"
    target: str
    updates: int  # done or skipped
    reached: list[str]  # of "update", "validation" and "save"
    models: list[dict[str, Any]]  # name, class, parameters, trained
    optimizers: list[dict[str, Any]]  # name, class, groups, parameters, schedulers
    loaders: list[dict[str, Any]]  # name, split, dataset_len, batch_size
    checkpoints: list[dict[str, Any]]  # file, size, holds, loads
    steps: list[dict[str, Any]]  # step, optimizer, loss, gradient_norm, lr, skipped
    data_wait: float | None  # the share of the time in training
    created: list[str]  # the new files that are left
    files: FileReport = field(repr=False)
    answer: Answer = field(repr=False)  # of the lowest rank


def check(
    command: CommandLine,
    *,
    steps: int = DEFAULT_STEPS,
    full_epochs: bool = False,
    ignore: str | Iterable[str] = (),
) -> CheckResult:
    """Rehearse a training script for a few steps, and name what is wrong with it.

    The script runs unchanged in a process of its own, and its existing files are guarded.

    >>> import sys
    >>> checked = check([sys.executable, "examples/train_with_faults.py"], steps=4)
    >>> checked.updates, checked.findings[0].code
    (4, 'stale-gradients')

    Args:
        command: The line that you train with, such as `["python", "train.py", "--lr", "0.1"]`.
        steps: Stop the script after this many optimizer updates.
        full_epochs: Cut no pass over a loader short. `steps` then counts from the second epoch.
        ignore: Findings to leave out, as "CODE" or "CODE:GLOB".

    Returns:
        The findings, the script's models, optimizers and loaders, and the loss of each step.
    """
    rules = Ignore(ignore)
    job = CheckJob(os.getcwd(), require_int("steps", steps, 1), full_epochs)
    with tempfile.TemporaryDirectory(prefix="trainvet-") as kept:
        run = run_command(command, job, on_question=partial(take_over, into=kept))
        answers = run.answers or {0: _answer_for_a_failure(run)}
        outcomes = merged_outcomes(answers)
        if incidents := [answer.incident for answer in answers.values() if answer.incident]:
            outcomes = explained(outcomes, incidents, command)
    updates = max(run.progress.values(), default=0)
    return result_of(as_text(command), answers[min(answers)], outcomes, run.files, rules, updates)


def _answer_for_a_failure(run: CommandRun) -> Answer:
    """No process has answered, so the script was killed, or did not come to train."""
    failure = run.require_failure("without training: it made no backward pass or step")
    step = max(run.progress.values(), default=None)
    crash = Crash(failure, "start" if step is None else None, step, _origin(failure))
    return Answer(outcomes=list(CHECKS.run(crash)), reached=["update"] if step else [])


def _origin(failure: Failure) -> Origin | None:
    for file, line in failure.places:
        if file.endswith(".py") and not is_library_file(file):  # not a launcher such as torchrun
            return Origin("forward", None, None, file.removeprefix(os.getcwd() + os.sep), line)
    return None


def result_of(
    target: str,
    first: Answer,
    outcomes: list[Finding | Skipped],
    files: FileReport,
    rules: Ignore,
    updates: int = 0,
) -> CheckResult:
    updates = len(first.steps) or updates
    counts = (
        Count("update", len(first.steps)),
        Count("sample", first.samples_read),
        Count("checkpoint", len(first.checkpoints)),
    )
    return CheckResult(
        **common_fields([*outcomes, *CHECKS.run(files)], rules, *counts),
        target=target,
        updates=updates,
        reached=first.reached,
        models=first.models,
        optimizers=first.optimizers,
        loaders=first.loaders,
        checkpoints=first.checkpoints,
        steps=first.steps,
        data_wait=first.data_wait,
        created=list(files.created),
        files=files,
        answer=first,
    )
