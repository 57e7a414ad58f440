"""From values to colours: as a photograph in a known range, as classes, or as a heat map."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainvet.core.errors import TrainvetError
from trainvet.core.words import figure
from trainvet.meaning.images import IMAGENET_MEAN, IMAGENET_STD
from trainvet.pictures.layouts import Series
from trainvet.pictures.reading import Cutout
from trainvet.pictures.sheets import Colour, Wishes

NAN_COLOUR, INF_COLOUR = (255, 0, 255), (0, 255, 255)
BACKGROUND_CLASS, IGNORED_CLASS = (24, 24, 28), (224, 224, 224)
_CHECKERS, _CHECKER_SIDE = (204, 153), 8  # behind transparent pixels
# Viridis, at even steps.
_VIRIDIS = "440154 48186a 472d7b 424086 3b528b 33638d 2c728e 26828e 21918c "
HEAT = (_VIRIDIS + "1fa088 28ae80 3fbc73 5ec962 84d44b addc30 d8e219 fde725").split()
_FIRST_CLASSES = (
    "3987e5",
    "f08c1e",
    "2fa84f",
    "e0403f",
    "9a6fd6",
    "e8d531",
    "22b5b0",
    "e77fc0",
    "96603c",
    "a3d977",
)
_IGNORED = (255, -1, -100)
_MOST_CLASSES = 256
_MOST_CLASSES_UNNAMED = 24
_SLACK = 0.05  # of a range, for the overshoot of resizing
_TOO_DIM = 0.02  # an image below this would be black in any usual range
_IMAGE_WORDS = {"image", "images", "img", "imgs", "pixel", "pixels", "frames", "video", "photo"}
_MAP_WORDS = {"depth", "disparity", "heatmap", "heat", "flow", "map", "latent", "latents", "logits"}


@dataclass(frozen=True, slots=True)
class Scale:
    kind: Literal["image", "mask", "heat"]
    name: str  # such as "0..255"
    low: Sequence[float] = (0.0,)  # the values that become black and white, for each channel
    high: Sequence[float] = (1.0,)


def _normalised(name: str, mean: Sequence[float], std: Sequence[float]) -> Scale:
    means, stds = np.array(mean, float), np.array(std, float)
    top = 255 if means.max() > 1 else 1
    return Scale("image", name, (-means / stds).tolist(), ((top - means) / stds).tolist())


_UNIT, _BYTES = Scale("image", "0..1"), Scale("image", "0..255", high=(255,))
_SIGNED = Scale("image", "-1..1", (-1,))
_IMAGENET = _normalised("ImageNet-normalised", IMAGENET_MEAN, IMAGENET_STD)
_MNIST = _normalised("MNIST-normalised", (0.1307,), (0.3081,))


def scale_of(series: Series, cutouts: Sequence[Cutout], channels: int, wishes: Wishes) -> Scale:
    """`channels` is how many it has, of which the cutouts may hold fewer."""
    alike = [c for c in cutouts if len(c.low) == max(len(cutout.low) for cutout in cutouts)]
    lows, highs = np.min([c.low for c in alike], 0), np.max([c.high for c in alike], 0)
    low, high = min(c.low.min() for c in cutouts), max(c.high.max() for c in cutouts)
    low, high = (float(low), float(high)) if low <= high else (0.0, 1.0)
    heat = Scale("heat", f"{figure(low)}..{figure(high)}", (low,), (high,))
    dtype = series.tensor.element
    is_plain = channels in (1, 3, 4) and not series.words & _MAP_WORDS
    if channels == 1 and not wishes.raw and _is_mask(series, cutouts, high - low):
        return Scale("mask", "classes")
    if channels not in (1, 3, 4) and series.is_named_mask and all(c.is_whole for c in cutouts):
        return Scale("mask", "classes")
    is_image = is_plain and (
        "C" in series.layout or dtype.name == "uint8" or series.tensor.layout == "PIL L"
    )
    if wishes.raw and channels in (1, 3, 4):
        plain = _BYTES if dtype.kind == "int" else _UNIT
        return Scale("image", f"raw, cut to {plain.name}", plain.low, plain.high)
    if wishes.range:
        name = f"{figure(wishes.range[0])}..{figure(wishes.range[1])}"
        return Scale("image" if is_image else "heat", name, wishes.range[:1], wishes.range[1:])
    if not is_image:
        return heat
    if wishes.mean and wishes.std and {len(wishes.mean), len(wishes.std)} <= {1, channels}:
        return _normalised("normalised as given", wishes.mean, wishes.std)
    if dtype.name == "uint8":
        return _BYTES
    for scale in _candidates(channels, low, high, all(c.is_whole for c in cutouts), dtype.kind):
        slack = _SLACK * (np.array(scale.high) - scale.low)
        if (lows >= scale.low - slack).all() and (highs <= scale.high + slack).all():
            return scale
    if channels == 3 or (channels == 1 and series.words & _IMAGE_WORDS):
        return Scale("image", f"stretched from {heat.name}", (low,), (high,))
    return heat


def _candidates(channels: int, low: float, high: float, is_whole: bool, kind: str) -> list[Scale]:
    if kind == "int":
        return [_BYTES, *[Scale("image", "0..65535", high=(65535,))] * (channels == 3)]
    is_bright = high > 16  # or 0..255 would show as black
    if 0 < max(high, -low) < _TOO_DIM:
        return []
    if channels == 3:
        return [_UNIT, _SIGNED, _IMAGENET, *[_BYTES] * is_bright]
    is_mnist = channels == 1 and abs(low - _MNIST.low[0]) < 1e-3
    return [
        _UNIT,
        *[_MNIST] * is_mnist,
        _SIGNED,
        *[_BYTES] * (is_bright and (is_whole or high > 128)),
    ]


def _is_mask(series: Series, cutouts: Sequence[Cutout], span: float) -> bool:
    if not all(cutout.is_whole for cutout in cutouts):
        return False
    dtype = series.tensor.element
    if dtype.kind == "bool":
        return True
    number = len(classes_in(cutouts))
    if series.is_named_mask:
        return number <= (
            _MOST_CLASSES
            if series.words & {"mask", "masks", "seg"} or dtype.name != "uint8"
            else 64
        )
    if dtype.name == "uint8":  # as a photograph it would be black
        return (
            0 < max((n for n in classes_in(cutouts) if n != 255), default=0) < _MOST_CLASSES_UNNAMED
        )
    return dtype.kind == "int" and (number <= _MOST_CLASSES_UNNAMED or span < 160)


def classes_in(cutouts: Sequence[Cutout]) -> list[int]:
    found = np.unique(np.concatenate([np.unique(c.values)[: _MOST_CLASSES + 1] for c in cutouts]))
    return [int(value) for value in found[np.isfinite(found)]]


def class_colour(label: int) -> Colour:
    if label == 0 or label in _IGNORED:
        return IGNORED_CLASS if label else BACKGROUND_CLASS
    if 0 < label <= len(_FIRST_CLASSES):
        return _from_hex(_FIRST_CLASSES[label - 1])
    # Hues a golden angle apart stay far from each other for as long as can be.
    shares = colorsys.hsv_to_rgb(
        label * 0.381966 % 1, (0.45, 0.85)[label % 2], (0.95, 0.6, 0.78)[label % 3]
    )
    red, green, blue = (round(255 * share) for share in shares)
    return red, green, blue


def _from_hex(text: str) -> Colour:
    red, green, blue = bytes.fromhex(text)
    return red, green, blue


def heat_colours(shares: NDArray[Any]) -> NDArray[Any]:
    anchors, stops = np.array([_from_hex(text) for text in HEAT]), np.linspace(0, 1, len(HEAT))
    table = np.stack([np.interp(np.linspace(0, 1, 256), stops, band) for band in anchors.T], -1)
    colours: NDArray[Any] = np.rint(table).astype(np.uint8)[np.rint(255 * shares).astype(np.uint8)]
    return colours


def paint(values: NDArray[Any], scale: Scale) -> Any:
    """Rows, columns and channels as RGB. A mask or a heat map has one channel."""
    is_nan, is_inf = np.isnan(values).any(-1), np.isinf(values).any(-1)
    numbers = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    if scale.kind == "mask":
        labels, places = np.unique(numbers[..., 0], return_inverse=True)
        table = np.array([class_colour(int(label)) for label in labels], np.uint8)
        pixels = table[places.reshape(is_nan.shape)]
    else:
        low, high = (
            np.resize(np.array(ends, float), values.shape[2]) / 2
            for ends in (scale.low, scale.high)
        )
        with np.errstate(over="ignore"):
            shares = np.clip((numbers / 2 - low) / np.where(high == low, 1, high - low), 0, 1)
        pixels = heat_colours(shares[..., 0]) if scale.kind == "heat" else _photograph(shares)
    pixels[is_inf], pixels[is_nan] = INF_COLOUR, NAN_COLOUR
    return pixels


def _photograph(shares: NDArray[Any]) -> Any:
    levels = 255 * shares[..., : 1 if shares.shape[2] < 3 else 3]
    if shares.shape[2] in (2, 4):
        rows, columns = np.indices(shares.shape[:2]) // _CHECKER_SIDE
        behind, alpha = np.take(_CHECKERS, (rows + columns) % 2)[..., None], shares[..., -1:]
        levels = levels * alpha + behind * (1 - alpha)
    return np.rint(np.broadcast_to(levels, (*shares.shape[:2], 3))).astype(np.uint8)


def numbers_in(
    given: str | float | Sequence[float] | None, option: str
) -> tuple[float, ...] | None:
    if given is None:
        return None
    parts = given.strip("()[] ").replace("..", ",").split(",") if isinstance(given, str) else given
    try:
        numbers = tuple(float(part) for part in np.ravel(parts))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not np.isfinite(numbers).all():
        example = "0,4095" if option == "range" else "0.5,0.5,0.5"
        raise TrainvetError("usage", f"--{option} is {given!r}", f"Give numbers, as in {example}.")
    return numbers
