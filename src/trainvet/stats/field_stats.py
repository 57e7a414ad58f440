"""The statistics that results report, of one tensor or of a field over many samples or files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainvet.core.tree import Path
from trainvet.findings import json_value
from trainvet.stats.summary import Summary


class Stats(NamedTuple):
    """Counts, then statistics of the finite values. One that is undefined is None."""

    nan: int
    inf: int
    zeros: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None

    @classmethod
    def of(cls, summary: Summary) -> Stats:
        if not summary.finite:
            return cls(summary.nan, summary.inf, 0, None, None, None, None)
        std = summary.std if summary.finite > 1 else None
        # Adding 0 turns -0.0 into 0.0, whichever of the two the kernel met first.
        low, high = summary.min + 0, summary.max + 0
        return cls(summary.nan, summary.inf, summary.zeros, low, high, summary.mean, std)

    def to_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "std": json_value(self.std)}


@dataclass(slots=True, eq=False)
class FieldStats:
    """The merged values at one path. `audit` and `scan` each add their own fields."""

    path: Path
    count: int = 0  # samples or files that have it
    summary: Summary | None = field(default=None, repr=False)
    # Both by the number of channels, since grey and colour images may be mixed.
    by_channel: dict[int, list[Summary]] = field(default_factory=dict, repr=False)
    channel_counts: Counter[int] = field(default_factory=Counter, repr=False)  # samples or files

    def add_values(self, summary: Summary | None) -> None:
        if summary:
            self.summary = self.summary.merge(summary) if self.summary else summary

    def add_channels(self, channels: Sequence[Summary], count: int = 1) -> None:
        """Merge in the channels of `count` samples or files."""
        before = self.by_channel.get(len(channels)) or [Summary()] * len(channels)
        self.by_channel[len(channels)] = list(map(Summary.merge, before, channels))
        self.channel_counts[len(channels)] += count

    @property
    def stats(self) -> Stats | None:
        return self.summary and Stats.of(self.summary)

    @property
    def channel_summaries(self) -> list[Summary]:
        """Merged over the samples or files with the most common number of channels."""
        return next((self.by_channel[n] for n, _ in self.channel_counts.most_common(1)), [])

    @property
    def channels(self) -> list[Stats] | None:
        return [Stats.of(channel) for channel in self.channel_summaries] or None

    def stats_dict(self) -> dict[str, Any]:
        stats, channels = self.stats, self.channels
        return {
            "stats": stats and stats.to_dict(),
            "channels": channels and [channel.to_dict() for channel in channels],
        }
