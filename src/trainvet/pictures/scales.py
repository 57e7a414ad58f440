"""What a field's values stand for: a photograph in some range, classes, or amounts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainvet.conventions import field_roles
from trainvet.conventions.image_axes import COLOUR_CHANNELS
from trainvet.conventions.normalisation import IMAGENET, MNIST
from trainvet.core.text import count, rounded
from trainvet.pictures.image_fields import Series
from trainvet.pictures.sheets import DrawOptions
from trainvet.pictures.tile_values import Cutout

IGNORED_LABELS = (255, -1, -100)
_MOST_CLASSES, _MOST_CLASSES_OF_TARGET, _MOST_CLASSES_UNNAMED = 256, 64, 24
_MOST_LABEL_SPAN = 160
_SLACK = 0.05  # of a range, for the overshoot of resizing
_TOO_DIM = 0.02  # an image below this would be black in any usual range
_LEAST_BRIGHT = 16  # no normalised photograph gets here, and in 0..255 all below is black
_MOST_STRAYS = 0.005  # of the values, such as a hot pixel or the noise of random erasing
_SAMPLED = 1 << 16  # pixels, of all tiles together


@dataclass(frozen=True, slots=True)
class Scale:
    kind: Literal["image", "mask", "heat"]
    name: str  # such as "0..255"
    low: Sequence[float] = (0.0,)  # the values that become black and white, for each channel
    high: Sequence[float] = (1.0,)
    is_given: bool = False  # by --range, --mean or --raw
    remark: str = ""

    def shares(self, values: NDArray[Any]) -> NDArray[Any]:
        """0 for black and 1 for white, of values that have their channels last."""
        # Halved, since the whole span could overflow.
        low, high = (np.resize(ends, values.shape[-1]) / 2 for ends in (self.low, self.high))
        with np.errstate(over="ignore"):
            shares: NDArray[Any] = (values / 2 - low) / np.where(high == low, 1, high - low)
        return shares

    def is_outside(self, values: NDArray[Any]) -> NDArray[Any]:
        outside: NDArray[Any] = abs(self.shares(values) - 0.5) > 0.5 + _SLACK
        outside &= np.isfinite(values)
        return outside


def _normalised(name: str, mean: Sequence[float], std: Sequence[float]) -> Scale:
    means, stds = np.array(mean, float), np.array(std, float)
    top = 255 if means.max() > 1 else 1
    return Scale("image", name, (-means / stds).tolist(), ((top - means) / stds).tolist())


_UNIT, _BYTES = Scale("image", "0..1"), Scale("image", "0..255", high=(255,))
_WORDS = Scale("image", "0..65535", high=(65535,))
_SIGNED = Scale("image", "-1..1", (-1,))
_IMAGENET = _normalised("ImageNet-normalised", *IMAGENET)
_MNIST = _normalised("MNIST-normalised", *MNIST)


def scale_of(
    series: Series, cutouts: Sequence[Cutout], channels: int, wishes: DrawOptions
) -> Scale:
    """`channels` is how many it has, of which the cutouts may hold fewer."""
    low = float(min(cutout.low.min() for cutout in cutouts))
    high = float(max(cutout.high.max() for cutout in cutouts))
    heat = Scale("heat", f"{rounded(low)}..{rounded(high)}", (low,), (high,))
    if low > high:
        heat = Scale("heat", "no finite value")
    if wishes.raw and channels in COLOUR_CHANNELS:
        plain = _BYTES if series.tensor.element.kind == "int" else _UNIT
        return replace(plain, name=f"raw, cut to {plain.name}", is_given=True)
    if _is_mask(series, cutouts, channels, heat) and (series.is_named_mask or not wishes.range):
        return Scale("mask", "classes")
    is_image = _may_be_image(series, channels)
    if wishes.range:
        name = f"{rounded(wishes.range[0])}..{rounded(wishes.range[1])}"
        black, white = wishes.range
        return Scale("image" if is_image else "heat", name, (black,), (white,), is_given=True)
    if not is_image:
        return heat
    if wishes.mean and wishes.std and {len(wishes.mean), len(wishes.std)} <= {1, channels}:
        return replace(_normalised("normalised as given", wishes.mean, wishes.std), is_given=True)
    if series.tensor.dtype == "uint8":
        return _BYTES
    if usual := _usual(cutouts, _candidates(series, cutouts, channels, heat), heat.name):
        return usual
    # Three channels of large amounts, such as pressure levels, are no colours.
    is_colour = (
        not series.words or series.words & field_roles.INPUT or max(high, -low) < _LEAST_BRIGHT
    )
    if (channels == 3 and is_colour) or (channels < 4 and _is_named_image(series)):
        return replace(heat, kind="image", name=f"stretched from {heat.name}")
    return heat


def _is_named_image(series: Series) -> bool:
    return bool(series.words & field_roles.IMAGE) or series.tensor.layout.startswith("PIL")


def _may_be_image(series: Series, channels: int) -> bool:
    if channels not in COLOUR_CHANNELS or series.words & field_roles.MAP:
        return False
    if channels == 4 and series.words & field_roles.FRAME_STACK:
        return False
    return "C" in series.layout or series.tensor.dtype == "uint8" or _is_named_image(series)


def _candidates(
    series: Series, cutouts: Sequence[Cutout], channels: int, heat: Scale
) -> list[Scale]:
    (low,), (high,) = heat.low, heat.high
    if series.tensor.element.kind == "int":
        return [_BYTES, _WORDS] if channels == 3 else [_BYTES]
    if 0 < max(high, -low) < _TOO_DIM:
        return []
    found = [_UNIT]
    if channels == 1 and abs(low - _MNIST.low[0]) < 1e-3:
        found.append(_MNIST)
    # Small latents fit -1..1 too, but their fourth channel is nowhere opaque.
    if channels != 4 or max(cutout.high[-1] for cutout in cutouts) > 1 - _SLACK:
        found.append(_SIGNED)
    if channels == 3:
        found.append(_IMAGENET)
    is_likely = channels == 3 or high > 128 or all(cutout.is_whole for cutout in cutouts)
    if high > _LEAST_BRIGHT and is_likely:
        found.append(_BYTES)
    return found


def _usual(cutouts: Sequence[Cutout], candidates: Sequence[Scale], span: str) -> Scale | None:
    channels = max(len(cutout.low) for cutout in cutouts)
    alike = [cutout for cutout in cutouts if len(cutout.low) == channels]
    ends = np.array([end for cutout in alike for end in (cutout.low, cutout.high)])
    rows = [cutout.values.reshape(-1, channels) for cutout in alike]
    step = sum(map(len, rows)) // _SAMPLED | 1
    pixels = np.concatenate([row[::step] for row in rows]).astype(float)
    pixels = pixels[np.isfinite(pixels).all(1) & pixels.any(1)]  # zeros may be padding
    fitting = [scale for scale in candidates if not scale.is_outside(ends).any()]
    if fitting[:1] in ([], [_BYTES]) and len(pixels) and channels == 3:
        for scale in candidates:  # or one stray value would make the picture black
            if scale not in fitting and scale.is_outside(pixels).mean() < _MOST_STRAYS:
                return replace(scale, remark=f"a few values are cut off: all span {span}")
    if fitting[:1] == [_BYTES] and (dark := sum(0 < c.high.max() <= 1 for c in alike)):
        return replace(_BYTES, remark=f"{count(dark, 'tile')} within 0..1, and so black")
    # A dull picture fits several ranges, but only its own gives back 8-bit levels.
    exact = (scale for scale in fitting if _gives_levels(scale, pixels))
    return next(exact, next(iter(fitting), None))


def _gives_levels(scale: Scale, pixels: NDArray[Any]) -> bool:
    levels = 255 * scale.shares(pixels)
    return bool((abs(levels - np.rint(levels)) < 0.01).all())


def _is_mask(series: Series, cutouts: Sequence[Cutout], channels: int, heat: Scale) -> bool:
    if not all(cutout.is_whole for cutout in cutouts):
        return False
    dtype, is_target = series.tensor.element, bool(series.words & field_roles.TARGET)
    if channels not in COLOUR_CHANNELS:
        return series.is_named_mask or (is_target and heat.high[0] < _MOST_CLASSES_UNNAMED)
    is_black = dtype.kind == "int" and heat.high[0] < _MOST_CLASSES_UNNAMED  # as a photograph
    if channels > 1:
        return series.is_named_mask and is_black
    if dtype.kind == "bool":
        return True
    classes = classes_in(cutouts)
    if series.is_named_mask:
        return len(classes) <= _MOST_CLASSES
    if is_target:
        return len(classes) <= _MOST_CLASSES_OF_TARGET
    if dtype.name == "uint8":
        return 0 < max({*classes} - {*IGNORED_LABELS}, default=0) < _MOST_CLASSES_UNNAMED
    is_narrow = (
        heat.high[0] - heat.low[0] < _MOST_LABEL_SPAN and not series.words & field_roles.IMAGE
    )
    return dtype.kind == "int" and (len(classes) <= _MOST_CLASSES_UNNAMED or is_narrow)


def classes_in(cutouts: Sequence[Cutout]) -> list[int]:
    found = np.unique(np.concatenate([np.unique(c.values)[: _MOST_CLASSES + 1] for c in cutouts]))
    return [int(value) for value in found[np.isfinite(found)]]
