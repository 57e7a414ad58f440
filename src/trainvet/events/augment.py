"""Augmentations that should not change a clustering: soft additions and collinear splits.

The order of the random draws is part of the interface: a seed gives the same event in any release.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

NEEDED_COLUMNS = ("pt", "eta", "phi")
_SOFT_POINTS = 500
_SOFT_VALUES = {"pt": 0.01, "jet_index": -1, "origin": -1}  # other columns get 0


def augmented(points: dict[str, Tensor], kind: str, index: int, seed: int) -> dict[str, Tensor]:
    """Return a copy of the columns with new rows last. `points['origin']` must be 0, 1, 2..."""
    random = np.random.RandomState((index + seed) % 2**32)
    return _split(points, random) if kind == "collinear" and index % 2 else _soft(points, random)


def _soft(points: dict[str, Tensor], random: np.random.RandomState) -> dict[str, Tensor]:
    added = {
        name: column.new_full((_SOFT_POINTS,), _SOFT_VALUES.get(name, 0))
        for name, column in points.items()
    }
    added["eta"].copy_(torch.from_numpy(random.uniform(-2.4, 2.4, _SOFT_POINTS)))
    added["phi"].copy_(torch.from_numpy(random.uniform(-3.14, 3.14, _SOFT_POINTS)))
    return {name: torch.cat([column, added[name]]) for name, column in points.items()}


def _split(points: dict[str, Tensor], random: np.random.RandomState) -> dict[str, Tensor]:
    size = len(points["pt"])
    if not size:
        return points
    pt = points["pt"].clone()
    hardest = pt.argsort(descending=True, stable=True)[: random.randint(0, min(5, size))]
    copied = []
    for row in hardest.tolist():
        pieces = random.randint(2, 5)
        pt[row] /= pieces
        copied += [row] * (pieces - 1)
    rows = torch.cat([points["origin"], points["origin"][copied]])
    split = {name: column[rows] for name, column in {**points, "pt": pt}.items()}
    if "mass" in split:
        split["mass"][size:] = 0
    return split
