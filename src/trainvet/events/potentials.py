"""The two sums of the condensation loss that run over every (point, object) pair of an event.

The gradient is written out, and recomputes the distances. Autograd would keep a dozen tensors of
one value per pair; this keeps none, and works on blocks that stay in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainvet.events import ragged


class _Pairs(NamedTuple):
    """Every pair of a tile of points and an object of the same event."""

    tiles: ragged.Tiles
    order: Tensor | None  # the rows sorted by event, where they are not already
    group_of_row: Tensor
    tile: Tensor
    group: Tensor
    anchor: Tensor


def potentials(
    x: Tensor,
    charge: Tensor,
    event: Tensor,
    groups: ragged.Groups,
    anchors: Tensor,
    lorentz_norm: bool,
) -> tuple[Tensor, Tensor]:
    """Return, per object, the sum of q ln(1 + e d / 2) over its members, and the mean of
    q exp(-d / 2) over the event's other points."""
    objects = (~groups.is_noise).nonzero()[:, 0]
    sizes = ragged.sum_by(groups.size, groups.event, groups.n_events)
    counts = torch.bincount(groups.event[objects], minlength=groups.n_events)
    tiles = ragged.tiles(sizes, counts)
    order = event.argsort(stable=True) if (event[1:] < event[:-1]).any() else None
    tile, partner = ragged.runs(ragged.starts(counts)[tiles.event], counts[tiles.event])
    pairs = _Pairs(tiles, order, groups.of_row, tile, objects[partner], anchors[partner])
    sums = _Sums.apply(x.T, charge, pairs, lorentz_norm)  # type: ignore[no-untyped-call]
    pull, push = (ragged.sum_by(of_pair, partner, len(objects)) for of_pair in sums)
    return pull, push / (sizes[groups.event] - groups.size)[objects].clamp_min(1)


class _Block:
    """A slice of the pairs, with a row per pair and a column per point of its tile."""

    def __init__(self, x: Tensor, charge: Tensor, pairs: _Pairs, part: slice, lorentz: bool):
        tile = pairs.tile[part]
        span = slice(int(tile[0]), int(tile[-1]) + 1)
        rows = pairs.tiles.rows(span)
        self._rows = rows if pairs.order is None else ragged.take(pairs.order, rows)
        self._tile = tile - span.start
        self._is_repeat = pairs.tiles.repeats(span)
        self.part = part
        self.anchor = pairs.anchor[part]

        self.charge = ragged.take(charge, self._rows).masked_fill_(self._is_repeat, 0)
        self.charge = ragged.take(self.charge, self._tile)
        self.member = self._spread(pairs.group_of_row).eq_(pairs.group[part, None]).to(x.dtype)
        self.differences = [self._spread(axis).sub_(axis[self.anchor, None]) for axis in x]
        self.signs = [-1 if lorentz and index else 1 for index in range(len(x))]
        self.signed = self.differences[0] * self.differences[0]
        for difference, sign in zip(self.differences[1:], self.signs[1:], strict=True):
            self.signed.addcmul_(difference, difference, value=sign)
        distance = self.signed.abs() if lorentz else self.signed
        self.stretched = distance * (math.e / 2)
        near = (distance * (-0.5 / math.log(2))).exp2_()  # exp2 is faster than exp
        self.near = near.addcmul(near, self.member, value=-1)

    def _spread(self, of_point: Tensor) -> Tensor:
        return ragged.take(ragged.take(of_point, self._rows), self._tile)

    def collect(self, of_pair: Tensor, into: Tensor, *, mask_repeats: bool = False) -> None:
        """Add each value to its point's entry. This is the reverse of `_spread`."""
        of_tile = of_pair.new_zeros(self._rows.shape).index_add_(0, self._tile, of_pair)
        if mask_repeats:
            of_tile.masked_fill_(self._is_repeat, 0)
        into.index_add_(0, self._rows.flatten(), of_tile.flatten())


def _blocks(x: Tensor, charge: Tensor, pairs: _Pairs, lorentz: bool) -> Iterator[_Block]:
    for part in ragged.blocks(len(pairs.tile), pairs.tiles.width, x.device):
        yield _Block(x, charge, pairs, part, lorentz)


class _Sums(torch.autograd.Function):
    """Both sums for each pair of tile and object. x is (dimensions, points)."""

    @staticmethod
    def forward(x: Tensor, charge: Tensor, pairs: _Pairs, lorentz: bool) -> tuple[Tensor, Tensor]:
        pull, push = x.new_empty(len(pairs.tile)), x.new_empty(len(pairs.tile))
        for block in _blocks(x, charge, pairs, lorentz):
            pull[block.part] = block.stretched.log1p_().mul_(block.member).mul_(block.charge).sum(1)
            push[block.part] = block.near.mul_(block.charge).sum(1)
        return pull, push

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, charge, ctx.pairs, ctx.lorentz = inputs
        ctx.save_for_backward(x, charge)

    @staticmethod
    def backward(ctx: Any, grad_pull: Tensor, grad_push: Tensor) -> tuple[Tensor | None, ...]:
        """Use only differentiable operations, so that second derivatives are right too."""
        x, charge = ctx.saved_tensors
        grad_x, grad_charge = x.new_zeros(x.shape), torch.zeros_like(charge)
        for block in _blocks(x, charge, ctx.pairs, ctx.lorentz):
            pulled = block.member * grad_pull[block.part, None]
            pushed = block.near * grad_push[block.part, None]
            if ctx.needs_input_grad[1]:
                potential = pushed.addcmul(pulled, block.stretched.log1p())
                block.collect(potential, grad_charge, mask_repeats=True)
            # Twice the derivative by d, whose own derivative is twice the difference.
            slope = pushed.neg().addcdiv_(pulled, block.stretched + 1, value=math.e) * block.charge
            if ctx.lorentz:
                slope = slope * block.signed.sign()
            for axis, (difference, sign) in enumerate(
                zip(block.differences, block.signs, strict=True)
            ):
                step = difference * (slope if sign > 0 else -slope)
                block.collect(step, grad_x[axis])
                grad_x[axis].index_add_(0, block.anchor, step.sum(1), alpha=-1)
        return grad_x, grad_charge, None, None
