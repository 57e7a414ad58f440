"""The logs of a run's checkpoints, given or found."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from trainvet import sources
from trainvet.checkpoints.joining.places import (
    AFTER_CLOSING,
    CLOCK_TICK,
    FINAL_SAVE,
    Fit,
    SaveTimes,
    save_times,
)
from trainvet.checkpoints.joining.scores import is_sign_of_a_log
from trainvet.checkpoints.run import CheckpointRow, by_folder
from trainvet.core.curves import Log
from trainvet.core.errors import TrainvetError
from trainvet.core.file_names import common_folder
from trainvet.core.text import listing
from trainvet.core.urls import file_name, is_web
from trainvet.findings import Skipped

if TYPE_CHECKING:  # a run without logs imports nothing that places checkpoints
    from trainvet.checkpoints.joining.log_choice import Claim


class Joining:
    """Gathers the logs with the checkpoints' places, and what could not be read or joined."""

    def __init__(self, rows: Sequence[CheckpointRow]) -> None:
        self._rows = rows
        self._saved = save_times(rows)
        self._read: dict[str, list[Log]] = {}
        self.fits: list[Fit] = []
        self.skipped: list[Skipped] = []
        self.with_history: set[CheckpointRow] = set()  # they hold their own log, as a Trainer's do

    def take(self, paths: Iterable[str]) -> None:
        """Join the logs that the user has named. One that does not fit is kept all the same."""
        logs = [log for path in paths for log in sources.read_log(path)]
        self._join_watch([log for log in logs if log.format == "watch"], [], {})
        others = (log for log in logs if log.format != "watch")
        self._choose(self._rows, [self._claim(log, self._rows, "given") for log in others])
        files = {fit.log.file for fit in self.fits}
        self.fits += (Fit(log) for log in logs if log.file not in files)

    def search(self, named: str | None) -> None:
        """Join the logs that are found. `named` is the folder that the user has named."""
        on_disk = [row for row in self._rows if not re.fullmatch("#[0-9]+", row.file)]
        homes = by_folder(on_disk, named)
        for home, rows in homes.items():
            claims = list(self._histories(rows))
            known = {claim.log for claim in claims}
            for log, distance in self._logs_around(home, rows, None if len(homes) > 1 else named):
                if log not in known:
                    claims.append(self._claim(log, rows, distance))
            self._choose(rows, claims, is_named=named is not None)
        if times := self._saved.values():
            folder = named or common_folder([row.file for row in self._saved]) or os.curdir
            since, until = min(times) - AFTER_CLOSING, max(times) + CLOCK_TICK
            near = sources.watch_logs_near(folder, since, until)
            inside, beside = ([log for path in paths for log in self._logs(path)] for paths in near)
            self._join_watch(inside, beside, self._saved)

    def _logs_around(
        self, home: str, rows: Sequence[CheckpointRow], named: str | None
    ) -> Iterator[tuple[Log, str]]:
        if is_web(home) and len(self._rows) == 1:
            return  # The page above a file's URL may be anything, and of any size.
        times = [self._saved[row] for row in rows if row in self._saved]
        for found in sources.logs_around(home, [row.file for row in rows], named, is_sign_of_a_log):
            # A shared folder may have hundreds, so those of other times are not read.
            is_own = found.distance == "own"
            if (
                is_own
                or not times
                or found.overlaps(min(times) - FINAL_SAVE, max(times) + AFTER_CLOSING)
            ):
                logs = self._logs(found.path, is_reported=found.distance != "far")
                yield from ((log, found.distance) for log in logs)

    def _logs(self, path: str, *, is_reported: bool = True) -> list[Log]:
        if path not in self._read:
            self._read[path] = []
            try:
                self._read[path] = list(filter(None, sources.read_log(path)))
            except TrainvetError as error:
                if is_reported:
                    self._skip(str(error).removesuffix("."))
        return self._read[path]

    def _skip(self, reason: str) -> None:
        self.skipped.append(Skipped("log", reason))

    def _claim(self, log: Log, rows: Sequence[CheckpointRow], distance: str) -> Claim:
        from trainvet.checkpoints.joining.log_choice import Claim

        return Claim(log, rows, self._saved, distance)

    def _histories(self, rows: Sequence[CheckpointRow]) -> Iterator[Claim]:
        """A Trainer's last checkpoint has the history of all, unless some are another run's."""
        rest = sorted(rows, key=lambda row: -(row.step or 0))
        for row in [row for row in rest if row.is_folder]:
            if row in rest and (path := sources.log_in_checkpoint(row.file)):
                self.with_history.add(row)
                # A state that cannot be read is a finding of its checkpoint already.
                if logs := self._logs(path, is_reported=False):
                    self.with_history.update(rest)
                    yield (claim := self._claim(logs[-1], rest, "own"))
                    rest = [other for other in rest if other in claim.fit.differing]

    def _choose(
        self, rows: Sequence[CheckpointRow], claims: list[Claim], *, is_named: bool = False
    ) -> None:
        if not claims:
            return
        from trainvet.checkpoints.joining.log_choice import keep_likeliest, without_twins

        tied = list({claim.log.file: None for claim in keep_likeliest(claims)})
        chosen = without_twins(claims)
        self.fits += (claim.fit for claim in chosen)
        placed = self.with_history.union(*(claim.fit.places for claim in chosen))
        if not (rest := [row for row in rows if row not in placed and row.is_valid]):
            return
        if tied[1:]:
            self._skip(f"{listing(tied)} fit the checkpoints alike; choose one with --log")
        elif tied:
            self._skip(
                f"{tied[0]} holds several runs, and nothing shows which saved the checkpoints"
            )
        elif chosen:
            names = listing([file_name(row.file) for row in rest])
            self._skip(f"{names} could not be placed in {_files_of(chosen)}")
        elif own := [claim for claim in claims if claim.distance != "far"]:
            self._skip(
                f"the checkpoints are not joined to {_files_of(own)}: {_why_not(own[-1], rest)}"
            )
            last, *others = own
            is_foreign = last.fit.differing or any(map(last.is_after, rest))
            if is_named and last.distance == "own" and not (others or is_foreign):
                self.fits.append(last.fit)  # The user has called its folder the run.

    def _join_watch(self, inside: list[Log], beside: list[Log], not_before: SaveTimes) -> None:
        if not (inside or beside):
            return
        from trainvet.checkpoints.joining.watch_logs import by_step, by_time

        fits = by_time(inside, self._saved) or by_time(beside, self._saved)
        if not fits and len(inside) == 1:
            fits = by_step(inside[0], self._rows, not_before)
        placed = [row for fit in fits for row in fit.places]
        if len(placed) > len(set(placed)):
            self._skip(f"{_files_of(fits)} overlap in time; choose one with --log")
        elif fits:
            self.fits += fits
        elif inside:
            self._skip(f"no checkpoint fits {_files_of(map(Fit, inside))}, by time or by step")


def _files_of(fits: Iterable[Claim | Fit]) -> str:
    return listing(list({fit.log.file: None for fit in fits}))


def _why_not(claim: Claim, rows: Sequence[CheckpointRow]) -> str:
    if claim.fit.differing:
        return "it has other values than their own metrics, so it may be another run's"
    if any(map(claim.is_after, rows)):
        return "it was begun after they were saved"
    if all(row.time == (None, None) for row in rows):
        return "they have neither a step nor an epoch"
    if claim.log.format == "TensorBoard" and all(row.step is None for row in rows):
        return "they count epochs, and it is unclear what its steps count"
    return "it has no values at their steps or epochs"
