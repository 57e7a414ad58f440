"""The usual normalisations of images, and the value ranges that mistakes in them give."""

from collections.abc import Sequence
from typing import NamedTuple

from trainvet.stats.summary import Summary

MeanAndStd = tuple[Sequence[float], Sequence[float]]  # each by channel
IMAGENET: MeanAndStd = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MNIST: MeanAndStd = (0.1307,), (0.3081,)
_HALF: MeanAndStd = (0.5,), (0.5,)
_OVERSHOOT = 0.02  # of the range, as bicubic resizing gives
# The span of pixel values is within 7 standard deviations, and that of much Gaussian noise is not.
_MAX_SPAN_IN_STDS = 7


class Mistake(NamedTuple):
    """A wrong way to prepare pixels: scale them to `input_range`, then normalise `times` times."""

    what: str
    cure: str
    input_range: tuple[float, float]
    mean_and_std: MeanAndStd = (0.0,), (1.0,)
    times: int = 1
    min_coverage: float = 0.9  # of the range; lower where no healthy data looks alike


_ONCE = "Keep one Normalize: a preset transform or a processor may have its own."
_ONE_DIVIDE = "Divide by 255 once: ToTensor and most processors do it already."
_DIVIDE = "Divide by 255 before Normalize. ToTensor does so only for uint8 input."
_TINY = (0, 1 / 255)
_MISTAKES = (
    Mistake("ImageNet-normalised twice", _ONCE, (0, 1), IMAGENET, 2, 0.5),
    Mistake("divided by 255 twice, then ImageNet-normalised", _ONE_DIVIDE, _TINY, IMAGENET, 1, 0.3),
    Mistake("ImageNet-normalised from 0..255", _DIVIDE, (0, 255), IMAGENET, 1, 0.5),
    Mistake("scaled to -1..1, then ImageNet-normalised", _ONCE, (-1, 1), IMAGENET, 1, 0.7),
    Mistake("divided by 255 twice", _ONE_DIVIDE, _TINY),
    Mistake("normalised twice with mean and std 0.5", _ONCE, (0, 1), _HALF, 2),
    Mistake("divided by 255 twice, then normalised", _ONE_DIVIDE, _TINY, _HALF, 1, 0.3),
    Mistake("normalised from 0..255 with mean and std 0.5", _DIVIDE, (0, 255), _HALF),
    Mistake("MNIST-normalised twice", _ONCE, (0, 1), MNIST, 2, 0.99),
)


def mistake_in(channels: Sequence[Summary]) -> Mistake | None:
    """Return the mistake that would give each channel the range that it has, or None."""
    if len(channels) not in (1, 3) or not all(channel.finite > 1 for channel in channels):
        return None
    low, high = min(c.min for c in channels), max(c.max for c in channels)
    if low >= 0 and high > 1 / 255 * (1 + _OVERSHOOT) and high <= 255:
        return None
    indices = range(len(channels))
    return next((m for m in _MISTAKES if all(_explains(m, channels, i) for i in indices)), None)


def _explains(mistake: Mistake, channels: Sequence[Summary], index: int) -> bool:
    if len(mistake.mean_and_std[0]) > len(channels):
        return False
    channel, (low, high) = channels[index], mistake.input_range
    mean, std = (values[index % len(values)] for values in mistake.mean_and_std)
    for _ in range(mistake.times):
        low, high = (low - mean) / std, (high - mean) / std
    start, end = ((value - low) / (high - low) for value in (channel.min, channel.max))
    if start < -_OVERSHOOT or end > 1 + _OVERSHOOT or end - start < mistake.min_coverage:
        return False
    # Sensor counts or small amounts can have this range too, but do not end on 8-bit levels.
    if high > 255 or (low == 0 and len(channels) == 1):
        levels = [255 * start, 255 * end]
        return channel.min < 0 or all(abs(level - round(level)) < 0.01 for level in levels)
    reaches_an_end = min(abs(start), abs(end - 1)) < 1e-3
    return reaches_an_end or channel.max - channel.min < _MAX_SPAN_IN_STDS * channel.std
