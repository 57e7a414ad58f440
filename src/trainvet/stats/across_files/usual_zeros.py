"""The zeros that are usual in the grids at one path, and the files that have a gap of zeros.

The share of zeros decides, since it is exact. A fixed mask leaves it the same in every file, and
dry days or padding make it vary, so that neither stands out. The sketch then says where they are.
"""

import math
from collections import Counter
from typing import NamedTuple

from trainvet.stats.across_files.file_leaf import FileLeaf
from trainvet.stats.across_files.usual_values import MIN_SPARSE_SHARE, Distribution
from trainvet.stats.sketches.sketch import Sketch
from trainvet.stats.summary import Summary

_MIN_EXTRA_ZEROS = 8  # fewer may be measurements that happen to be 0
_MAX_RUNS = 256
MAX_CLASSES = 24  # with more distinct values, a grid is no class mask
_MIN_SCATTERED_SHARE = 0.01  # of zeros that fill no slice; the usual share must be below it
_FILES_PER_ACCIDENT = 1000


class ZeroRun(NamedTuple):
    """Consecutive slices along one axis that hold only zeros."""

    axis: int
    start: int
    stop: int


class Gap(NamedTuple):
    run: ZeroRun | None  # None if the zeros fill no whole slice
    usual_share: float
    may_be_padding: bool = False


class UsualZeros:
    def __init__(self) -> None:
        self._shares = Distribution()
        self._values = 0
        self._runs: Counter[ZeroRun] = Counter()

    def add(self, summary: Summary, sketch: Sketch) -> None:
        total = summary.total
        self._shares.add(summary.zeros / total if summary.zeros >= _MIN_EXTRA_ZEROS else 0.0)
        self._values += total
        for run in map(ZeroRun._make, sketch.zero_runs):
            if run in self._runs or len(self._runs) < _MAX_RUNS:
                self._runs[run] += 1

    def finish(self) -> None:
        shares, self._shares = self._shares, Distribution()
        self._files = shares.count
        _, self._usual, self._limit = shares.thresholds(
            _MIN_EXTRA_ZEROS * self._files / self._values
        )
        if self._usual > MIN_SPARSE_SHARE:
            self._limit = math.inf
        odd_files = sum(share >= self._limit for share in shares.highs)
        self._is_accident = odd_files <= min(1 + self._files // _FILES_PER_ACCIDENT, 32)

    def stands_out(self, summary: Summary) -> bool:
        return summary.zeros < summary.total and summary.zeros / summary.total >= self._limit

    def gap(self, leaf: FileLeaf, summary: Summary, may_be_padded: bool) -> Gap | None:
        """Explain zeros that stand out. Return None where they are likely padding or a class."""
        shape, is_whole = leaf.shape, summary.min % 1 == summary.max % 1 == 0
        if not leaf.sketch or (is_whole and len({*leaf.thumbnail()}) <= MAX_CLASSES):
            return None
        own = map(ZeroRun._make, leaf.sketch.zero_runs)
        runs = [run for run in own if 2 * self._runs[run] < self._files]
        run = max(runs, key=lambda run: (run.stop - run.start) / shape[run.axis], default=None)
        is_matrix = sum(length > 1 for length in shape) == 2
        if run and run.start > 0 and run.stop < shape[run.axis]:
            # Rows of zeros in several files are silence or rest. Whole fields of zeros are not.
            return Gap(run, self._usual) if self._is_accident or not is_matrix else None
        # Zeros at an end are padding if other files have them too.
        if may_be_padded or not self._is_accident:
            return None
        if run:  # a short clip among long ones has zeros at the end of its last axis
            return Gap(run, self._usual, is_matrix and run.axis == len(shape) - 1 and run.start > 0)
        if self._usual < _MIN_SCATTERED_SHARE < summary.zeros / summary.total - self._usual:
            return Gap(None, self._usual, is_matrix and is_whole)  # as in rows of token ids
        return None
