"""What the files have at one path, taken together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trainvet.commands.scan.records import Leaf
from trainvet.core import text
from trainvet.stats.across_files.usual_values import Norms
from trainvet.stats.field_stats import FieldStats
from trainvet.stats.summary import Summary

_MOST_LENGTHS = 64
_MOST_ODD_LENGTHS, _MOST_ODD_SHARE = 3, 0.1


@dataclass(slots=True, eq=False)
class Merged(FieldStats):
    """Public are `path`, `dtype`, `shape`, `count`, `stats` and `channels`."""

    measured: int = field(default=0, repr=False)  # files whose values here could be read
    first_file: int = field(default=0, repr=False)
    dtypes: Counter[str | None] = field(default_factory=Counter, repr=False)
    ranks: Counter[int] = field(default_factory=Counter, repr=False)
    lengths: defaultdict[tuple[int, int], Counter[int]] = field(  # by rank and axis
        default_factory=lambda: defaultdict(Counter), repr=False
    )
    faults: Counter[str] = field(default_factory=Counter, repr=False)  # files with nan, with inf
    norms: Norms | None = field(default=None, repr=False)
    dtype: str | None = None
    shape: tuple[int | None, ...] = ()  # None where an axis varies
    _usual: tuple[int | None, ...] | None = field(default=None, repr=False)

    def add(self, leaf: Leaf) -> None:
        self.count += 1
        self.dtypes[leaf.dtype] += 1
        if leaf.dtype is None:
            return
        self.ranks[len(leaf.shape)] += 1
        for axis, length in enumerate(leaf.shape):
            lengths = self.lengths[len(leaf.shape), axis]
            lengths[length if length in lengths or len(lengths) < _MOST_LENGTHS else -1] += 1
        if leaf.summary:
            self.add_values(leaf.summary)
            self.measured += 1
            self.norms = self.norms or Norms()
            self.norms.add(leaf.summary)
        if leaf.channels:
            self.add_channels(leaf.channels)

    def settle(self) -> None:
        self.dtype = self.dtypes.most_common(1)[0][0]
        if self.norms:
            self.norms.settle(self.summary or Summary())
        if self.ranks:
            rank = self.ranks.most_common(1)[0][0]
            axes = [self.lengths[rank, axis] for axis in range(rank)]
            usual = tuple(map(_usual_length, axes))
            self.shape = tuple(
                None if not n and len(axes[0]) > 1 else u for n, u in enumerate(usual)
            )
            self._usual = usual if _majority(self.ranks) is not None else None
        self.lengths.clear()

    def differences(self, leaf: Leaf) -> Iterator[str]:
        if leaf.dtype != self.dtype and 2 * self.dtypes[self.dtype] > self.count:
            yield f"is {leaf.dtype or 'no tensor'}, usually {self.dtype or 'no tensor'}"
        elif leaf.dtype and self._usual is not None:
            pairs = zip(leaf.shape[1:], self._usual[1:], strict=False)
            if len(leaf.shape) != len(self._usual) or any(u not in (None, n) for n, u in pairs):
                yield f"is {shape_text(tuple(leaf.shape))}, usually {shape_text(self.shape)}"

    @property
    def files_by_channel(self) -> int:
        return max(self.channel_counts.values(), default=0)

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": list(self.path),
            "dtype": self.dtype,
            "shape": list(self.shape),
            "count": self.count,
            **self.stats_dict(),
        }


def shape_text(shape: tuple[int | None, ...]) -> str:
    return text.shape_text(["*" if length is None else length for length in shape])


def _majority(counts: Counter[Any]) -> Hashable:
    value, number = counts.most_common(1)[0]
    return value if 2 * number > counts.total() else None


def _usual_length(lengths: Counter[int]) -> int | None:
    """None for an axis that varies by design, such as that of padded sequences."""
    usual = _majority(lengths)
    if not isinstance(usual, int) or usual < 0:
        return None
    odd_share = 1 - lengths[usual] / lengths.total()
    is_cap = usual == max(lengths)  # as when most batches are cut at a greatest length
    varies = len(lengths) - 1 > _MOST_ODD_LENGTHS and (is_cap or odd_share > _MOST_ODD_SHARE)
    return None if varies else usual
