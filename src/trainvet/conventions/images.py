"""What an image's shape and range say about it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trainvet.stats.summary import Summary

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
COLOUR_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 4
_MOST_BANDS = 16
_OVERSHOOT = 0.02  # of the range, as bicubic resizing gives
# The span of pixel values is within 7 standard deviations, and that of much Gaussian noise is not.
_MOST_SPAN_IN_STDS = 7


def channel_axis(shape: Sequence[int]) -> int | None:
    """-3 or -1 for an image or a stack of them, and None for anything else."""
    if len(shape) < 3:
        return None
    first, middle, last = shape[-3:]
    if first in COLOUR_CHANNELS and min(middle, last) >= _LEAST_SIDE:
        return -3
    if last in COLOUR_CHANNELS and min(first, middle) >= _LEAST_SIDE:
        return -1
    return -3 if 0 < first <= _MOST_BANDS < min(middle, last) else None


class Mistake(NamedTuple):
    """A wrong way to prepare pixels of 0..1: scale them to low..high, then normalise."""

    what: str
    cure: str
    low: float
    high: float
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    times: int = 1
    least_coverage: float = 0.9  # of the range; lower where no healthy data looks alike

    def bounds(self, channel: int) -> tuple[float, float]:
        low, high, place = self.low, self.high, channel % len(self.mean)
        for _ in range(self.times):
            low, high = ((end - self.mean[place]) / self.std[place] for end in (low, high))
        return low, high


_ONCE = "Keep one Normalize: a preset transform or a processor may have its own."
_DIVIDE_ONCE = "Divide by 255 once: ToTensor and most processors do it already."
_DIVIDE = "Divide by 255 before Normalize. ToTensor does so only for uint8 input."
_IMAGENET, _HALF = (IMAGENET_MEAN, IMAGENET_STD), ((0.5,), (0.5,))
_MISTAKES = (
    Mistake("ImageNet-normalised twice", _ONCE, 0, 1, *_IMAGENET, 2, 0.5),
    Mistake(
        "divided by 255 twice, then ImageNet-normalised",
        _DIVIDE_ONCE,
        0,
        1 / 255,
        *_IMAGENET,
        1,
        0.3,
    ),
    Mistake("ImageNet-normalised from 0..255", _DIVIDE, 0, 255, *_IMAGENET, 1, 0.5),
    Mistake("scaled to -1..1, then ImageNet-normalised", _ONCE, -1, 1, *_IMAGENET, 1, 0.7),
    Mistake("divided by 255 twice", _DIVIDE_ONCE, 0, 1 / 255),
    Mistake("normalised twice with mean and std 0.5", _ONCE, 0, 1, *_HALF, 2),
    Mistake("divided by 255 twice, then normalised", _DIVIDE_ONCE, 0, 1 / 255, *_HALF, 1, 0.3),
    Mistake("normalised from 0..255 with mean and std 0.5", _DIVIDE, 0, 255, *_HALF),
    Mistake("MNIST-normalised twice", _ONCE, 0, 1, (0.1307,), (0.3081,), 2, 0.99),
)


def mistake_in(channels: Sequence[Summary]) -> Mistake | None:
    """The mistake that would give each channel the range that it has, if there is one."""
    if len(channels) not in (1, 3) or not all(channel.finite > 1 for channel in channels):
        return None
    low, high = min(c.min for c in channels), max(c.max for c in channels)
    if low >= 0 and high > 1 / 255 * (1 + _OVERSHOOT) and high <= 255:
        return None
    for mistake in _MISTAKES:
        is_possible = len(mistake.mean) <= len(channels)
        if is_possible and all(
            _explains(mistake, n, c, len(channels)) for n, c in enumerate(channels)
        ):
            return mistake
    return None


def _explains(mistake: Mistake, number: int, channel: Summary, channels: int) -> bool:
    low, high = mistake.bounds(number)
    start, end = ((value - low) / (high - low) for value in (channel.min, channel.max))
    if start < -_OVERSHOOT or end > 1 + _OVERSHOOT or end - start < mistake.least_coverage:
        return False
    # A sensor's counts, or a map of small amounts, can have this range too, but end anywhere.
    if high > 255 or (low == 0 and channels == 1):
        levels = [255 * start, 255 * end]
        return channel.min < 0 or all(abs(level - round(level)) < 0.01 for level in levels)
    reaches_an_end = min(abs(start), abs(end - 1)) < 1e-3
    return reaches_an_end or channel.max - channel.min < _MOST_SPAN_IN_STDS * channel.std
