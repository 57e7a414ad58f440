"""`compare`: a run's checkpoints in one table, and the best of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.ranking import (
    Best,
    Row,
    before_blow_up,
    choose_best,
    rows_before,
)
from trainvet.checkpoints.run import Run, SettingChange
from trainvet.checks import files, runs
from trainvet.checks.files.damage import open_failure
from trainvet.checks.files.folding import one_per_code
from trainvet.conventions.file_names import read_name
from trainvet.conventions.metric_names import Mode
from trainvet.core.errors import (
    MissingPackageError,
    NetworkError,
    NoCheckpointsError,
    NotFoundError,
    TrainvetError,
    UsageError,
    errors_in,
)
from trainvet.core.paths import path_json
from trainvet.core.text import listing
from trainvet.core.tree import Path
from trainvet.core.urls import REQUESTS_AT_ONCE, is_url, without_secrets
from trainvet.findings.coverage import Count, Skipped
from trainvet.findings.finding import Finding
from trainvet.findings.ignore import Ignore
from trainvet.findings.result import Result, Verdict, common_fields, json_value
from trainvet.parallel.executor import Progress, in_processes, on_cluster
from trainvet.sources import find_checkpoints, open_source


class FirstBad(NamedTuple):
    file: str
    path: Path


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CompareResult(Result):
    """Its public fields are those of the JSON document."""

    command = "compare"
    checkpoints: tuple[Row, ...]
    best: Best | None
    settings_changed: tuple[SettingChange, ...]
    deep: bool
    first_bad: FirstBad | None
    last_good: str | None
    resume_from: str | None  # earlier than `last_good` if the weights had blown up by then

    @property
    def all_clear(self) -> str | None:
        """A sentence, if tensors were read and no NaN or Inf was among them."""
        measured = self.coverage["file"]
        if self.first_bad or not measured.read:
            return None
        return f"No NaN or Inf in the weights or optimizer state of {measured.amount}."

    def _verdict(self) -> Verdict:
        return super()._verdict()._replace(detail="")  # `all_clear` says what was read

    def _own_fields(self) -> dict[str, Any]:
        bad = self.first_bad
        return {
            "checkpoints": [row.to_dict() for row in self.checkpoints],
            "best": self.best and self.best.to_dict(),
            "settings_changed": [json_value(change._asdict()) for change in self.settings_changed],
            "deep": self.deep,
            "first_bad": bad and {"file": bad.file, "path": path_json(bad.path)},
            "last_good": self.last_good,
        }


def compare(
    *sources: object,
    metric: str | None = None,
    mode: Mode | None = None,
    deep: bool = False,
    cluster: Any = None,
    processes: int = 1,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
) -> CompareResult:
    """Put checkpoints in training order and name the best.

    >>> compare("examples/diverging_run", deep=True).first_bad.path
    ('model', '0.weight')

    Each source is a run's folder, a file, a glob or a live checkpoint, or a list of these.
    `deep` reads the tensors too. Up to `processes` processes share the files' indexes, under
    multiprocessing's usual rules.
    """
    rules = Ignore(ignore)
    if mode not in (None, "min", "max"):
        raise UsageError(f"the mode is {mode!r}", "It has to be 'min' or 'max'.")
    by_name = _expand(sources)
    are_files = all(isinstance(source, str) for source in by_name.values())
    if cluster is not None and not (deep and are_files):
        message = "a cluster is for reading the tensors of files"
        raise UsageError(message, "Add --deep, or leave out --cluster.")
    if any(map(is_url, by_name)):  # the time goes into waiting
        from trainvet.parallel.threads import Threads

        with Threads(REQUESTS_AT_ONCE) as pool:
            read = list(pool.map(_row, by_name.items()))
    else:
        read = in_processes(_row, list(by_name.items()), processes if are_files else 1)
    findings = {row.file: [f for f in own if isinstance(f, Finding)] for row, own in read}
    run = Run([row for row, _ in read])
    rows = run.rows
    skipped = [Skipped("values", "no tensor data was read; --deep looks for NaN and Inf")]
    first_bad, last_good = None, None
    if deep:
        with on_cluster(cluster):
            first_bad, skipped = _go_deep(rows, by_name, findings, rules, progress)
        before = rows_before(rows, first_bad.file) if first_bad else rows
        last_good = next(
            (
                row.file
                for row in reversed(before)
                if row.is_valid and row.has_weights == any(r.has_weights for r in rows)
            ),
            None,
        )
    measured = sum(row.non_finite is not None for row in rows)
    skipped += (entry for _, own in read for entry in own if isinstance(entry, Skipped))
    per_file = {row.file: rules.apply(findings[row.file]) for row in rows}
    found = (
        replace(f, file=file) for file, (own, _) in per_file.items() for f in one_per_code(own)
    )
    outcomes = [*found, *runs.CHECKS.run(run), *skipped]
    common = common_fields(outcomes, rules, Count("file", measured, len(rows)))
    common["ignored"] += sum(ignored for _, ignored in per_file.values())
    return CompareResult(
        **common,
        checkpoints=tuple(rows),
        best=choose_best(rows, metric, mode),
        settings_changed=run.setting_changes,
        deep=deep,
        first_bad=first_bad,
        last_good=last_good,
        resume_from=last_good and before_blow_up(rows, last_good),
    )


def _expand(sources: Sequence[object]) -> dict[str, object]:
    """Each checkpoint by its name: its path, or `#0`, `#1`... for live ones."""
    listed = [
        item
        for source in sources
        for item in (source if isinstance(source, list | tuple | Iterator) else [source])
    ]
    by_name: dict[str, object] = {}
    for number, source in enumerate(listed):
        if isinstance(source, str | os.PathLike):
            by_name |= {
                without_secrets(path): path for path in find_checkpoints(os.fsdecode(source))
            }
        else:
            by_name[f"#{number}"] = source
    if not by_name:
        raise NoCheckpointsError("there is nothing to compare", "Name a run's folder, or files.")
    if not any(
        not isinstance(source, str) or is_url(source) or os.path.lexists(source)
        for source in by_name.values()
    ):
        raise NotFoundError(
            "there is no such file or folder", "Check the path.", listing(list(by_name))
        )
    return by_name


def _row(named_source: tuple[str, object]) -> tuple[Row, list[Finding | Skipped]]:
    name, source = named_source
    outcomes: list[Finding | Skipped] = []
    try:
        checkpoint = Checkpoint(open_source(source))
        outcomes += files.CHECKS.run(checkpoint)
        errors = (f for f in outcomes if isinstance(f, Finding) and f.severity == "error")
        row = Row(
            name,
            checkpoint.epoch.value,
            checkpoint.step.value,
            checkpoint.all_metrics,
            checkpoint.rate,
            checkpoint.document.size,
            error=next((error.text for error in errors), None),
            has_weights=bool(checkpoint.structure.weights),
            settings=checkpoint.settings,
            monitors=checkpoint.metrics.monitors,
        )
    except TrainvetError as error:
        named = read_name(name)
        row = Row(
            name,
            named.epoch,
            named.step,
            size=os.path.getsize(name) if os.path.isfile(name) else None,
        )
        outcomes.append(_fail(row, error))
    return row, outcomes


def _fail(row: Row, error: TrainvetError) -> Finding:
    if isinstance(error, UsageError | MissingPackageError | NetworkError):  # so would all files
        raise error
    row.error = error.message
    return open_failure(error)


def _go_deep(
    rows: list[Row],
    by_name: dict[str, object],
    findings: dict[str, list[Finding]],
    rules: Ignore,
    progress: Progress | None,
) -> tuple[FirstBad | None, list[Skipped]]:
    from trainvet.commands.compare.deep import Deep

    reader = Deep(rules)
    done, total = 0, sum(row.size or 0 for row in rows)

    def report(before: int, size: int, part: int, whole: int) -> None:
        if progress:
            progress(before + size * part // max(whole, 1), total)

    for row in rows:
        try:
            if row.has_weights or row.error is None:
                with errors_in(row.file):
                    checkpoint = Checkpoint(open_source(by_name[row.file]))
                    found = reader.add(row, checkpoint, partial(report, done, row.size or 0))
                findings[row.file] += [f for f in found if f not in findings[row.file]]
        except TrainvetError as error:
            findings[row.file].append(_fail(row, error))
        done += row.size or 0
    return reader.first_bad and FirstBad(*reader.first_bad), list(reader.skipped)
