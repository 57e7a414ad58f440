"""Index arithmetic on rows that belong to events of different sizes.

Nothing here allocates by the largest event, or by the size of an index that the caller chose.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_TILE_WIDTH = 256
_CPU_BLOCK, _ACCELERATOR_BLOCK = 1 << 16, 1 << 24


def starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def runs(firsts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return every (i, j) with j in firsts[i] .. firsts[i] + counts[i], in order."""
    owner = torch.repeat_interleave(counts)
    shift = (firsts - starts(counts)).index_select(0, owner)
    return owner, shift.add_(torch.arange(len(owner), device=counts.device))


def distinct(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`torch.unique` with its inverse and counts, for keys of 0 or more.

    Counting is many times faster than sorting, so it is used unless the keys are far apart.
    """
    if len(keys) and keys.max() > 4 * len(keys):
        values, inverse, counts = torch.unique(keys, return_inverse=True, return_counts=True)
        return values, inverse, counts
    counts = torch.bincount(keys)
    values = counts.nonzero()[:, 0]
    if len(values) == len(counts):
        return values, keys, counts
    return values, ((counts > 0).cumsum(0) - 1).index_select(0, keys), counts[values]


class Groups(NamedTuple):
    """The (event, label) pairs that occur, in rising order. An event's noise is one of them."""

    of_row: Tensor
    event: Tensor  # counted over the events that have rows
    size: Tensor
    is_noise: Tensor

    @property
    def n_events(self) -> int:
        return int(self.event[-1]) + 1 if len(self.event) else 0


def groups(labels: Tensor, event: Tensor) -> Groups:
    codes = labels.clamp_min(-1)
    span = int(codes.max()) + 2 if len(codes) else 1
    if len(codes) and span * (int(event.max()) + 1) >= 2**63:  # hashes as labels, say
        event = distinct(event)[1]
        codes = distinct(codes.clamp_min(0))[1].masked_fill(codes < 0, -1)
        span = len(codes) + 1
    keys, of_row, size = distinct(codes.add_(1).add_(event, alpha=span))
    return Groups(of_row, distinct(keys // span)[1], size, keys % span == 0)


class Tiles(NamedTuple):
    """Each event's rows, cut into pieces of one width.

    A tile is broadcast against a center or an object of its event, which is several times faster
    than an index for each pair of point and partner. An event's last tile is filled up with
    repeats of its last row, so only the padding depends on the width.
    """

    event: Tensor
    first: Tensor
    filled: Tensor  # how many of a tile's rows are not repeats
    width: int

    def rows(self, part: slice) -> Tensor:
        """Return the row indices of these tiles, as (tiles, width)."""
        steps = torch.arange(self.width, device=self.first.device)
        return steps.minimum(self.filled[part, None] - 1).add_(self.first[part, None])

    def repeats(self, part: slice) -> Tensor:
        return torch.arange(self.width, device=self.first.device) >= self.filled[part, None]


def tiles(sizes: Tensor, partners: Tensor) -> Tiles:
    """Tile the events that have partners (centers or objects), those with the most first."""
    # At this width, padding adds at most a quarter to the pairs.
    typical = int((sizes * partners).sum()) // max(int(partners.sum()), 1)
    width = min(1 << max(typical.bit_length() - 3, 0), _MAX_TILE_WIDTH)
    order = partners.argsort(descending=True, stable=True)
    needed = ((sizes + width - 1) // width * (partners > 0))[order]
    sorted_event, rank = runs(torch.zeros_like(needed), needed)
    event = order[sorted_event]
    first = starts(sizes)[event] + rank * width
    filled = (sizes[event] - rank * width).clamp_(max=width)
    return Tiles(event, first, filled, width)


def blocks(length: int, width: int, device: torch.device) -> Iterator[slice]:
    """Slice a (length, width) job into blocks: cache-sized on a CPU, large on an accelerator."""
    step = (_CPU_BLOCK if device.type == "cpu" else _ACCELERATOR_BLOCK) // width
    return (slice(start, start + step) for start in range(0, length, step))


def take(values: Tensor, index: Tensor) -> Tensor:
    """Return values[index], but faster, and with a deterministic gradient on a CPU."""
    return values.index_select(0, index.flatten()).view(*index.shape, *values.shape[1:])


def sum_by(values: Tensor, index: Tensor, length: int) -> Tensor:
    return values.new_zeros(length).index_add(0, index, values)


def first_highest(values: Tensor, index: Tensor, length: int) -> Tensor:
    """Return each group's first row with its highest value, or len(values) for an empty group."""
    highest = values.new_empty(length).scatter_reduce_(0, index, values, "amax", include_self=False)
    # "Not lower" and not "equal", so that a group with a NaN still has a row.
    rows = (values < highest.index_select(0, index)).logical_not_().nonzero()[:, 0]
    return index.new_full((length,), len(values)).scatter_reduce_(0, index[rows], rows, "amin")
