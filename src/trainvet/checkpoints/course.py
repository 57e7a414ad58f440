"""How a run went: its curves, with its checkpoints placed along them."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from trainvet.checkpoints.curves import Curves
from trainvet.checkpoints.divergence import Divergence, find_divergence
from trainvet.checkpoints.run import CheckpointRow, label_in, run_folder
from trainvet.core.curves import Axis, Series

# How many values of a series were logged by the time of a checkpoint, or None if that is unknown.
# A result holds one and can be pickled, so it is no lambda or closure.
Placing = Callable[[CheckpointRow, Series], int | None]


def _unplaced(row: CheckpointRow, series: Series) -> None:
    return None


@dataclass(eq=False, repr=False)
class Course:
    curves: Curves
    divergence: Divergence | None
    file: str | None = None  # the log. Without one, the curves are the checkpoints' own metrics.
    rows: Sequence[CheckpointRow] = ()
    placing: Placing = _unplaced
    has_all_checkpoints: bool = False  # not if none is placed, or `info` was asked about one
    resume_from: CheckpointRow | None = None  # set once all of the run's logs have been judged
    is_superseded: bool = False  # by a later log, in which the run goes on well
    doubt: Divergence | None = None  # a rise that may be meant, and so spoils no checkpoint

    def __post_init__(self) -> None:
        if self.divergence and self.divergence.is_doubtful:
            self.divergence, self.doubt = None, self.divergence

    def label(self, row: CheckpointRow) -> str:
        return label_in(row.file, run_folder([each.file for each in self.rows]))

    @cached_property
    def spoilt(self) -> list[CheckpointRow]:
        """The checkpoints that were saved after the run had diverged."""
        if not self.divergence:
            return []
        series, index = self.divergence.start
        return [row for row in self.rows if (self.placing(row, series) or 0) > index]

    def covers(self, row: CheckpointRow) -> bool:
        return any(self.placing(row, series) is not None for series in self.curves.losses)

    def is_in_doubt(self, row: CheckpointRow) -> bool:
        """Whether it may be from after the last good value, although not from after a bad one."""
        if not self.divergence or row not in self.rows or self._has_good_score(row):
            return False
        series, index = self.divergence.start
        if (before := self.placing(row, series)) is None:
            return True
        if (leap := self.divergence.rate_leap) and (self.placing(row, leap.series) or 0) > leap.at:
            return True
        if before != index or series.axis != "step" or row.step is None or not index:
            return False
        # Lightning logs the number of an update, and saves how many are done.
        return series.steps[index - 1] + 1 < row.step <= series.steps[index]

    def _has_good_score(self, row: CheckpointRow) -> bool:
        for series in self.curves.validation_losses[:1]:
            low = min(filter(math.isfinite, series.values), default=math.nan)
            return row.metrics.get(series.name, math.nan) <= low + abs(low)
        return False

    def nearest(self, series: Series, index: int) -> CheckpointRow | None:
        """Return the valid checkpoint that was saved closest to this value."""
        places = {row: self.placing(row, series) for row in self.rows if row.is_valid}
        distances = {row: abs(n - 1 - index) for row, n in places.items() if n is not None}
        return min(distances, key=distances.__getitem__, default=None)


def course_of_checkpoints(rows: Sequence[CheckpointRow]) -> Course | None:
    """Take the curves from these checkpoints of one run, which are in training order."""
    axes: tuple[Axis, ...] = ("epoch", "step")
    axis = max(axes, key=lambda name: len({getattr(row, name) for row in rows} - {None}))
    timed = sorted(
        (r for r in rows if getattr(r, axis) is not None), key=lambda r: getattr(r, axis)
    )
    values: dict[str, dict[float, float]] = {}
    for row in timed:
        own = row.metrics | ({} if row.lr is None else {"lr": row.lr})
        if row.weight_norm is not None:
            own["weight_norm"] = row.weight_norm
        for name, value in own.items():
            saved = values.setdefault(name, {})
            # Of the files of one save, such as a GAN's, a broken one counts.
            if getattr(row, axis) not in saved or not math.isfinite(value):
                saved[getattr(row, axis)] = value
    series = {n: Series(n, axis, [*v], [*v.values()]) for n, v in values.items() if len(v) > 1}
    if not series:
        return None

    curves = Curves(series)
    divergence = find_divergence(curves)
    if divergence:
        first, index = divergence.start
        # A metric that was never finite shows no event, and one bad file has its own finding.
        if not index or (first is curves.weight_norm and index == len(first) - 1):
            divergence = None
    return Course(curves, divergence, None, rows, _by_own_time, has_all_checkpoints=True)


def _by_own_time(row: CheckpointRow, series: Series) -> int | None:
    time = getattr(row, series.axis)
    return None if time is None else bisect_right(series.steps, time)
