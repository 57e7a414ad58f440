"""The checkpoints of one training run: their order, their settings, and the best of them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from trainvet.checkpoints.plain_values import values_equal
from trainvet.conventions import metric_names
from trainvet.conventions.file_names import read_name
from trainvet.conventions.metric_names import Mode, is_best_so_far
from trainvet.conventions.name_words import word_set
from trainvet.core.errors import UsageError
from trainvet.core.file_names import NUMBERED_SAVE, common_folder, name_pattern
from trainvet.core.text import listing, natural_key
from trainvet.core.urls import file_name, parent
from trainvet.findings import json_value

_MAX_STABLE_CHANGE = 10  # times the weights' own norm
_MANY_FILES = 4  # among which a metric that only one has ranks nothing


@dataclass(slots=True, eq=False)
class CheckpointRow:
    """One checkpoint of a run. The fields with a repr are public, and make up its JSON."""

    file: str
    epoch: float | None = None
    step: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    lr: float | None = None
    size: int | None = None
    error: str | None = None
    weight_norm: float | None = None
    change: float | None = None
    non_finite: int | None = None  # tensors of weights and optimizer state with NaN or Inf
    has_weights: bool = field(default=False, repr=False)
    parts: dict[str, bool] = field(default_factory=dict, repr=False)  # as `Checkpoint.parts`
    lacks_weights: bool = field(default=False, repr=False)  # that it should have
    # Whether every value of its weights was read, or of its tensors if it has no weights.
    is_measured: bool = field(default=False, repr=False)
    is_folder: bool = field(default=False, repr=False)
    has_optimizer: bool = field(default=False, repr=False)
    has_tensors: bool = field(default=False, repr=False)
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    monitors: dict[str, tuple[Mode | None, str]] = field(default_factory=dict, repr=False)

    @property
    def is_valid(self) -> bool:
        return self.error is None and not self.non_finite

    @property
    def is_checked(self) -> bool:
        """Whether an all-clear may count it."""
        return self.is_measured and self.error is None and not self.lacks_weights

    @property
    def is_named_best(self) -> bool:
        is_in_best = re.fullmatch(
            r"(?i)best([_-](model|checkpoint|ckpt))?", file_name(parent(self.file))
        )
        return "best" in file_name(self.file).lower() or bool(is_in_best)

    def to_dict(self) -> dict[str, Any]:
        return {f.name: json_value(getattr(self, f.name)) for f in fields(self) if f.repr}


@dataclass(frozen=True, slots=True)
class Best:
    file: str
    metric: str
    value: float
    mode: Mode
    reason: str  # says how the direction is known
    mode_assumed: bool

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}


class SettingChange(NamedTuple):
    name: str
    file: str  # the first file with the new value
    before: Any
    after: Any


class Run:
    def __init__(self, rows: Sequence[CheckpointRow]) -> None:
        self.rows = in_training_order(rows)

    @cached_property
    def setting_changes(self) -> tuple[SettingChange, ...]:
        return tuple(
            SettingChange(name, after.file, old, new)
            for before, after in pairwise(row for row in self.rows if row.settings)
            for name in before.settings | after.settings
            if not values_equal(old := before.settings.get(name), new := after.settings.get(name))
        )

    @cached_property
    def missing_parts(self) -> dict[CheckpointRow, dict[str, bool]]:
        """The parts that a checkpoint lacks, although most others with a name like it have them."""
        series: dict[str, list[CheckpointRow]] = {}
        for row in self.rows:
            if row.error is None and not row.lacks_weights:
                series.setdefault(name_pattern(row.file), []).append(row)
        missing = {}
        for rows in series.values():
            holders = Counter(part for row in rows for part in row.parts.items())
            # Of the files of one save, such as each rank's, only one need have the model.
            saves = {_time(row) for row in rows if row.has_weights} - {(None, None)}
            rows = [row for row in rows if row.has_weights or _time(row) not in saves]
            most = min(len(rows) // 2 + 1, max(len(rows) - 1, 1))
            usual = [part for part, number in holders.items() if number >= most]
            for row in rows:
                if parts := {name: is_model for name, is_model in usual if name not in row.parts}:
                    missing[row] = parts
        return missing


def last_good(rows: Sequence[CheckpointRow], first_bad: str | None) -> str | None:
    """Return the last checkpoint before the first bad one that was read in full and is valid."""
    has_weights = any(row.has_weights for row in rows)
    before = rows_before(rows, first_bad) if first_bad else rows
    good = [r for r in before if r.is_valid and r.is_checked and r.has_weights == has_weights]
    # Training resumes from a folder with an optimizer, not from the model exported beside it.
    if any(row.is_folder and row.has_optimizer for row in good):
        good = [row for row in good if row.has_optimizer]
    return good[-1].file if good else None


def forget_save_counts(rows: Sequence[CheckpointRow]) -> None:
    """If whole checkpoints show that the number in their names is no step, it is none in any."""
    whole = (row for row in rows if row.is_folder and row.has_optimizer)
    counted = {name_pattern(row.file) for row in whole if row.step is None}
    for row in rows:
        if name_pattern(row.file) in counted and row.step == read_name(row.file).step:
            row.step = None


def in_training_order(rows: Sequence[CheckpointRow]) -> list[CheckpointRow]:
    """Sort by epoch and step. A file with only one is placed by it, and one with neither last."""
    # A run's own folder holds its final model, which comes after a checkpoint of the same step.
    folders = {parent(row.file).rstrip("/") or "." for row in rows}
    rows = sorted(rows, key=lambda row: (row.file.rstrip("/") in folders, natural_key(row.file)))
    with_epoch = [row for row in rows if row.epoch is not None]
    with_step = [row for row in rows if row.step is not None]
    if len(with_epoch) >= len(with_step):
        ordered, other = sorted(with_epoch, key=lambda r: (r.epoch, r.step or 0)), "step"
    else:
        ordered, other = sorted(with_step, key=lambda r: (r.step, r.epoch or 0)), "epoch"
    placed, last = set(ordered), []
    for row in rows:
        value = getattr(row, other)
        if row in placed:
            continue
        if value is None:
            last.append(row)
            continue
        values = (getattr(r, other) for r in ordered)
        later = (index for index, v in enumerate(values) if v is not None and v > value)
        ordered.insert(next(later, len(ordered)), row)
    return ordered + last


def rows_before(rows: Sequence[CheckpointRow], file: str) -> list[CheckpointRow]:
    """Return the earlier rows, except those of the same save, such as a GAN's or another rank's."""
    index = [row.file for row in rows].index(file)
    time = _time(rows[index])
    if time != (None, None):
        return [row for row in rows[:index] if _time(row) != time]
    shared = common_folder([row.file for row in rows])
    save = _save_in_path(file.removeprefix(shared))
    earlier = ((row, _save_in_path(row.file.removeprefix(shared))) for row in rows[:index])
    return [row for row, other in earlier if save is None or other != save]


def _save_in_path(path: str) -> str | None:
    """Return the start of global_step_20/actor/rank_0.pt or of 20_net_G.pth that names its save."""
    match = re.match(rf"(?:(.*[/\\])?{NUMBERED_SAVE}[/\\]|(.*[/\\])?[0-9]+_(?=[^/\\]*\Z))", path)
    return match[0] if match else None


def _time(row: CheckpointRow) -> tuple[float | None, float | None]:
    return row.epoch, row.step


def before_blow_up(rows: Sequence[CheckpointRow], last_good: str) -> str:
    """Return the file to resume from. Weights usually grow for a while before they overflow."""
    end = [row.file for row in rows].index(last_good) + 1
    valid = (row for row in rows[:end] if row.is_valid)
    stable = list(takewhile(lambda row: (row.change or 0) < _MAX_STABLE_CHANGE, valid))
    return stable[-1].file if stable else last_good


def ranked_metrics(rows: Sequence[CheckpointRow]) -> list[str]:
    """Return all metric names, sorted by how suitable each is for choosing a checkpoint."""
    names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    monitored = {prefix + name for row in rows for name in row.monitors for prefix in ("", "best_")}

    def sort_key(name: str) -> tuple[object, ...]:
        found = word_set(name)
        is_loss = bool(found & {"loss", "losses"})
        is_undirected = metric_names.direction(name) is None
        if found & metric_names.VALIDATION_WORDS:
            priority = 1
        elif found & metric_names.TRAINING_WORDS:
            priority = 5
        elif "test" in found:
            priority = 3
        else:  # a plain `loss` is nearly always the training loss, and a plain `acc` not
            priority = 4 if is_loss and not is_best_so_far(name) else 2
        values = [row.metrics[name] for row in rows if name in row.metrics]
        is_constant = len(values) > 1 and min(values) == max(values)
        is_setting = is_constant and is_undirected and not metric_names.is_metric_name(name)
        is_monitored = name in monitored and priority < 4
        ties = (is_best_so_far(name), -len(values), not is_loss, is_undirected)
        return is_setting, not is_monitored, priority, *ties

    return sorted(names, key=sort_key)


def stray_metrics(rows: Sequence[CheckpointRow]) -> dict[str, str]:
    """Return the metrics that one file of many happens to have, with that file.

    A trainer's monitored metric, a best so far, and the score of a file named "best" are each the
    outcome of a comparison, and so they are not among these.
    """
    if len(rows) < _MANY_FILES:
        return {}
    holders = Counter(name for row in rows for name in row.metrics)
    return {
        name: row.file
        for row in rows
        for name in row.metrics
        if holders[name] == 1
        and not (row.is_named_best or name in row.monitors or is_best_so_far(name))
    }


def selectable(rows: Sequence[CheckpointRow]) -> list[CheckpointRow]:
    """Return the valid rows, without those that lack a model unless all do."""
    valid = [row for row in rows if row.is_valid]
    return [row for row in valid if not row.lacks_weights] or valid


def choose_best(
    rows: Sequence[CheckpointRow], metric: str | None, mode: Mode | None
) -> Best | None:
    """Return the best of the valid rows with a finite metric. `rows` are in training order."""
    names, valid = ranked_metrics(rows), selectable(rows)
    stray = stray_metrics(rows)
    usable = (name for name in names if name not in stray and _with_finite(valid, name))
    name = _find_metric(metric, names) if metric else next(usable, None)
    if name is None or not (candidates := _with_finite(valid, name)):
        return None
    values = [row.metrics[name] for row in candidates]
    found, why = (mode, "as you asked") if mode else _infer_mode(name, rows)
    value = max(values) if found == "max" else min(values)
    tied = [row for row in candidates if row.metrics[name] == value]
    # The earliest, because a best so far is copied into every later file.
    earliest = [row for row in tied if _time(row) in (_time(tied[0]), (None, None))]
    named_best = [row for row in earliest if row.is_named_best]
    best = (named_best or tied)[0]
    reason = f"{'higher' if found == 'max' else 'lower'} is better, {why}"
    if is_best_so_far(name):
        reason += "; this is the first file to record that best"
        if best is candidates[0] and not named_best:
            reason += ", which an earlier, deleted checkpoint may have set"
    if not best.has_weights and any(row.has_weights for row in rows):
        reason += "; this file holds no weights"
    return Best(best.file, name, value, found or "min", reason, found is None)


def _with_finite(rows: Sequence[CheckpointRow], name: str) -> list[CheckpointRow]:
    return [row for row in rows if math.isfinite(row.metrics.get(name, math.nan))]


def _infer_mode(name: str, rows: Sequence[CheckpointRow]) -> tuple[Mode | None, str]:
    """Return the direction in which a metric improves, and a phrase that says how it is known."""
    for row in reversed(rows):
        monitor = row.monitors.get(name) or row.monitors.get(name.removeprefix("best_"))
        if monitor and monitor[0]:
            return monitor[0], f"according to {monitor[1]}"
    if named := metric_names.direction(name):
        return named, "judging by its name"
    record = name if is_best_so_far(name) else f"best_{name}"
    series = [row.metrics[record] for row in _with_finite(rows, record)]
    rises = {after > before for before, after in pairwise(series) if after != before}
    if rises == {True}:
        return "max", f"since {record} only rises"
    if rises == {False}:
        return "min", f"since {record} only falls"
    return None, "which is only assumed; use --mode max if higher is better"


def _find_metric(asked: str, names: list[str]) -> str:
    def normalized(name: str) -> str:
        return re.sub(r"[./ -]", "_", name.lower())

    if asked in names:
        return asked
    exact = [name for name in names if normalized(name) == normalized(asked)]
    endings = [name for name in names if normalized(name).endswith("_" + normalized(asked))]
    matches = exact or [name for name in endings if not is_best_so_far(name)] or endings
    if len(matches) == 1:
        return matches[0]
    if matches:
        hint = f"Choose one of {listing(matches, 20)}."
        raise UsageError(f"the metric {asked!r} is ambiguous", hint)
    hint = f"These files have {listing(names, 20)}." if names else "These files have no metrics."
    raise UsageError(f"no checkpoint has the metric {asked!r}", hint)
