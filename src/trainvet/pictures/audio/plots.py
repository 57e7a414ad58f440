"""Plots with axes: a waveform above its spectrogram, or a ready spectrogram alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from trainvet.core.dtypes import Array
from trainvet.pictures.fonts import font
from trainvet.pictures.sheets import INF_COLOUR, NAN_COLOUR

WIDTH = 560  # of the plotted area
WAVE_COLOUR, PAPER, PADDED_PAPER = (38, 104, 196), (246, 247, 249), (205, 208, 214)
_INK, _RULE = (70, 76, 88), (170, 175, 184)
_LEFT, _RIGHT, _TOP, _GAP, _BOTTOM = 58, 30, 7, 13, 19


class Axis(NamedTuple):
    low: float
    high: float
    unit: str = ""

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Return round values: each one's place in 0..1, and its text."""
        span = self.high - self.low
        power = 10 ** math.floor(math.log10(span / most))
        step = next(power * k for k in (1, 2, 5, 10) if span / (power * k) <= most)
        first, last = math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9)
        values = [n * step for n in range(first, last + 1)]
        return [((value - self.low) / span, self.text(value)) for value in values]

    def text(self, value: float) -> str:
        number = f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"
        return f"{number} {self.unit}".strip() if value else "0"


class Wave(NamedTuple):
    """One channel, as the least and the greatest value in each column."""

    lows: Array
    highs: Array
    axis: Axis
    valid: float  # the share of the columns that is not padding
    height: int

    def pixels(self, width: int, height: int) -> Array:
        starts = np.arange(width) * len(self.lows) // width
        lows = np.minimum.reduceat(self.lows, starts)
        highs = np.maximum.reduceat(self.highs, starts)
        top, bottom = (
            np.rint((1 - np.clip(np.nan_to_num(v / self.axis.high), -1, 1)) / 2 * (height - 1))
            for v in (highs, lows)
        )
        pixels = np.full((height, width, 3), PAPER, np.uint8)
        pixels[:, math.ceil(self.valid * width) :] = PADDED_PAPER
        rows = np.arange(height)[:, None]
        pixels[(rows >= top) & (rows <= bottom)] = WAVE_COLOUR
        pixels[:, np.isinf(lows) | np.isinf(highs)] = INF_COLOUR
        pixels[:, np.isnan(lows)] = NAN_COLOUR
        return pixels


class Spectrum(NamedTuple):
    colours: Array  # RGB, with the lowest bin in the last row
    axis: Axis
    height: int

    def pixels(self, width: int, height: int) -> Array:
        image = Image.fromarray(self.colours).resize((width, height), Image.Resampling.BOX)
        pixels, (bins, frames, _) = np.array(image), self.colours.shape
        for mark in (INF_COLOUR, NAN_COLOUR):  # which must not be averaged away
            rows, columns = (self.colours == mark).all(-1).nonzero()
            pixels[rows * height // bins, columns * width // frames] = mark
        return pixels


@dataclass(frozen=True, slots=True)
class Plot:
    """Strips that share a time axis."""

    strips: Sequence[Wave | Spectrum]
    time: Axis

    def paint(self, width: int = WIDTH) -> Array:
        height = sum(strip.height + _GAP for strip in self.strips) - _GAP
        image = Image.new("RGB", (_LEFT + width + _RIGHT, _TOP + height + _BOTTOM), "white")
        draw, top = ImageDraw.Draw(image), _TOP
        for strip in self.strips:
            image.paste(Image.fromarray(strip.pixels(width, strip.height)), (_LEFT, top))
            draw.rectangle((_LEFT - 1, top - 1, _LEFT + width, top + strip.height), outline=_RULE)
            for place, text in strip.axis.ticks(max(2, strip.height // 26)):
                y = top + round((1 - place) * (strip.height - 1))
                draw.line((_LEFT - 4, y, _LEFT - 1, y), _INK)
                draw.text((_LEFT - 6, y), text, _INK, font(10), "rm")
            top += strip.height + _GAP
        bottom = _TOP + height
        for place, text in self.time.ticks(max(2, width // (90 if self.time.unit != "s" else 60))):
            x = _LEFT + round(place * (width - 1))
            draw.line((x, bottom, x, bottom + 3), _INK)
            x = min(x, image.width - round(font(10).getlength(text) / 2) - 1)
            draw.text((x, bottom + 5), text, _INK, font(10), "ma")
        return np.asarray(image)
