"""`compare`: a run's checkpoints in one table, and the best of them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.ranking import (
    Best,
    CheckpointRow,
    Run,
    SettingChange,
    before_blow_up,
    choose_best,
    rows_before,
)
from trainvet.checks import files, runs
from trainvet.checks.files.damage import open_failure
from trainvet.checks.files.folding import one_per_code
from trainvet.commands.compare.deep import FirstBad, WeightTracker
from trainvet.contents.measured import Contents
from trainvet.conventions.file_names import read_name
from trainvet.conventions.metric_names import Mode
from trainvet.core import errors
from trainvet.core.errors import TrainvetError, UsageError
from trainvet.core.paths import path_json
from trainvet.core.text import listing
from trainvet.core.urls import is_url, without_secrets
from trainvet.findings import (
    Count,
    Finding,
    Ignore,
    Result,
    Skipped,
    Verdict,
    common_fields,
    json_value,
)
from trainvet.parallel.cluster import on_cluster
from trainvet.parallel.files import map_files
from trainvet.parallel.tasks import Progress
from trainvet.sources import find_checkpoints, open_source

_MIN_FILES_PER_PROCESS = 6  # fewer indexes are parsed sooner than a process starts
_Outcomes = list[Finding | Skipped]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CompareResult(Result):
    """What `compare` returns.

    Attributes:
        checkpoints: A row for each, in training order, with the fields of the JSON document.
        best: The best valid checkpoint, with its metric and value, or None if there is none.
        settings_changed: Each setting that differs from one checkpoint to the next.
        deep: Whether the tensors were read. If not, the next two are None.
        first_bad: The file and path of the first NaN or Inf in weights or optimizer state.
        last_good: The last valid checkpoint before that, or the last of all.
    """

    command = "compare"
    checkpoints: tuple[CheckpointRow, ...]
    best: Best | None
    settings_changed: tuple[SettingChange, ...]
    deep: bool
    first_bad: FirstBad | None
    last_good: str | None
    last_stable: str | None  # only if the weights of `last_good` had already blown up

    @property
    def is_in_training_order(self) -> bool:
        """False if no checkpoint has an epoch or a step, so that they are sorted by name."""
        return any(row.epoch is not None or row.step is not None for row in self.checkpoints)

    @property
    def why_no_best(self) -> str | None:
        return None if self.best else "no valid file has a usable metric"

    @property
    def all_clear(self) -> str | None:
        """A sentence that says so, if tensors were read and had no NaN or Inf."""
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

    Args:
        *sources: Run folders, files, globs, URLs or live checkpoints, or lists of these.
        metric: The metric that chooses the best. By default, a validation metric is preferred.
        mode: "min" or "max". By default it is inferred from the checkpoints or the metric's name.
        deep: Also read the tensors, for NaN, Inf, the weights' norm and their change.
        cluster: A dask scheduler's address or file, or a `Client`, to read on. Needs `deep`.
        processes: How many processes may parse the files, under multiprocessing's usual rules.
        ignore: Findings to leave out, each as `CODE` or `CODE:GLOB`.
        progress: Called with the bytes read so far and their total, if `deep` is set.

    Returns:
        The table of checkpoints and the best one. A file that cannot be read is a row too.
    """
    rules = Ignore(ignore)
    if mode not in (None, "min", "max"):
        raise UsageError(f"the mode is {mode!r}", "It has to be 'min' or 'max'.")
    by_name = _checkpoints_by_name(sources)
    are_files = all(isinstance(source, str) for source in by_name.values())
    if cluster is not None and not (deep and are_files):
        message = "a cluster is for reading the tensors of files"
        raise UsageError(message, "Add --deep, or leave out --cluster.")
    by_row = _read_indexes(list(by_name.items()), processes if are_files else 1)
    run = Run(list(by_row))
    rows, first_bad, last_good = run.rows, None, None
    outcomes: _Outcomes = []
    if deep:
        with on_cluster(cluster):
            first_bad = _read_tensors(rows, by_name, by_row, rules, progress)
        has_weights = any(row.has_weights for row in rows)
        before = rows_before(rows, first_bad.file) if first_bad else rows
        good = (r.file for r in reversed(before) if r.is_valid and r.has_weights == has_weights)
        last_good = next(good, None)
    else:
        outcomes.append(Skipped("values", "no tensor data was read; --deep looks for NaN and Inf"))
    ignored = 0
    for row in rows:  # rules apply before folding, so that a glob matches each tensor's own path
        own = common_fields(by_row[row], rules)
        outcomes += (replace(finding, file=row.file) for finding in one_per_code(own["findings"]))
        outcomes += own["skipped"]
        ignored += own["ignored"]
    measured = Count("file", sum(row.non_finite is not None for row in rows), len(rows))
    common = common_fields([*outcomes, *runs.CHECKS.run(run)], rules, measured)
    common["ignored"] += ignored
    stable = last_good and before_blow_up(rows, last_good)
    return CompareResult(
        **common,
        checkpoints=tuple(rows),
        best=choose_best(rows, metric, mode),
        settings_changed=run.setting_changes,
        deep=deep,
        first_bad=first_bad,
        last_good=last_good,
        last_stable=None if stable == last_good else stable,
    )


def _checkpoints_by_name(sources: Sequence[object]) -> dict[str, object]:
    """A file is named by its path, and a live checkpoint by its position: `#0`, `#1`..."""
    groups = (s if isinstance(s, list | tuple | Iterator) else [s] for s in sources)
    by_name: dict[str, object] = {}
    for number, source in enumerate(source for group in groups for source in group):
        if isinstance(source, str | os.PathLike):
            by_name |= {without_secrets(p): p for p in find_checkpoints(os.fsdecode(source))}
        else:
            by_name[f"#{number}"] = source
    if not by_name:
        hint = "Name a run's folder, or files."
        raise errors.NoCheckpointsError("there is nothing to compare", hint)
    if all(isinstance(s, str) and not (is_url(s) or os.path.lexists(s)) for s in by_name.values()):
        raise errors.NotFoundError("there is no such file or folder", file=listing(list(by_name)))
    return by_name


def _read_indexes(
    named: list[tuple[str, object]], processes: int
) -> dict[CheckpointRow, _Outcomes]:
    """Return each checkpoint's row, with the outcomes of the checks that read no tensors."""
    processes = min(processes, len(named) // _MIN_FILES_PER_PROCESS)
    results = dict(map_files(_read_index, named, processes, any(is_url(n) for n, _ in named)))
    return dict(
        _unreadable_row(named[index][0], result) if isinstance(result, TrainvetError) else result
        for index, result in sorted(results.items())
    )


def _read_index(named_source: tuple[str, object]) -> tuple[CheckpointRow, _Outcomes]:
    name, source = named_source
    try:
        checkpoint = Checkpoint(open_source(source))
        outcomes = list(files.CHECKS.run(checkpoint))
        problems = (f.text for f in outcomes if isinstance(f, Finding) and f.severity == "error")
        row = CheckpointRow(
            name,
            checkpoint.epoch.value,
            checkpoint.step.value,
            checkpoint.all_metrics,
            checkpoint.lr,
            checkpoint.document.size,
            error=next(problems, None),
            has_weights=bool(checkpoint.structure.weights),
            settings=checkpoint.settings,
            monitors=checkpoint.metrics.monitors,
        )
    except TrainvetError as error:
        return _unreadable_row(name, error)
    return row, outcomes


def _unreadable_row(name: str, error: TrainvetError) -> tuple[CheckpointRow, _Outcomes]:
    from_name, size = read_name(name), os.path.getsize(name) if os.path.isfile(name) else None
    row = CheckpointRow(name, from_name.epoch, from_name.step, size=size)
    return row, [_record_error(row, error)]


def _record_error(row: CheckpointRow, error: TrainvetError) -> Finding:
    if isinstance(error, UsageError | errors.MissingPackageError | errors.NetworkError):
        raise error  # every other file would fail in the same way
    row.error = error.message
    return open_failure(error)


def _read_tensors(
    rows: list[CheckpointRow],
    by_name: dict[str, object],
    by_row: dict[CheckpointRow, _Outcomes],
    rules: Ignore,
    progress: Progress | None,
) -> FirstBad | None:
    """Fill in the rows and add to their outcomes. Return the first NaN or Inf, if there is one."""
    tracker = WeightTracker(rules)
    done, size, total = 0, 0, sum(row.size or 0 for row in rows)

    def file_progress(part: int, whole: int) -> None:
        if progress:
            progress(done + size * part // max(whole, 1), total)

    for row in rows:
        size = row.size or 0
        try:
            if row.has_weights or row.error is None:
                with errors.errors_in(row.file):
                    contents = Contents(open_source(by_name[row.file]), progress=file_progress)
                    by_row[row] += [f for f in tracker.add(row, contents) if f not in by_row[row]]
        except TrainvetError as error:
            by_row[row].append(_record_error(row, error))
        done += size
    return tracker.first_bad
