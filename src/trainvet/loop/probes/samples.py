"""Where in a tensor the effects of two samples lie: of the first of a batch, and of the last."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainvet.loop.probes.reruns import Value


@dataclass(frozen=True)
class Samples:
    """Reads a comparison of two changed calls: with another first sample, and with another last."""

    size: int  # of the batch
    may_be_flattened: bool = True

    @property
    def changed(self) -> tuple[int, int]:
        return 0, self.size - 1

    def overlap(self, value: Value) -> bool:
        """Return whether an element depends on both."""
        return value.is_ragged or bool((value.changes[0] & value.changes[1]).any())

    def axis(self, value: Value) -> int | None:
        """Return the axis along which each sample has its own rows, if there is one.

        An axis that holds several rows of each sample, as a flattened one does, counts only if no
        axis has the size of the batch: after a scrambling `view`, it can look flattened.
        """
        if value.is_ragged:
            return None
        may_be_flattened = self.may_be_flattened and self.size not in value.shape
        for axis, length in enumerate(value.shape):
            if length == self.size or (may_be_flattened and length % self.size == 0):
                rows = torch.arange(length)
                for owners in (rows * self.size // length, rows % self.size):
                    if not self._strays(value, axis, owners):
                        return axis
        return None

    def are_astray(self, value: Value) -> bool:
        return value.is_changed and self.axis(value) is None

    def reach_several_rows(self, value: Value) -> bool:
        return bool(value.shape) and any(changed_rows(c, 0).sum() > 1 for c in value.changes)

    def example(self, value: Value) -> tuple[int, int] | None:
        """Return a row, and another sample on which it depends."""
        if value.is_ragged or self.size not in value.shape:
            return None
        strays = self._strays(value, value.shape.index(self.size), torch.arange(self.size))
        return min(strays, default=None)

    def _strays(self, value: Value, axis: int, owners: Tensor) -> list[tuple[int, int]]:
        return [
            (owner, sample)
            for sample, change in zip(self.changed, value.changes, strict=True)
            for owner in set(owners[changed_rows(change, axis)].tolist())
            if owner != sample
        ]


def changed_rows(change: Tensor, axis: int) -> Tensor:
    """Return for each index of the axis whether anything there has changed."""
    return change.movedim(axis, 0).reshape(change.shape[axis], -1).any(1).cpu()
