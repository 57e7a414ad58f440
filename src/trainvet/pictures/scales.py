"""Deciding whether a field's values are a photograph in some range, classes, or a heat map."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainvet.conventions import field_roles
from trainvet.conventions.field_facts import pil_mode
from trainvet.conventions.image_axes import COLOUR_CHANNELS
from trainvet.conventions.image_normalisation import IMAGENET, MNIST
from trainvet.core.text import count, rounded
from trainvet.pictures.fields.image_fields import ImageField
from trainvet.pictures.sheets import DrawOptions
from trainvet.pictures.tile_values import TileValues

IGNORED_LABELS = (255, -1, -100)
_MAX_CLASSES, _MAX_CLASSES_OF_TARGET, _MAX_CLASSES_UNNAMED = 256, 64, 24
_MAX_LABEL_SPAN = 160
_OVERSHOOT = 0.05  # of a range, as resizing gives
_TOO_DIM = 0.02  # an image below this would be black in any usual range
_MIN_BRIGHT = 16  # above any normalised photograph, and still almost black in 0..255
_MAX_OUTLIER_FRACTION = 0.005  # of the values, such as a hot pixel or the noise of random erasing
_SAMPLED_PIXELS = 1 << 16  # of all tiles together


@dataclass(frozen=True, slots=True)
class Scale:
    kind: Literal["image", "mask", "heat"]
    name: str  # such as "0..255"
    low: Sequence[float] = (0.0,)  # the values that become black and white, for each channel
    high: Sequence[float] = (1.0,)
    is_given: bool = False  # by --range, --mean or --raw
    remark: str = ""

    def fractions(self, values: NDArray[Any]) -> NDArray[Any]:
        """Map values, with their channels last, to 0 for black and 1 for white."""
        # Halved, since the whole span could overflow.
        low, high = (np.resize(ends, values.shape[-1]) / 2 for ends in (self.low, self.high))
        with np.errstate(over="ignore"):
            return np.asarray((values / 2 - low) / np.where(high == low, 1, high - low))

    def is_outside(self, values: NDArray[Any]) -> NDArray[Any]:
        is_beyond = abs(self.fractions(values) - 0.5) > 0.5 + _OVERSHOOT
        return np.asarray(is_beyond & np.isfinite(values))


def _normalised(name: str, mean: Sequence[float], std: Sequence[float]) -> Scale:
    means, stds = np.array(mean, float), np.array(std, float)
    top = 255 if means.max() > 1 else 1
    return Scale("image", name, (-means / stds).tolist(), ((top - means) / stds).tolist())


_UNIT, _UINT8 = Scale("image", "0..1"), Scale("image", "0..255", high=(255,))
_UINT16 = Scale("image", "0..65535", high=(65535,))
_SIGNED = Scale("image", "-1..1", (-1,))
_IMAGENET = _normalised("ImageNet-normalised", *IMAGENET)
_MNIST = _normalised("MNIST-normalised", *MNIST)


def scale_of(
    field: ImageField, tiles: list[TileValues], channels: int, options: DrawOptions
) -> Scale:
    """Return the scale to draw with. The tiles may hold fewer than the field's `channels`."""
    low = float(min(tile.low.min() for tile in tiles))
    high = float(max(tile.high.max() for tile in tiles))
    heat = Scale("heat", f"{rounded(low)}..{rounded(high)}", (low,), (high,))
    if low > high:
        heat = Scale("heat", "no finite value")
    if options.raw and channels in COLOUR_CHANNELS:
        plain = _UINT8 if field.tensor.element.kind == "int" else _UNIT
        return replace(plain, name=f"raw, cut to {plain.name}", is_given=True)
    if _is_mask(field, tiles, channels, heat) and (field.is_mask or not options.range):
        return Scale("mask", "classes")
    is_image = _may_be_image(field, channels)
    if options.range:
        black, white = options.range
        name = f"{rounded(black)}..{rounded(white)}"
        return Scale("image" if is_image else "heat", name, (black,), (white,), is_given=True)
    if not is_image:
        return heat
    if options.mean and options.std and {len(options.mean), len(options.std)} <= {1, channels}:
        return replace(_normalised("normalised as given", options.mean, options.std), is_given=True)
    if field.tensor.dtype == "uint8":
        return _UINT8
    if best := _best_fitting(tiles, _candidates(field, tiles, channels, heat), heat.name):
        return best
    # Three channels of large amounts, such as pressure levels, are not colours.
    is_colour = not field.words or field.words & field_roles.INPUT or max(high, -low) < _MIN_BRIGHT
    if (channels == 3 and is_colour) or (channels < 4 and _is_named_image(field)):
        return replace(heat, kind="image", name=f"stretched from {heat.name}")
    return heat


def _is_named_image(field: ImageField) -> bool:
    if field.stated_kind:
        return field.stated_kind != "class-mask"
    return bool(field.words & field_roles.IMAGE or pil_mode(field.tensor))


def _may_be_image(field: ImageField, channels: int) -> bool:
    if channels not in COLOUR_CHANNELS or (field.words & field_roles.MAP and not field.stated_kind):
        return False
    if channels == 4 and field.words & field_roles.FRAME_STACK:
        return False
    return "C" in field.layout or field.tensor.dtype == "uint8" or _is_named_image(field)


def _candidates(
    field: ImageField, tiles: list[TileValues], channels: int, heat: Scale
) -> list[Scale]:
    (low,), (high,) = heat.low, heat.high
    if field.tensor.element.kind == "int":
        return [_UINT8, _UINT16] if channels == 3 else [_UINT8]
    if 0 < max(high, -low) < _TOO_DIM:
        return []
    scales = [_UNIT]
    if channels == 1 and abs(low - _MNIST.low[0]) < 1e-3:
        scales.append(_MNIST)
    # Small latents fit -1..1 too, but their fourth channel is nowhere opaque.
    if channels != 4 or max(tile.high[-1] for tile in tiles) > 1 - _OVERSHOOT:
        scales.append(_SIGNED)
    if channels == 3:
        scales.append(_IMAGENET)
    is_likely = channels == 3 or high > 128 or all(tile.is_integer for tile in tiles)
    if high > _MIN_BRIGHT and is_likely:
        scales.append(_UINT8)
    return scales


def _best_fitting(tiles: list[TileValues], candidates: list[Scale], span: str) -> Scale | None:
    channels = max(len(tile.low) for tile in tiles)
    alike = [tile for tile in tiles if len(tile.low) == channels]
    ends = np.array([end for tile in alike for end in (tile.low, tile.high)])
    rows = [tile.values.reshape(-1, channels) for tile in alike]
    step = sum(map(len, rows)) // _SAMPLED_PIXELS | 1
    pixels = np.concatenate([row[::step] for row in rows]).astype(float)
    pixels = pixels[np.isfinite(pixels).all(1) & pixels.any(1)]  # zeros may be padding
    fitting = [scale for scale in candidates if not scale.is_outside(ends).any()]
    if fitting[:1] in ([], [_UINT8]) and len(pixels) and channels == 3:
        for scale in candidates:  # so that one outlier does not make the picture black
            if scale not in fitting and scale.is_outside(pixels).mean() < _MAX_OUTLIER_FRACTION:
                return replace(scale, remark=f"a few values are cut off: all span {span}")
    if fitting[:1] == [_UINT8] and (dark := sum(0 < tile.high.max() <= 1 for tile in alike)):
        return replace(_UINT8, remark=f"{count(dark, 'tile')} within 0..1, and so black")
    # A dull picture fits several ranges, but only its true range gives back 8-bit levels.
    for scale in fitting:
        levels = 255 * scale.fractions(pixels)
        if (abs(levels - np.rint(levels)) < 0.01).all():
            return scale
    return fitting[0] if fitting else None


def _is_mask(field: ImageField, tiles: list[TileValues], channels: int, heat: Scale) -> bool:
    if not all(tile.is_integer for tile in tiles) or field.stated_kind in ("image", "video"):
        return False
    (low,), (high,) = heat.low, heat.high
    dtype, is_target = field.tensor.element, bool(field.words & field_roles.TARGET)
    if channels not in COLOUR_CHANNELS:
        return field.is_mask or (is_target and high < _MAX_CLASSES_UNNAMED)
    if channels > 1:  # values so low would be black as a photograph
        return field.is_mask and dtype.kind == "int" and high < _MAX_CLASSES_UNNAMED
    if dtype.kind == "bool":
        return True
    classes = classes_in(tiles)
    if field.is_mask:
        return len(classes) <= _MAX_CLASSES
    if is_target:
        return len(classes) <= _MAX_CLASSES_OF_TARGET
    if dtype.name == "uint8":
        return 0 < max({*classes} - {*IGNORED_LABELS}, default=0) < _MAX_CLASSES_UNNAMED
    is_narrow = high - low < _MAX_LABEL_SPAN and not field.words & field_roles.IMAGE
    return dtype.kind == "int" and (len(classes) <= _MAX_CLASSES_UNNAMED or is_narrow)


def classes_in(tiles: list[TileValues]) -> list[int]:
    found = np.unique(np.concatenate([np.unique(t.values)[: _MAX_CLASSES + 1] for t in tiles]))
    return [int(value) for value in found[np.isfinite(found)]]
