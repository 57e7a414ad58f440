"""Splits whose inputs are prepared differently.

Augmentation, a small sample and a drift in time all move the statistics of a split. So only what
none of them does is a warning: another dtype, other channels, or another scale for many values.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from trainvet.conventions.image_axes import channel_axis
from trainvet.conventions.image_normalisation import mistake_in
from trainvet.core.text import count, rounded, shape_text
from trainvet.core.tree import Path
from trainvet.findings import FindingType, Outcomes, check
from trainvet.loaders.probed_loader import SplitPair
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samples.fields import Field
from trainvet.loaders.wrappers import changer_of_batches
from trainvet.stats.summary import Summary

SPLIT_MISMATCH = FindingType(
    "split-mismatch",
    "warning",
    cause="An input has another scale, dtype, layout or order of channels in one split.",
    cure="The model is scored on inputs unlike those that it learnt from. Convert, scale and "
    "normalise every split in the same way, and with the training set's constants.",
    note="a table has another width, or has moved as drift or anomalies could also explain",
)
_MAY_BE_MEANT = "Unless the data itself differs, reuse the training set's scaler and encoder."
_MEASURED_KINDS = (None, "image", "video", "audio", "table")
_PICTURES = ("image", "video")
_MIN_VALUES = 32
_PIXEL_RANGES = ((0, 1), (-1, 1))
_MIN_SAMPLES_FOR_COLOUR = 20


class _Side(NamedTuple):
    name: str
    field: Field
    summary: Summary

    @property
    def values(self) -> Sequence[float]:
        """A sample of its values."""
        return array("d", self.summary.sample)

    @property
    def magnitude(self) -> float:
        """The upper quartile of the absolute values that are not 0."""
        sizes = sorted(abs(value) for value in self.values if value)
        return sizes[len(sizes) * 3 // 4] if sizes else 0.0

    @property
    def is_standardised(self) -> bool:
        return abs(self.summary.mean) < 0.3 and 0.7 < self.summary.std < 1.3

    @property
    def round_share(self) -> float:
        """The share of the values with at most two decimals, which is high only in raw data."""
        hundredths = [100 * value for value in self.values if value]
        return sum(math.isclose(n, round(n), rel_tol=1e-6) for n in hundredths) / len(hundredths)

    def is_within(self, low: float, high: float) -> bool:
        margin = (high - low) / 20  # as bicubic resizing needs
        return low - margin <= self.summary.min and self.summary.max <= high + margin


@check
def split_mismatch(pair: SplitPair) -> Outcomes:
    own, other = pair.audited.sample_pass, pair.other
    if changer_of_batches(own.source.batches) != changer_of_batches(other.source.batches):
        yield SPLIT_MISMATCH.skipped("a wrapper changes the batches of only one split")
        return
    mine, theirs = _model_inputs(own), _model_inputs(other)
    if not mine.keys() & theirs.keys():
        texts, other_texts = ({text.path for text in p.tokens.fields} for p in (own, other))
        if (mine or theirs) and not texts & other_texts:  # tokens have no scale to compare
            yield SPLIT_MISMATCH.skipped(f"{pair.name} and {pair.other_name} share no input field")
        return
    for path, field in mine.items():
        twin = theirs.get(path)
        if not (twin and field.summary and twin.summary):
            continue
        a, b = _Side(pair.name, field, field.summary), _Side(pair.other_name, twin, twin.summary)
        if message := _other_channels(a, b) or _other_dtype(a, b):
            yield SPLIT_MISMATCH(message, path)
        elif min(a.summary.finite, b.summary.finite) < _MIN_VALUES:
            yield SPLIT_MISMATCH.skipped("a field has too few values to compare its scales")
        elif message := _other_scale(a, b) or _reversed_colours(a, b):
            yield SPLIT_MISMATCH(message, path)
        elif message := _other_width(a, b) or _moved(a, b):
            yield SPLIT_MISMATCH(message, path, severity="note", hint=_MAY_BE_MEANT)


def _model_inputs(sample_pass: SamplePass) -> dict[Path, Field]:
    """Return the numeric inputs, after collating if the collate function is custom."""
    fields = sample_pass.batch_fields or sample_pass.fields
    return {
        path: field
        for path, field in fields.items()
        if field.role == "input" and field.kind in _MEASURED_KINDS and field.summary
    }


def _other_channels(a: _Side, b: _Side) -> str | None:
    """Describe a difference in the number or the place of the channels. Sizes may differ."""
    if not all(side.field.kind in _PICTURES and side.field.by_channel for side in (a, b)):
        return None
    first, second = (side.field.shapes[0][0] for side in (a, b))
    shapes = f"{shape_text(first)} in {a.name} and {shape_text(second)} in {b.name}"
    if not a.field.by_channel.keys() & b.field.by_channel.keys():
        mine, theirs = (len(side.field.channel_summaries) for side in (a, b))
        return f"has {count(mine, 'channel')} in one split and {theirs} in the other: {shapes}"
    if len(first) == len(second) and {channel_axis(first), channel_axis(second)} == {-1, -3}:
        return f"has its channels first in one split and last in the other: {shapes}"
    return None


def _other_dtype(a: _Side, b: _Side) -> str | None:
    """Describe a difference in dtype. Integers count as alike, except for uint8."""

    def classes(field: Field) -> set[str]:
        return {"whole" if "int" in name and name != "uint8" else name for name in field.dtypes}

    mine, theirs = classes(a.field), classes(b.field)
    if mine & theirs or {"list", "float"} & (mine | theirs):  # Python's own numbers are converted.
        return None
    dtypes = f"{a.field.dtypes[0]} in {a.name} and {b.field.dtypes[0]} in {b.name}"
    return f"is {dtypes}: {_figures(a, b)}"


def _other_scale(a: _Side, b: _Side) -> str | None:
    if not (a.summary.std and b.summary.std) or all("int" in s.field.dtypes[0] for s in (a, b)):
        return None  # Whole numbers may be ids or counts.
    if bool(mistake_in(a.field.channel_summaries)) != bool(mistake_in(b.field.channel_summaries)):
        return None  # `value-range` names the mistake
    for plain, normalised in ((a, b), (b, a)):
        # Flattened pictures and scaled tables begin at exactly 0, as a quiet period does not.
        is_flat = plain.summary.min == 0 and normalised.summary.min < 0
        may_be_pixels = plain.field.kind in _PICTURES or is_flat
        if may_be_pixels and (low_and_high := _range_left_by(normalised, plain)):
            how = "not" if low_and_high == (0, 1) else "with other constants"
            lead = f"is normalised in {normalised.name}, and {how} in {plain.name}"
            return f"{lead}: {_figures(a, b)}"
    small, large = sorted((a, b), key=lambda side: side.magnitude)
    if not small.magnitude:
        return None
    ratio, spread = large.magnitude / small.magnitude, large.summary.std / small.summary.std
    least = 100 if large.is_within(-1, 1) else 30  # Recordings differ this much in loudness.
    if min(ratio, spread) >= least or (small.is_standardised and ratio >= 15 and spread >= 1.5):
        return f"is {rounded(ratio, 2)} times as large in {large.name}: {_figures(a, b)}"
    has_moved = ratio >= 3 or abs(a.summary.mean - b.summary.mean) >= 1.5 * small.summary.std
    may_be_scaled = abs(small.summary.mean) < small.summary.std / 2 or small.summary.min == 0
    if has_moved and may_be_scaled and large.round_share - small.round_share >= 0.25:
        return f"is scaled in {small.name}, and has raw values in {large.name}: {_figures(a, b)}"
    return None


def _other_width(a: _Side, b: _Side) -> str | None:
    """Describe tables of different widths, as when each is one-hot encoded by itself."""
    first, second = ({shape for shape, _ in side.field.shapes} for side in (a, b))
    are_tables = a.field.kind == b.field.kind == "table"
    if are_tables and len(first) == len(second) == 1 and all(first | second):
        mine, theirs = first.pop()[-1], second.pop()[-1]
        if mine != theirs:
            return f"has {count(mine, 'column')} in {a.name} and {theirs:,} in {b.name}"
    return None


def _moved(a: _Side, b: _Side) -> str | None:
    for one, other in ((a, b), (b, a)):
        is_far = abs(other.summary.mean) >= 3 or other.summary.std >= 4
        if one.is_standardised and is_far:
            return f"is standardised in {one.name}, and not in {other.name}: {_figures(a, b)}"
    return None


def _range_left_by(normalised: _Side, plain: _Side) -> tuple[int, int] | None:
    """Return the usual range of pixels that `plain` fills, and much of `normalised` is not in."""
    low, high = next((ends for ends in _PIXEL_RANGES if plain.is_within(*ends)), (0, 0))
    span, values = high - low, normalised.values
    # Normalised pictures of little contrast may happen to lie within -1 to 1.
    is_filled = plain.summary.max - plain.summary.min >= span * (0.9 if low else 0.5)
    if not (span and is_filled) or normalised.magnitude > 20:
        return None
    outside = sum(not low - span / 10 <= value <= high + span / 10 for value in values)
    # Added noise also leaves the range, but keeps the mean and widens the spread less.
    has_moved = abs(normalised.summary.mean - plain.summary.mean) >= span / 4
    is_wider = normalised.summary.std >= 1.9 * plain.summary.std
    return (low, high) if outside >= len(values) / 5 and (has_moved or is_wider) else None


def _reversed_colours(a: _Side, b: _Side) -> str | None:
    """Describe red and blue that are swapped in one split, as OpenCV reads them."""
    mine, theirs = a.field.channel_summaries, b.field.channel_summaries
    samples = min(a.field.count, b.field.count)
    if len(mine) != 3 or len(theirs) != 3 or samples < _MIN_SAMPLES_FOR_COLOUR:
        return None
    gap = abs(mine[0].mean - mine[2].mean)
    errors = (abs(own.mean - other.mean) for own, other in zip(mine, theirs[::-1], strict=True))
    if gap * math.sqrt(samples) < 2.5 * a.summary.std or max(errors) >= gap / 4:
        return None
    first, second = (", ".join(rounded(c.mean, 3) for c in channels) for channels in (mine, theirs))
    means = f"{first} in {a.name}, and {second} in {b.name}"
    return f"has red and blue swapped in one split, as BGR has: the channels' means are {means}"


def _figures(a: _Side, b: _Side) -> str:
    return f"{_figures_of(a)}; {_figures_of(b)}"


def _figures_of(side: _Side) -> str:
    summary = side.summary
    text = f"in {side.name} it spans {rounded(summary.min)} to {rounded(summary.max)}"
    if summary.finite < 2:
        return text
    return f"{text}, with mean {rounded(summary.mean, 2)} and std {rounded(summary.std, 2)}"
