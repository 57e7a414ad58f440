"""Choosing among logs that fit the same checkpoints.

A log in the run's own folder is taken unless something speaks against it. One in a folder that
other runs share has to be the only one, or to have the checkpoints' metrics or times.
"""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from trainvet.checkpoints.joining.places import AFTER_CLOSING, FINAL_SAVE, SaveTimes
from trainvet.checkpoints.joining.placing import place
from trainvet.checkpoints.joining.scores import quantity
from trainvet.checkpoints.run import CheckpointRow
from trainvet.conventions.metric_names import is_metric_name
from trainvet.core.curves import Log

_DISTANCES = ("given", "own", "near", "far")


class Claim:
    """A log, with the checkpoints that may be its own."""

    def __init__(
        self, log: Log, rows: Sequence[CheckpointRow], saved: SaveTimes, distance: str
    ) -> None:
        self.log, self.distance, self._saved = log, distance, saved
        self.fit = fit = place(log, rows, saved)
        self._span = log.time_span
        for row in list(fit.places):
            if row not in fit.agreeing and self.is_after(row):
                del fit.places[row]
        is_during = fit.is_timely and any(self._lag(row) < AFTER_CLOSING for row in fit.places)
        if not fit.agreeing and (fit.differing or (distance == "far" and not is_during)):
            fit.places.clear()

    def is_after(self, row: CheckpointRow) -> bool:
        """Whether the log began after the save. A copy can only make a file later."""
        if not self._span or self.distance == "given":
            return False
        leeway = FINAL_SAVE if self.distance == "own" else AFTER_CLOSING
        return self._saved.get(row, math.inf) < self._span[0] - leeway

    def _lag(self, row: CheckpointRow) -> float:
        """Return the seconds between the save and the time in which the log was written."""
        if not self._span or row not in self._saved:
            return math.inf
        return max(self._span[0] - self._saved[row], self._saved[row] - self._span[1], 0)

    @cached_property
    def _ends_with_them(self) -> bool:
        """For a log without times: whether it was last written as the last checkpoint was."""
        times = [self._saved[row] for row in self.fit.places if row in self._saved]
        with suppress(OSError, ValueError):
            return abs(os.path.getmtime(self.log.file) - max(times)) < AFTER_CLOSING
        return False

    @cached_property
    def ends_with_one_series(self) -> bool:
        """The folds of a cross-validation would each have their own names."""
        files = [row.file for row in self.fit.places if row.time != (None, None)]
        saves = {row.time for row in self.fit.places} - {(None, None)}
        return len(saves) == len(files) > 1 and self._ends_with_them

    def has_logged(self, row: CheckpointRow) -> bool:
        return any(place.is_own for place in self.fit.places[row].values())

    def evidence(self, row: CheckpointRow) -> tuple[float, ...]:
        """That the checkpoint is this log's. More is better."""
        fit = self.fit
        is_timely = fit.is_timely if self._span else self._ends_with_them
        lag = self._lag(row) if fit.is_timely else 0
        has_values = any(own.before for own in fit.places[row].values())
        nearness = -_DISTANCES.index(self.distance)
        agreement = row in fit.agreeing, bool(fit.agreeing)
        return *agreement, is_timely, -lag, nearness, has_values, self.has_logged(row)

    @cached_property
    def _quantities(self) -> set[frozenset[str]]:
        return {quantity(name) for name in self.log.series if is_metric_name(name)}

    def is_like(self, other: "Claim") -> bool:
        """Whether they record the same, unlike a file for training beside one for validation."""
        mine, theirs = self._quantities, other._quantities
        return bool(mine & theirs) or not (mine and theirs)


def keep_likeliest(claims: Sequence[Claim]) -> list[Claim]:
    """Leave each checkpoint with the likeliest log of its kind. Return those that are tied."""
    lost, tied = [], dict[Claim, None]()
    for claim in claims:
        # A Trainer's histories are told apart by their values alone.
        kind = claim.log.format if claim.log.format != "Trainer" else None
        rivals = [c for c in claims if c is not claim and c.log.format == kind and c.is_like(claim)]
        # A script that is started again appends to its log, and overwrites its checkpoints.
        is_rerun = all(
            c.log.file == claim.log.file and c.ends_with_one_series for c in (claim, *rivals)
        )
        order = {c: number for number, c in enumerate(claims, 1) if is_rerun}
        for row in claim.fit.places:
            own, *others = (
                (c.evidence(row), order.get(c, 0) if c.has_logged(row) else 0)
                for c in (claim, *rivals)
                if row in c.fit.places
            )
            if others and max(others) >= own:
                lost.append((claim, row))
            if others and max(others) == own:
                tied[claim] = None
    for claim, row in lost:
        del claim.fit.places[row]
    return list(tied)


def without_twins(claims: Sequence[Claim]) -> list[Claim]:
    """Of a run's logs in several formats, keep the fullest."""

    def fullness(claim: Claim) -> tuple[int, ...]:
        fit = claim.fit
        return bool(fit.agreeing), len(fit.places), len(fit.log), fit.log.format != "TensorBoard"

    kept: list[Claim] = []
    for claim in sorted(claims, key=fullness, reverse=True):
        twins = (other for other in kept if other.is_like(claim))
        if claim.fit.places.keys() - {row for other in twins for row in other.fit.places}:
            kept.append(claim)
    return [claim for claim in claims if claim in kept]
