"""The pattern that the files share at one path, and the files that have it the other way round.

A flip changes the sign of the pattern's asymmetric part, and leaves the rest. So each thumbnail is
projected on that part: a usual file scores 1, and a flipped one -1. Where the files' own scores
vary widely, as with noise, photographs or opposite seasons, no score is far enough from them.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from trainvet.stats.across_files.file_leaf import FileLeaf
from trainvet.stats.across_files.usual_values import MIN_FILES_FOR_OUTLIERS, is_in_sample
from trainvet.stats.sketches import thumbnails

_SAMPLE_SIZE = 32
_MIN_ALIKE_SHARE = 0.75  # of the files, which must be of one shape and scale
_MAX_STD_RATIO = 4
_MAX_FLIPPED_SHARE = 1 / 8  # more may be a season, such as a monsoon
_MIN_SPREADS = 6  # between a flipped file's score and the usual one, with many files
_FEW_FILES = 6  # at which that margin is doubled, since their spread is itself uncertain
_MAX_SCORE = -0.25
_MIN_DIFFERENCE = 1 / 32  # root mean square, in standard deviations
_MISSING = -4.0  # for NaN and Inf, so that a fixed mask of them is part of the pattern
_MAX_MISFIT_RATIO = 1.75  # to the distance of the usual file that is least like the pattern
_MIN_POINTS = 16  # fewer could match by chance, unless they are sorted as coordinates are

_Values = tuple[float, ...]


class _Thumbnail(NamedTuple):
    shape: tuple[int, ...]
    values: Sequence[float]
    mean: float
    std: float

    @classmethod
    def of(cls, leaf: FileLeaf) -> "_Thumbnail":
        values = leaf.thumbnail()
        shape = tuple(map(len, thumbnails.lattice(tuple(leaf.shape)))) or (len(values),)
        if leaf.summary and leaf.summary.finite > 1:
            return cls(shape, values, leaf.summary.mean, leaf.summary.std)
        finite = [*filter(math.isfinite, values)] or [0]  # a plain list has no summary
        mean = sum(finite) / len(finite)
        std = math.dist(finite, [mean] * len(finite)) / math.sqrt(len(finite))
        return cls(shape, values, mean, std)

    def standardized(self, usual_std: float) -> _Values:
        mean, values = self.mean, self.values
        if math.isfinite(sum(values)):
            return tuple([(value - mean) / usual_std for value in values])
        return tuple([(v - mean) / usual_std if math.isfinite(v) else _MISSING for v in values])


class _Flip(NamedTuple):
    axes: tuple[int, ...]
    pattern: _Values  # flipped along them
    distance: float  # from the usual pattern
    limit: float = 0.0  # the score below which a file is flipped

    def score(self, values: _Values, misfit: float) -> float:
        """`misfit` is the distance of the values from the usual pattern."""
        return (math.dist(values, self.pattern) ** 2 - misfit**2) / self.distance**2


class UsualPattern:
    """Takes each file's leaf at one path. After `finish`, it can tell which are flipped."""

    def __init__(self) -> None:
        self._sample: list[FileLeaf] = []
        self._count, self._step = 0, 1
        self.flips: list[_Flip] = []  # those that would show

    def add(self, leaf: FileLeaf) -> None:
        if is_in_sample(self._count, self._step):
            self._sample.append(leaf._replace(channels=None) if leaf.channels else leaf)
            if len(self._sample) == 2 * _SAMPLE_SIZE:
                self._sample, self._step = self._sample[::2], 2 * self._step
        self._count += 1

    def finish(self) -> None:
        leaves, self._sample = self._sample, []
        if len(leaves) < MIN_FILES_FOR_OUTLIERS:
            return
        sample = list(map(_Thumbnail.of, leaves))
        self._shape = Counter(t.shape for t in sample).most_common(1)[0][0]
        self._std = sorted(t.std for t in sample)[len(sample) // 2]
        alike = list(filter(self._is_alike, sample))
        if len(alike) >= max(MIN_FILES_FOR_OUTLIERS, _MIN_ALIKE_SHARE * len(sample)):
            self._find_flips([thumbnail.standardized(self._std) for thumbnail in alike])

    def _is_alike(self, thumbnail: _Thumbnail) -> bool:
        # A file in larger units would swamp the spread. One with a weak pattern belongs in it.
        return thumbnail.shape == self._shape and 0 < thumbnail.std < _MAX_STD_RATIO * self._std

    def _find_flips(self, files: list[_Values]) -> None:
        if len(files[0]) < _MIN_POINTS and not all(map(thumbnails.is_sorted, files)):
            return
        self._pattern = tuple(sorted(at)[len(files) // 2] for at in zip(*files, strict=True))
        misfits = [math.dist(values, self._pattern) for values in files]
        min_distance, reversed_files = _MIN_DIFFERENCE * math.sqrt(len(files[0])), set()
        for axes in self._candidates(is_mask=len({*files[0]}) <= 2):
            pattern = _flipper(self._shape, axes)(self._pattern)
            flip = _Flip(axes, pattern, math.dist(pattern, self._pattern))
            if not flip.distance >= min_distance:
                continue
            scores = list(map(flip.score, files, misfits))
            if (limit := _limit(scores)) is not None:
                self.flips.append(flip._replace(limit=limit))
                reversed_files |= {n for n, score in enumerate(scores) if score <= 0}
        usual = [misfit for n, misfit in enumerate(misfits) if n not in reversed_files]
        self._max_misfit = _MAX_MISFIT_RATIO * max(usual, default=0) + min_distance

    def _candidates(self, is_mask: bool) -> Iterator[tuple[int, ...]]:
        """Yield each axis, and then pairs of them for a grid that is turned by 180°."""
        # A short axis of a mask may be one-hot, where a flip is just another class.
        axes = [n for n, count in enumerate(self._shape) if count > (7 if is_mask else 1)]
        sides = [n for n in axes if self._shape[n] > 3]
        yield from ((n,) for n in axes)
        yield from ((n, n + 1) for n in sides if n + 1 in sides)

    def flipped_axes(self, leaf: FileLeaf) -> tuple[int, ...]:
        """Return the axes along which the file must be flipped to look like the others."""
        thumbnail = _Thumbnail.of(leaf)
        if not self._is_alike(thumbnail):
            return ()
        values = thumbnail.standardized(self._std)
        misfit = math.dist(values, self._pattern)
        fits = [
            (len(flip.axes), distance, flip.axes)
            for flip in self.flips
            if (distance := math.dist(values, flip.pattern)) <= self._max_misfit
            and flip.score(values, misfit) < flip.limit
        ]
        return min(fits)[2] if fits else ()


def _limit(scores: list[float]) -> float | None:
    """Return the score below which a file is flipped, or None if a flip would not show."""
    upright = [score for score in scores if score > 0]
    if len(scores) - len(upright) > max(1, _MAX_FLIPPED_SHARE * len(scores)):
        return None
    mean = sum(upright) / len(upright)
    spread = math.dist(upright, [mean] * len(upright)) / math.sqrt(len(upright) - 1)
    margin = _MIN_SPREADS * (1 + (_FEW_FILES / len(upright)) ** 2) * spread
    limit = min(mean - margin, _MAX_SCORE)
    return limit if limit > -max(upright) else None  # not even the clearest file would pass it


@lru_cache(256)
def _flipper(shape: tuple[int, ...], axes: tuple[int, ...]) -> Callable[[_Values], _Values]:
    places = [0]
    for axis, length in enumerate(shape):
        indices = range(length)[:: -1 if axis in axes else 1]
        places = [place * length + index for place in places for index in indices]
    return itemgetter(*places)
