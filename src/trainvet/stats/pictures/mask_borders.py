"""Finding the values that interpolation has left along the borders of a class mask."""

from typing import NamedTuple

from trainvet.core.dtypes import Array

_ROWS = 24  # that are followed across the mask
_MIN_PLATEAU, _MAX_STEPS = 3, 12


class Borders(NamedTuple):
    crossings: int  # from one region to another, with room for a value between theirs
    ramps: int  # those that pass through such a value
    between: Array  # these values


def borders_of(mask: Array) -> Borders:
    """Follow some rows of a mask, whose last two axes are its rows and columns."""
    import numpy as np

    rows = mask.reshape(-1, mask.shape[-1])
    line = rows[:: max(len(rows) // _ROWS, 1)].ravel()
    starts = np.flatnonzero(line[1:] != line[:-1]) + 1
    bounds = np.concatenate(([0], starts, [len(line)]))
    runs, lengths = line[bounds[:-1]].astype(np.float64), bounds[1:] - bounds[:-1]
    plateaus = np.flatnonzero(lengths >= _MIN_PLATEAU)
    if 2 * lengths[plateaus].sum() < len(line):  # noise, and no regions
        return Borders(0, 0, runs[:0])
    before, after = plateaus[:-1], plateaus[1:]
    low, high = np.minimum(runs[before], runs[after]), np.maximum(runs[before], runs[after])
    has_room = high - low > (1e-4 if mask.dtype.kind == "f" else 1)
    may_ramp = has_room & (after - before > 1) & (after - before <= _MAX_STEPS)
    if not may_ramp.any():
        return Borders(int(has_room.sum()), 0, runs[:0])
    before, after, low, high = (part[may_ramp] for part in (before, after, low, high))
    # Bicubic resizing overshoots at both ends of a ramp, so three of its steps are tried.
    steps = runs[np.stack([before + 1, (before + after) // 2, after - 1])]
    is_between = (steps > low + 1e-5) & (steps < high - 1e-5)
    between = _mostly_on_slopes(runs, np.unique(steps[is_between]))
    ramps = int((is_between & np.isin(steps, between)).any(axis=0).sum())
    return Borders(int(has_room.sum()), ramps, between)


def _mostly_on_slopes(runs: Array, values: Array) -> Array:
    """Leave out the values of thin objects, which also cross the middle of a region."""
    import numpy as np

    middle, rises = runs[1:-1], np.sign(np.diff(runs))
    is_own = np.isin(middle, values)
    votes = (rises[1:] * rises[:-1])[is_own]  # 1 on a slope, and -1 on a ridge or in a valley
    totals = np.bincount(np.searchsorted(values, middle[is_own]), votes, len(values))
    kept: Array = values[totals > 0]
    return kept


def without_interior(mask: Array, values: Array) -> Array:
    """Return those of the values of which no pixel has four equal neighbours."""
    import numpy as np

    core = mask[..., 1:-1, 1:-1]
    is_inner = (core == mask[..., :-2, 1:-1]) & (core == mask[..., 2:, 1:-1])
    is_inner &= (core == mask[..., 1:-1, :-2]) & (core == mask[..., 1:-1, 2:])
    inner = core[is_inner]
    changes = inner[np.flatnonzero(inner[1:] != inner[:-1]) + 1]  # far fewer to sort
    thin: Array = values[~np.isin(values, np.concatenate((inner[:1], changes)))]
    return thin
