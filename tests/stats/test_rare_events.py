"""Outliers among rasters that are mostly empty."""

from pathlib import Path

import numpy as np
import pytest

import trainvet


def flagged(folder, peaks, change=None):
    """Scan 20 rasters. The first have sightings, of these sizes, and the last is changed."""
    for number in range(20):
        grid = np.zeros((20, 30), "float32")
        if number < len(peaks):
            grid[3, : 1 + 2 * number] = peaks[number]
        if change and number == 19:
            grid[change[0]] = change[1]
        np.save(folder / f"{number:02}.npy", grid)
    return [Path(file).stem for file in trainvet.scan(folder).flagged]


@pytest.mark.parametrize(
    "peaks",
    [[700], [1, 4], [1, 1, 1, 1, 1, 6], [1, 1, 1, 2, 2, 9, 30, 70, 150], [-2, 3, 5], [1] * 12],
)
def test_sightings_are_no_outliers(peaks, tmp_path):
    assert not flagged(tmp_path, peaks)


@pytest.mark.parametrize(
    ("peaks", "change"),
    [
        ([], ((0, 0), -9999)),
        ([900, 2000], ((0, 0), -9999)),
        ([3, 4, 6], (slice(10), -9999)),
        ([3], ((0, 0), 3000)),
        ([1] * 6, ((0, 0), 255)),
        ([1] * 6, (slice(None), 1)),
    ],
    ids=["only a fill value", "fill value", "half filled", "other units", "8-bit", "inverted"],
)
def test_a_fault_among_sightings_is_the_only_outlier(peaks, change, tmp_path):
    assert flagged(tmp_path, peaks, change) == ["19"]
