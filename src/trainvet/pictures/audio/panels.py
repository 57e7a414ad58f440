"""The panel of a field of waveforms, or of ready spectrograms."""

import math
from collections.abc import Sequence

import numpy as np

from trainvet.conventions.field_roles import field_text
from trainvet.core.dtypes import Array
from trainvet.core.errors import UnsupportedError
from trainvet.core.text import count, rounded
from trainvet.core.tree import Path
from trainvet.pictures import colouring
from trainvet.pictures.audio import plots, recordings
from trainvet.pictures.audio.plots import Axis, Plot, Spectrum, Wave
from trainvet.pictures.captions import Captions
from trainvet.pictures.fields.batch_fields import BatchField
from trainvet.pictures.scales import Scale
from trainvet.pictures.sheets import INF_COLOUR, NAN_COLOUR, DrawOptions, Grid, Panel, Tile

_MAX_SAMPLES, _MAX_FRAMES = 1 << 21, 1 << 13  # of one item
_MAX_CHANNELS = 4
_WAVE_HEIGHT, _SPECTRUM_HEIGHT, _THUMBNAIL_WIDTH = 64, 128, 200
_WINDOW, _DECIBELS = 512, 80  # the span of the colours
_COLUMNS = 2


class AudioPanel:
    def __init__(self, field: BatchField, fields: Sequence[BatchField], options: DrawOptions):
        self._field, self._options = field, options
        self._is_spectrogram = recordings.is_spectrogram(field)
        found = recordings.recordings(field)
        if len({len(one.shape) for one in found.values()}) != 1 and (
            self._is_spectrogram or not found
        ):
            raise UnsupportedError("it is empty, or its items differ in their axes")
        self._items = max(max(found) + 1, field.length or 0) if field.has_items else 1
        self._recordings = dict([*found.items()][: options.items or options.max_items // 4])
        shapes = [one.shape for one in found.values()]
        self._time_axes = {
            item: recordings.time_axis_of(
                shapes if self._is_spectrogram else [one.shape], self._is_spectrogram
            )
            for item, one in self._recordings.items()
        }
        self._sizes = {n: one.shape[self._time_axes[n]] for n, one in self._recordings.items()}
        self._rates = recordings.rates_of(field, fields, self._items)
        self._lengths = None
        if not field.depth:
            padded = max(self._sizes.values())
            self._lengths = recordings.lengths_of(field, fields, self._items, padded, self._rates)
        self.used: set[Path] = {each.path for each in (self._rates, self._lengths) if each}
        others = [other for other in fields if other.path not in self.used]
        items = self._items if field.has_items else None
        self._captions = Captions(others, field.path, items, options.class_names)

    def build(self) -> Panel:
        limit = _MAX_FRAMES if self._is_spectrogram else _MAX_SAMPLES
        values = {n: one.read(self._time_axes[n], limit) for n, one in self._recordings.items()}
        finite = [part[np.isfinite(part)] for part in values.values()]
        ends = [float(end) for part in finite if part.size for end in (part.min(), part.max())]
        low, high = min(ends, default=0), max(ends, default=0)
        span, kind = f"{rounded(low)}..{rounded(high)}", "heat" if self._is_spectrogram else "audio"
        field, options = self._field, self._options
        panel = Panel(field.path, self._layout(), span, kind, self._items, field.form)
        panel.batch, panel.tiles = options.batch, len(values)
        panel.nan = sum(int(np.isnan(part).sum()) for part in values.values())
        panel.inf = sum(int(np.isinf(part).sum()) for part in values.values())
        if self._is_spectrogram:
            low, high = options.range or (low, high)
            panel.is_scale_given = bool(options.range)
            panel.colour_bar = rounded(low, 4), rounded(high, 4)
            scale = Scale("heat", span, (low,), (high,))
            drawings = {n: self._spectrogram_plot(n, part, scale) for n, part in values.items()}
        else:
            panel.colour_bar = f"-{_DECIBELS} dB", "0 dB"
            peak = max(-low, high) or 1
            drawings = {n: self._wave_plot(n, part, peak) for n, part in values.items()}
        width = _THUMBNAIL_WIDTH if options.is_thumbnail else plots.WIDTH
        tiles = [
            Tile(plot.paint(width), self._caption(n), n, drawing=plot)
            for n, plot in drawings.items()
        ]
        panel.grids = [Grid("", tiles, options.columns or _COLUMNS, options.columns is not None)]
        self._describe(panel, values, limit)
        self.used |= self._captions.used
        return panel

    def _layout(self) -> str:
        """Return T for time, C for channels, and H and W for the axes of a spectrogram."""
        item, first = next(iter(self._recordings.items()))
        rank, time_axis = len(first.shape), self._time_axes[item]
        if self._is_spectrogram:
            rest = iter("WH" if time_axis < -1 and first.shape[-1] > 1 else "HW")
            letters = [next(rest) if length > 1 else "C" for length in first.shape]
        else:
            letters = ["T" if axis == time_axis else "C" for axis in range(-rank, 0)]
        return ("B" if self._field.has_items else "") + "".join(letters)

    def _rate(self, item: int) -> float | None:
        if self._options.sample_rate or not self._rates:
            return self._options.sample_rate or self._options.dataset_sample_rate
        return float(self._rates.values[item])

    def _length(self, item: int) -> int:
        return int(self._lengths.values[item]) if self._lengths else self._sizes[item]

    def _spectrogram_plot(self, item: int, values: Array, scale: Scale) -> Plot:
        colours = colouring.paint(values[::-1, :, None], scale, NAN_COLOUR)
        _shade_padding(colours, self._length(item) / values.shape[1])
        strip = Spectrum(colours, Axis(0, len(values), "bins"), _SPECTRUM_HEIGHT + 32)
        return Plot([strip], Axis(0, values.shape[1], "frames"))

    def _wave_plot(self, item: int, values: Array, peak: float) -> Plot:
        channels = values[:_MAX_CHANNELS].astype(np.float64)
        samples, rate = channels.shape[1], self._rate(item)
        valid = min(1, self._length(item) / samples)
        starts = np.arange(plots.WIDTH) * samples // plots.WIDTH
        height = _WAVE_HEIGHT if len(channels) == 1 else _WAVE_HEIGHT * 2 // 3
        axis = Axis(-(top := _round_up(peak)), top)
        strips: list[Wave | Spectrum] = [
            Wave(*_envelope(channel, starts), axis, valid, height) for channel in channels
        ]
        colours = colouring.heat_colours(_levels(channels / peak)[::-1])
        _shade_padding(colours, valid)
        frequency = Axis(0, rate / 2000, "kHz") if rate else Axis(0, 0.5, "× rate")
        strips.append(Spectrum(colours, frequency, _SPECTRUM_HEIGHT))
        return Plot(strips, Axis(0, samples / rate, "s") if rate else Axis(0, samples, "samples"))

    def _caption(self, item: int) -> str:
        length, rate = self._length(item), self._rate(item)
        if self._is_spectrogram or not rate:
            duration = count(length, "frame" if self._is_spectrogram else "sample")
        else:
            duration = f"{rounded(length / rate)} s"
        name = [self._options.item_name(item, self._items, "#")] if self._field.has_items else []
        return " · ".join([*name, duration, *self._captions.of_item(item)])

    def _describe(self, panel: Panel, values: dict[int, Array], limit: int) -> None:
        remarks, options = panel.remarks, self._options
        if self._is_spectrogram:
            remarks.append("a spectrogram, drawn as it is")
        elif rates := sorted({rate for item in values if (rate := self._rate(item))}):
            remarks.append(f"sound at {' and '.join(f'{rate:,.0f}' for rate in rates[:4])} Hz")
        else:
            remarks.append(options.with_option("sound at an unknown rate", "--sample-rate"))
        if self._lengths:
            remarks.append(f"padded according to {field_text(self._lengths.path)}")
            if any(self._length(item) < self._sizes[item] for item in values):
                panel.legend.append(("padding", plots.PADDED_PAPER))
        if len(values) < self._items:
            remarks.append(
                options.with_option(f"{len(values):,} of {self._items:,} items", "--items")
            )
        if max(self._sizes.values()) > limit:
            remarks.append(f"the first {limit:,} {'frames' if self._is_spectrogram else 'samples'}")
        if (
            not self._is_spectrogram
            and (channels := max(map(len, values.values()))) > _MAX_CHANNELS
        ):
            remarks.append(f"{_MAX_CHANNELS} of {channels:,} channels")
        marks = ("NaN", panel.nan, NAN_COLOUR), ("Inf", panel.inf, INF_COLOUR)
        panel.legend += [(name, colour) for name, number, colour in marks if number]


def _round_up(peak: float) -> float:
    power = 10.0 ** min(math.floor(math.log10(peak)), 300)
    return next((power * k for k in (1, 2, 5) if peak <= power * k), power * 10)


def _envelope(channel: Array, starts: Array) -> tuple[Array, Array]:
    """Return each column's lows and highs, which include the next sample to leave no gaps."""
    following = channel[np.append(starts[1:], len(channel) - 1)]
    return (
        np.minimum(np.minimum.reduceat(channel, starts), following),
        np.maximum(np.maximum.reduceat(channel, starts), following),
    )


def _levels(channels: Array) -> Array:
    """Return bins × frames in 0..1, where 1 is the power of a sine that spans -1..1."""
    samples = channels.shape[1]
    size = min(_WINDOW, max(4, samples // 8 * 2))
    padded = np.pad(
        np.nan_to_num(channels, posinf=0, neginf=0), ((0, 0), (0, max(0, size - samples)))
    )
    window = np.hanning(size)
    # Frames overlap, so that a click between two columns is not missed.
    per_column = math.ceil(2 * samples / (size * plots.WIDTH))
    frames = plots.WIDTH * per_column
    centres = ((np.arange(frames) + 0.5) * samples / frames).astype(int)
    starts = np.clip(centres - size // 2, 0, padded.shape[1] - size)
    power = np.zeros((frames, size // 2 + 1))
    for channel in padded:  # powers are added, since the channels themselves could cancel
        windows = np.lib.stride_tricks.sliding_window_view(channel, size)[starts]
        power += abs(np.fft.rfft(windows * window) * (2 / window.sum())) ** 2 / len(padded)
    decibels = 10 * np.log10(power.reshape(plots.WIDTH, per_column, -1).mean(axis=1) + 1e-30)
    levels: Array = np.clip(1 + decibels.T / _DECIBELS, 0, 1)
    return levels


def _shade_padding(colours: Array, valid: float) -> None:
    """Turn the padding grey, darker where it is not silent."""
    padding = colours[:, math.ceil(valid * colours.shape[1]) :]
    brightness = (padding @ colouring.LUMA_WEIGHTS)[..., None]
    padding[:] = plots.PADDED_PAPER * np.clip(1.1 - brightness / 300, 0, 1)
