"""From a tree to a sheet: choosing tiles, reading them and colouring them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from trainvet.core.errors import TrainvetError
from trainvet.core.paths import path_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Node
from trainvet.core.words import count, figure
from trainvet.pictures import colouring
from trainvet.pictures.captions import Captions
from trainvet.pictures.columns import Column, columns_of
from trainvet.pictures.layouts import Series, axis_length, series_of
from trainvet.pictures.reading import MOST_CHANNELS, Cutout, read_tile
from trainvet.pictures.sheets import Grid, Panel, Sheet, Tile, Wishes

_MOST_PANELS = 12
_IMAGE_COLUMNS, _FRAME_COLUMNS = 8, 5
_MOST_SIDE, _LEAST_SIDE = 1024, 16
_MOST_LEGEND = 24


class _Frame(NamedTuple):
    item: int
    number: int  # among the item's frames
    tensor: Tensor
    layout: str
    place: int  # in the tensor


def sheet_of(
    root: Node,
    title: str,
    wishes: Wishes,
    *,
    is_batch: bool = False,
    number: int = 0,
    first_item: int = 0,
) -> Sheet:
    columns = columns_of(root, wishes.only, is_batch)
    found = list(series_of(columns, wishes.layout, is_batch))
    # Where there is no room for all, photographs and videos come first.
    kept = sorted(found, key=lambda series: "C" not in series.layout)[:_MOST_PANELS]
    sheet = Sheet(title, [])
    for series in found:
        name = path_text(series.path)
        if not any(series is chosen for chosen in kept):
            sheet.left_out.append(name)
            continue
        try:
            painter = _Painter(series, columns, wishes, first_item)
            sheet.panels.append(painter.panel(number, wishes.most_values // len(kept)))
        except TrainvetError as error:
            if error.spoils_everything:
                raise
            sheet.left_out.append(f"{name} ({error.message})")
    return sheet


class _Painter:
    def __init__(
        self, series: Series, columns: Sequence[Column], wishes: Wishes, first_item: int
    ) -> None:
        self._series, self._wishes, self._first_item = series, wishes, first_item
        self._is_video = "T" in series.layout
        self._captions = Captions(
            columns, len(series) if "B" in series.layout else None, wishes.class_names
        )
        self._remarks: list[str] = []

    def _frames(self, item: int) -> Iterator[_Frame]:
        runs, context = self._series.frames(item), self._wishes.context if self._is_video else 1
        total = sum(len(run) for _, _, run in runs)
        if total % context:
            name = path_text(self._series.path) or "the video"
            message = f"--context {context} does not divide the {count(total, 'frame')} of {name}"
            raise TrainvetError("usage", message, "Give the number of frames stored for each one.")
        if total // context > self._wishes.most_frames:
            self._remarks.append(f"the first {self._wishes.most_frames} frames of each")
        start = 0
        for tensor, layout, run in runs:
            for place in run[(-start - 1) % context :: context]:
                yield _Frame(item, start + place, tensor, layout, place)
            start += len(run)

    def panel(self, batch: int, most_values: int) -> Panel:
        series, wishes = self._series, self._wishes
        tensor = series.tensor
        channels = max(axis_length(*parts[0], "C") for parts in series.items)
        is_multiband = channels not in (1, 3, 4) and not tensor.layout.startswith("PIL")
        most = wishes.most_items // (8 if is_multiband else 4 if self._is_video else 1)
        items = min(len(series), wishes.items or most)
        if items < len(series):
            self._remarks.append(
                f"{items:,} of {len(series):,} items" + " (--items)" * (not wishes.is_brief)
            )
        bands = min(channels, MOST_CHANNELS // 4 if self._is_video else MOST_CHANNELS)
        if bands < channels:
            self._remarks.append(f"{bands} of {channels:,} channels")
        frames = [
            f for item in range(items) for f in islice(self._frames(item), wishes.most_frames)
        ]
        side = math.isqrt(most_values // (len(frames) * max(bands, 3)))
        side = max(_LEAST_SIDE, min(side, _MOST_SIDE))
        cutouts = [
            read_tile(
                f.tensor, f.layout, {"B": f.item * series.is_stacked, "T": f.place}, side, bands
            )
            for f in frames
        ]
        if (shrink := max(cutout.shrink for cutout in cutouts)) > 1:
            is_sampled = any(cutout.is_sampled for cutout in cutouts)
            self._remarks.append(
                f"one pixel in {shrink}×{shrink} read" if is_sampled else f"shrunk {shrink}×"
            )
        scale = colouring.scale_of(
            series, cutouts, channels if is_multiband or channels != 2 else 1, wishes
        )
        shape = "×".join(map(str, tensor.shape))
        if series.is_stacked:
            form = f"{tensor.dtype} {shape}"
        else:
            is_uniform = all(t.shape == tensor.shape for parts in series.items for t, _ in parts)
            form = f"a list of {tensor.dtype} {shape if is_uniform else 'in several sizes'}"
        panel = Panel(
            series.path, series.layout, scale.name, scale.kind, 0, len(series), batch, form
        )
        panel.nan, panel.inf = sum(c.nan for c in cutouts), sum(c.inf for c in cutouts)
        self._add_legend(panel, scale, cutouts)
        panel.grids = self._grids(frames, cutouts, scale)
        panel.tiles = sum(len(grid.tiles) for grid in panel.grids)
        panel.remarks = list(dict.fromkeys(self._remarks))
        return panel

    def _add_legend(self, panel: Panel, scale: colouring.Scale, cutouts: list[Cutout]) -> None:
        if scale.kind == "mask":
            labels = colouring.classes_in(cutouts)
            shown = labels if len(labels) <= _MOST_LEGEND else []
            panel.legend = [(str(label), colouring.class_colour(label)) for label in shown]
            self._remarks += [] if shown else [f"{len(labels):,} values"]
        elif scale.kind == "heat":
            panel.colour_bar = figure(scale.low[0], 4), figure(scale.high[0], 4)
        panel.legend += [("NaN", colouring.NAN_COLOUR)] * bool(panel.nan)
        panel.legend += [("Inf", colouring.INF_COLOUR)] * bool(panel.inf)

    def _grids(
        self, frames: list[_Frame], cutouts: list[Cutout], scale: colouring.Scale
    ) -> list[Grid]:
        splits = scale.kind != "image" and cutouts[0].values.shape[2] > 1
        columns = self._wishes.columns or (
            _FRAME_COLUMNS if self._is_video and not splits else _IMAGE_COLUMNS
        )
        grids: dict[int, Grid] = {}
        is_set = self._wishes.columns is not None
        cutouts.reverse()  # each is let go as it is painted
        for frame in frames:
            values = cutouts.pop().values
            if not (self._is_video or splits):
                grid = grids.setdefault(0, Grid("", [], columns, is_set))
                grid.tiles.append(
                    Tile(colouring.paint(values, scale), self._item_text(frame.item, "#"))
                )
                continue
            if frame.item not in grids:
                grids[frame.item] = Grid(self._item_text(frame.item, "item "), [], columns, is_set)
                numbers = self._frame_numbers(frame.item)
            moment = [f"frame {numbers.get(frame.number, frame.number)}"] * self._is_video
            for channel in range(values.shape[2] if splits else 1):
                plane = values[..., channel : channel + 1] if splits else values
                caption = ", ".join([*moment, *[f"channel {channel}"] * splits])
                grids[frame.item].tiles.append(Tile(colouring.paint(plane, scale), caption))
        return list(grids.values())

    def _item_text(self, item: int, lead: str) -> str:
        number = [f"{lead}{self._first_item + item}"] * ("B" in self._series.layout)
        return " · ".join([*number, *self._captions.of_item(item)])

    def _frame_numbers(self, item: int) -> dict[int, str]:
        """By the frames' places. A field may number all, or the last of each context."""
        name, numbers = self._captions.frame_numbers(item) if self._is_video else ("", [])
        total = sum(len(run) for _, _, run in self._series.frames(item))
        if not numbers or total % len(numbers):
            return {}
        step = total // len(numbers)
        if step > 1 and step != self._wishes.context:
            advice = f"{name} numbers one frame in {step}, so try --context {step}"
            self._remarks += [advice] * (not self._wishes.is_brief)
            return {}
        return {(place + 1) * step - 1: number for place, number in enumerate(numbers)}
