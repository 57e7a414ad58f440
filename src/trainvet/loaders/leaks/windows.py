"""Overlapping windows of one series that were dealt to the splits at random.

A split in order of time also has windows that overlap, where the two parts meet. But none of those
has its last steps in training. So a window counts only if two training windows cover all of it: one
that begins before it, and one that ends after it.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from trainvet.core.tree import Path
from trainvet.loaders.leaks.overlap import NO_OVERLAP, Overlap
from trainvet.loaders.leaks.rows import rows_drawn
from trainvet.loaders.sample_pass.index_reader import IndexReader
from trainvet.loaders.sample_pass.observations import sorted_unique
from trainvet.loaders.sample_pass.readers import ask
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.fields import Shape

_MIN_STEPS, _MAX_VALUES = 6, 1 << 16  # of a window
_SECONDS = 0.2  # for reading each split again
_MAX_VALUES_KEPT = 1 << 21  # of all windows of a split
_MAX_WINDOWS, _MAX_SOUGHT = 1000, 100
_MIN_COVERED = 3
_MIN_BITS = 24  # of information in an overlap, so that rows of a few categories agree too rarely
_KEY_STEPS, _MAX_PER_KEY = 3, 16
_RATIO_LEVELS = 128  # coarse enough that float32's rounding seldom changes the level
_SERIES_KINDS = (None, "table", "audio", "token-ids", "video")
_Windows = dict[int, Any]  # for each sample, a hash of each of its steps


def shared_windows(own: SamplePass, other: SamplePass) -> Overlap:
    if not (series := _series_field(own, other)):
        return NO_OVERLAP
    path, shape = series
    most = min(_MAX_WINDOWS, _MAX_VALUES_KEPT // math.prod(shape))
    sought = other.spread_indices(other.samples_within(_SECONDS, 8, min(_MAX_SOUGHT, most // 2)))
    number = own.samples_within(_SECONDS, 16, most)
    candidates = dict.fromkeys([*_neighbours(own, other, sought), *own.spread_indices(number)])
    mine = ask(own.settings, _StepReader, ([*candidates][:number], path, shape)) or []
    theirs = ask(other.settings, _StepReader, (sought, path, shape)) or []
    for my_windows, their_windows in zip(mine, theirs, strict=False):
        if len(pairs := _covered(my_windows, their_windows)) >= _MIN_COVERED:
            samples = sorted_unique([sample for _, sample in pairs])
            return Overlap("window", sorted_unique(pairs), samples, len(pairs), len(sought))
    return NO_OVERLAP


def _series_field(own: SamplePass, other: SamplePass) -> tuple[Path, Shape] | None:
    """Return the first input that may be a window, and its shape."""
    for each in (own, other):
        has_positions = each.source.is_indexed and not isinstance(each.samples, list)
        if not has_positions or len(each.samples) < _MIN_COVERED or each.has_crashed:
            return None
    for path, field in own.fields.items():
        twin = other.fields.get(path)
        if twin and field.role == "input" and field.kind in _SERIES_KINDS and field.summary:
            # Windows are cut to one length. Sentences and recordings are not.
            shape, *others = {shape for shape, _ in (*field.shapes, *twin.shapes)}
            if not others and _time_axes(shape) and math.prod(shape) <= _MAX_VALUES:
                return path, shape
    return None


def _time_axes(shape: Shape) -> list[int]:
    """Return the axes that may be time: the first, or either one of a matrix."""
    sizes = shape if len(shape) == 2 else shape[:1]
    return [axis for axis, size in enumerate(sizes) if size >= _MIN_STEPS]


def _neighbours(own: SamplePass, other: SamplePass, sought: list[int]) -> list[int]:
    """Where both splits are parts of one dataset, return the rows on either side of these."""
    if (drawn := rows_drawn(own.source, other.source)) is None:
        return []
    (my_indices, my_rows), (their_indices, their_rows) = drawn
    order = np.argsort(my_rows)
    places = np.searchsorted(my_rows[order], their_rows[np.isin(their_indices, sought)])
    around = np.clip(places[:, None] + [-1, 0], 0, len(order) - 1)
    return list(my_indices[order[around.ravel()]].tolist())


class _StepReader(IndexReader):
    """Returns the windows once for each axis that may be time and each way of hashing a step."""

    def __call__(self, task: Any) -> Any:
        indices, path, shape = task
        found = {}
        for index in indices:
            self._begin_fetch(0, 0, [index])
            with suppress(Exception):  # A sample may fail now and then.
                if (values := self._values(self._get(index), path)).shape == shape:
                    found[index] = values.copy()  # The dataset may reuse its buffer.
        if not found:
            return []
        windows, hashed = np.stack([*found.values()]), []
        for axis in _time_axes(shape):
            steps = windows.swapaxes(1, axis + 1).reshape(len(found), shape[axis], -1)
            hashed.append(dict(zip(found, _value_hashes(steps), strict=True)))
            series = np.nan_to_num(steps[..., 0].astype("float64"), posinf=0, neginf=0)
            ratios = _ratio_hashes(series) if _are_normalised(series) and _is_noisy(series) else ()
            hashed.append(dict(zip(found, ratios, strict=False)))
        return hashed

    def _values(self, item: Any, path: Path) -> Any:
        """Return one field's values, by indexing if possible, which is ten times as fast."""
        with suppress(Exception):
            node = reduce(getitem, path, item)
            return node if isinstance(node, np.ndarray) else node.numpy()
        return next(x.values for x in self._parts.options.leaves(item)[0] if x.path == path)


def _value_hashes(steps: Any) -> Any:
    words = np.ascontiguousarray(steps).view(f"u{min(steps.itemsize, 8)}").astype("uint64")
    return _mixed(_mixed(words) + np.arange(words.shape[2], dtype="uint64")).sum(axis=2)


def _are_normalised(series: Any) -> bool:
    """Whether each was shifted by itself, so that most share a mean, a minimum or an end."""
    anchors = np.stack([series.mean(axis=1), series.min(axis=1), series[:, 0], series[:, -1]])
    gaps = np.median(abs(anchors - np.median(anchors, axis=1, keepdims=True)), axis=1)
    return bool(gaps.min() < 1e-4 * series.std())


def _is_noisy(series: Any) -> bool:
    """Whether it is irregular, unlike sine waves and small counts, whose ratios repeat."""
    turns = np.diff(np.diff(series, 3) > 0).mean()
    return bool(turns > 0.4 and (np.diff(np.sort(series)) > 0).mean() > 0.75)


def _ratio_hashes(series: Any) -> Any:
    """Hash each change relative to the one before, which shifting and scaling preserve."""
    changes = np.diff(series)
    ratios = changes[:, 1:] / (abs(changes[:, 1:]) + abs(changes[:, :-1]) + 1e-300)
    return _mixed((ratios * _RATIO_LEVELS).round().astype("int64").view("uint64"))


def _mixed(words: Any) -> Any:
    words = words * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))


def _keys(steps: Any) -> Any:
    """Return a hash of each run of `_KEY_STEPS` steps."""
    return _mixed(_mixed(steps[:-2]) + steps[1:-1]) + steps[2:]


def _covered(mine: _Windows, theirs: _Windows) -> list[tuple[int, int]]:
    """Return each of their windows that two of mine cover, with the one that it overlaps most."""
    if not (mine and theirs):
        return []
    shares = np.unique(np.concatenate(list(mine.values())), return_counts=True)[1].astype(float)
    bits_per_step = -math.log2(((shares / shares.sum()) ** 2).sum())
    later = _Starts(mine, bits_per_step)
    earlier = _Starts({sample: steps[::-1] for sample, steps in mine.items()}, bits_per_step)
    pairs = []
    for sample, steps in theirs.items():
        after = next(later.overlaps(steps), None)
        before = after and next(earlier.overlaps(steps[::-1]), None)
        if before and after and before[0] + after[0] >= len(steps):
            pairs.append((sample, max(before, after)[1]))
    return pairs


class _Starts:
    """Windows, to be looked up by their first steps."""

    def __init__(self, windows: _Windows, bits_per_step: float) -> None:
        self._windows, self._bits_per_step = windows, bits_per_step
        starts = np.stack([steps[:_KEY_STEPS] for steps in windows.values()], axis=1)
        self._by_key: dict[int, list[int]] = {}
        for sample, key in zip(windows, _keys(starts)[0].tolist(), strict=True):
            self._by_key.setdefault(key, []).append(sample)
        self._known = np.array(sorted(self._by_key), "uint64")

    def overlaps(self, steps: Any) -> Iterator[tuple[int, int]]:
        """Yield the number of steps shared with each window that begins inside, the most first."""
        keys = _keys(steps)
        nearest = self._known[np.searchsorted(self._known, keys) % len(self._known)]
        # How often the value still changes from each step on. A flat stretch says nothing.
        changes = np.cumsum((steps[1:] != steps[:-1])[::-1])[::-1]
        is_informative = (changes[: len(keys)] + 1) * self._bits_per_step >= _MIN_BITS
        is_start = (nearest == keys) & is_informative & (steps[:-2] != steps[2:])
        for shift in np.flatnonzero(is_start[1:]) + 1:
            rest = steps[shift:].tobytes()
            for sample in self._by_key[int(keys[shift])][:_MAX_PER_KEY]:
                if self._windows[sample][: len(steps) - shift].tobytes() == rest:
                    yield len(steps) - int(shift), sample
