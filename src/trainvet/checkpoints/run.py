"""The checkpoints of one training run: their order, what they lack, and where to resume."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from trainvet.checkpoints.plain_values import values_equal
from trainvet.conventions.file_names import read_name
from trainvet.conventions.metric_names import Mode
from trainvet.core.curves import Series
from trainvet.core.file_names import NUMBERED_SAVE, common_folder, name_pattern
from trainvet.core.text import natural_key
from trainvet.core.urls import file_name, parent
from trainvet.findings import json_value

_NOUN = r"([_-](model|checkpoint|ckpt))?"
# The name of a folder that holds one save of a run, and is not the run's own.
_SAVE_FOLDER = rf"{NUMBERED_SAVE}|(best|last|latest|final){_NOUN}"
_MAX_STABLE_CHANGE = 10  # times the weights' own norm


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
    metric_sources: dict[str, str] = field(default_factory=dict)  # of those that are from a log
    has_weights: bool = field(default=False, repr=False)
    parts: dict[str, bool] = field(default_factory=dict, repr=False)  # as `Checkpoint.parts`
    lacks_weights: bool = field(default=False, repr=False)  # that it should have
    # Whether every value of its weights was read, or of its tensors if it has no weights.
    is_measured: bool = field(default=False, repr=False)
    is_spoilt: bool = field(default=False, repr=False)  # it was saved after the run had diverged
    is_folder: bool = field(default=False, repr=False)
    has_optimizer: bool = field(default=False, repr=False)
    has_tensors: bool = field(default=False, repr=False)
    layers: int = field(default=0, repr=False)  # a hash of its weights' shapes
    checksum: int | None = field(default=None, repr=False)  # of their values, if the index has it
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    monitors: dict[str, tuple[Mode | None, str]] = field(default_factory=dict, repr=False)

    @property
    def time(self) -> tuple[float | None, float | None]:
        return self.epoch, self.step

    @property
    def is_valid(self) -> bool:
        return self.error is None and not self.non_finite

    @property
    def is_checked(self) -> bool:
        """Whether an all-clear may count it."""
        return self.is_measured and self.error is None and not self.lacks_weights

    @property
    def is_named_best(self) -> bool:
        is_in_best = re.fullmatch(rf"(?i)best{_NOUN}", file_name(parent(self.file)))
        return "best" in file_name(self.file).lower() or bool(is_in_best)

    def to_dict(self) -> dict[str, Any]:
        return {f.name: json_value(getattr(self, f.name)) for f in fields(self) if f.repr}


class SettingChange(NamedTuple):
    name: str
    file: str  # the first file with the new value
    before: Any
    after: Any


class Run:
    def __init__(self, rows: Sequence[CheckpointRow]) -> None:
        self.rows = in_training_order(rows)
        self.logged: dict[str, Series] = {}  # by name, once its logs have been found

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
            saves = {row.time for row in rows if row.has_weights} - {(None, None)}
            rows = [row for row in rows if row.has_weights or row.time not in saves]
            most = min(len(rows) // 2 + 1, max(len(rows) - 1, 1))
            usual = [part for part, number in holders.items() if number >= most]
            for row in rows:
                if parts := {name: is_model for name, is_model in usual if name not in row.parts}:
                    missing[row] = parts
        return missing


def by_folder(
    rows: Sequence[CheckpointRow], named: str | None = None
) -> dict[str, list[CheckpointRow]]:
    """Group them by their run's folder. A folder such as epoch_3 or best is part of a name.

    A final model is its run's folder itself, and so is the one that the user has `named`.
    """

    def above(path: str) -> str:
        return parent(path).rstrip("/") or os.curdir

    runs = {above(row.file.rstrip("/")) for row in rows} | {(named or "").rstrip("/")}
    groups: dict[str, list[CheckpointRow]] = {}
    for row in rows:
        path = row.file.rstrip("/")
        folder = path if path in runs else above(path)
        while re.fullmatch(_SAVE_FOLDER, file_name(folder)):
            folder = above(folder)
        groups.setdefault(folder, []).append(row)
    return groups


def run_folder(files: list[str]) -> str:
    """Return the folder that the checkpoints are in. It may be one of them."""
    outermost = min(files, key=len)
    folder, others = outermost.rstrip(os.sep) + os.sep, [f for f in files if f != outermost]
    return folder if others and all(f.startswith(folder) for f in others) else common_folder(files)


def label_in(file: str, folder: str) -> str:
    is_folder = file.rstrip(os.sep) + os.sep == folder
    return "the final model" if is_folder else file.removeprefix(folder)


def last_good(rows: Sequence[CheckpointRow], first_bad: str | None) -> str | None:
    """Return the last checkpoint before the first bad one that was read in full and is valid."""
    has_weights = any(row.has_weights for row in rows)
    before = rows_before(rows, first_bad) if first_bad else rows
    good = resumable(
        [r for r in before if r.is_valid and r.is_checked and r.has_weights == has_weights]
    )
    return good[-1].file if good else None


def resumable(rows: Sequence[CheckpointRow]) -> list[CheckpointRow]:
    """Training resumes from a folder with an optimizer, not from the model exported beside it."""
    if any(row.is_folder and row.has_optimizer for row in rows):
        return [row for row in rows if row.has_optimizer]
    return [row for row in rows if row.has_weights] or list(rows)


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
    time = rows[index].time
    if time != (None, None):
        return [row for row in rows[:index] if row.time != time]
    shared = common_folder([row.file for row in rows])
    save = _save_in_path(file.removeprefix(shared))
    earlier = ((row, _save_in_path(row.file.removeprefix(shared))) for row in rows[:index])
    return [row for row, other in earlier if save is None or other != save]


def _save_in_path(path: str) -> str | None:
    """Return the start of global_step_20/actor/rank_0.pt or of 20_net_G.pth that names its save."""
    match = re.match(rf"(?:(.*[/\\])?{NUMBERED_SAVE}[/\\]|(.*[/\\])?[0-9]+_(?=[^/\\]*\Z))", path)
    return match[0] if match else None


def before_blow_up(rows: Sequence[CheckpointRow], last_good: str) -> str:
    """Return the file to resume from. Weights usually grow for a while before they overflow."""
    end = [row.file for row in rows].index(last_good) + 1
    valid = (row for row in rows[:end] if row.is_valid)
    stable = list(takewhile(lambda row: (row.change or 0) < _MAX_STABLE_CHANGE, valid))
    return stable[-1].file if stable else last_good
