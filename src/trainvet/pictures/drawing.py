"""From a tree to a sheet: choosing tiles, reading them and colouring them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from trainvet.conventions.image_axes import COLOUR_CHANNELS
from trainvet.core.errors import TrainvetError, UsageError
from trainvet.core.paths import path_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import count, rounded, shape_text
from trainvet.core.tree import Node
from trainvet.pictures import colouring, scales
from trainvet.pictures.batch_fields import BatchField, batch_fields
from trainvet.pictures.captions import Captions
from trainvet.pictures.image_fields import ImageField, axis_length, image_fields, readable_length
from trainvet.pictures.sheets import (
    INF_COLOUR,
    NO_DATA_COLOUR,
    Colour,
    DrawOptions,
    Grid,
    Panel,
    Sheet,
    Tile,
)
from trainvet.pictures.tile_values import TileValues, read_tile

_IMAGE_COLUMNS, _FRAME_COLUMNS = 8, 5
_MAX_SIDE, _MIN_SIDE = 1024, 16
_MIN_FRAMES = 20  # of each video, however large they are
_MAX_LEGEND_ENTRIES = 24


class _Frame(NamedTuple):
    item: int
    number: int  # among the item's frames
    tensor: Tensor
    layout: str
    place: int  # in the tensor


def sheet_of(
    root: Node,
    title: str,
    options: DrawOptions,
    *,
    is_batch: bool = False,
    number: int = 0,
    first_item: int = 0,
) -> Sheet:
    columns = batch_fields(root, options.only, is_batch)
    found = list(image_fields(columns, options.layout, is_batch))
    # Where there is no room for all, photographs and videos come first.
    kept = sorted(found, key=lambda field: "C" not in field.layout)[: options.max_fields]
    sheet, chosen = Sheet(title, []), set(map(id, kept))
    for field in found:
        name = path_text(field.path)
        if id(field) not in chosen:
            sheet.left_out.append(name)
            continue
        try:
            painter = _PanelBuilder(field, columns, options, first_item)
            sheet.panels.append(painter.panel(number, options.most_values // len(kept)))
        except TrainvetError as error:
            if error.is_fatal:
                raise
            sheet.left_out.append(f"{name} ({error.message})")
    return sheet


class _PanelBuilder:
    def __init__(
        self,
        field: ImageField,
        columns: Sequence[BatchField],
        options: DrawOptions,
        first_item: int,
    ) -> None:
        self._field, self._options, self._first_item = field, options, first_item
        self._is_video = "T" in field.layout
        items = field.length if "B" in field.layout else None
        self._captions = Captions(columns, field.path, items, options.class_names)
        # A list of masks for each item has one for each object, and --context is not about those.
        self._are_objects = field.is_named_mask and not field.stacked and "masks" in field.words
        self._remarks: list[str] = []

    def _frames(self, item: int, most: int) -> Iterator[_Frame]:
        context = self._options.context if self._is_video and not self._are_objects else 1
        total = self._field.frame_count(item)
        if total % context:
            name = path_text(self._field.path) or "the video"
            message = f"--context {context} does not divide the {count(total, 'frame')} of {name}"
            raise UsageError(message, "Give the number of frames stored for each one.")
        if total // context > most:
            option = " (--all)" * (not self._options.is_brief)
            self._remarks.append(f"the first {most} frames of each{option}")
        start = 0
        for tensor, layout in self._field.of_item(item):
            for place in range(
                (-start - 1) % context, readable_length(tensor, layout, "T"), context
            ):
                yield _Frame(item, start + place, tensor, layout, place)
            start += axis_length(tensor, layout, "T")

    def _choose(self, channels: int, is_multiband: bool) -> tuple[list[_Frame], int]:
        """The frames that there is room for, and how many channels of each."""
        field, options = self._field, self._options
        most = options.most_items // (8 if is_multiband else 4 if self._is_video else 1)
        items = field.items[: options.items or most]
        if len(items) < (field.length if field.stacked else len(field.items)):
            option = " (--items)" * (not options.is_brief)
            self._remarks.append(f"{len(items):,} of {field.length:,} items{option}")
        held = max(readable_length(*part, "C") for part in field.parts)
        bands = min(held, max(4, options.most_channels // (8 if self._is_video else 1)))
        if bands < channels:
            option = " (--all)" * (not options.is_brief)
            self._remarks.append(f"{bands} of {channels:,} channels{option}")
        area = max(axis_length(*part, "H") * axis_length(*part, "W") for part in field.parts)
        affordable = options.max_values_read // (len(items) * area * bands)
        each = min(options.most_frames, max(_MIN_FRAMES, affordable))
        return [frame for item in items for frame in islice(self._frames(item, each), each)], bands

    def _read(self, frames: list[_Frame], bands: int, most_values: int) -> list[TileValues]:
        side = math.isqrt(most_values // (len(frames) * max(bands, 3)))
        side = max(_MIN_SIDE, min(side, _MAX_SIDE))
        tile_values = [
            read_tile(f.tensor, f.layout, {"B": f.item, "T": f.place}, side, bands) for f in frames
        ]
        if (shrink := max(tile.shrink for tile in tile_values)) > 1:
            is_sampled = any(tile.is_sampled for tile in tile_values)
            self._remarks.append(
                f"one pixel in {shrink}×{shrink} read" if is_sampled else f"shrunk {shrink}×"
            )
        return tile_values

    def panel(self, batch: int, most_values: int) -> Panel:
        field = self._field
        channels = max(axis_length(*part, "C") for part in field.parts)
        is_grey_and_alpha = channels == 2 and field.tensor.layout.startswith("PIL")
        bands_meant = 1 if is_grey_and_alpha else channels
        frames, bands = self._choose(channels, bands_meant not in COLOUR_CHANNELS)
        tile_values = self._read(frames, bands, most_values)
        scale = scales.scale_of(field, tile_values, bands_meant, self._options)
        panel = Panel(
            field.path,
            field.layout,
            scale.name,
            scale.kind,
            0,
            field.length,
            batch,
            self._form(),
        )
        panel.nan, panel.inf = sum(c.nan for c in tile_values), sum(c.inf for c in tile_values)
        panel.is_scale_given = scale.is_given
        if scale.kind != "image" and 2 * panel.nan > sum(tile.size for tile in tile_values):
            panel.nan_colour = NO_DATA_COLOUR
        self._add_legend(panel, scale, tile_values)
        panel.grids = self._grids(frames, tile_values, scale, panel.nan_colour)
        panel.tiles = sum(len(grid.tiles) for grid in panel.grids)
        panel.remarks = list(dict.fromkeys(filter(None, [scale.remark, *self._remarks])))
        return panel

    def _form(self) -> str:
        tensor = self._field.tensor
        is_uniform = all(other.shape == tensor.shape for other, _ in self._field.parts)
        shape = shape_text(tensor.shape) if is_uniform else "in several sizes"
        return "a list of " * (not self._field.stacked) + f"{tensor.dtype} {shape}"

    def _add_legend(self, panel: Panel, scale: scales.Scale, tile_values: list[TileValues]) -> None:
        if scale.kind == "mask":
            labels = scales.classes_in(tile_values)
            shown = labels if len(labels) <= _MAX_LEGEND_ENTRIES else []
            panel.legend = [(str(label), colouring.class_colour(label)) for label in shown]
            self._remarks += [] if shown else [f"{len(labels):,} values"]
        elif scale.kind == "heat" and any(np.isfinite(tile.low).any() for tile in tile_values):
            panel.colour_bar = rounded(scale.low[0], 4), rounded(scale.high[0], 4)
        panel.legend += [("NaN", panel.nan_colour)] * bool(panel.nan)
        panel.legend += [("Inf", INF_COLOUR)] * bool(panel.inf)

    def _grids(
        self,
        frames: list[_Frame],
        tile_values: list[TileValues],
        scale: scales.Scale,
        nan_colour: Colour,
    ) -> list[Grid]:
        splits = scale.kind != "image" and any(tile.values.shape[2] > 1 for tile in tile_values)
        is_animated = self._is_video and not (splits or self._are_objects)
        columns = self._options.columns or (_FRAME_COLUMNS if is_animated else _IMAGE_COLUMNS)
        grid = partial(
            Grid, columns=columns, is_set=self._options.columns is not None, is_animated=is_animated
        )
        paint = partial(colouring.paint, scale=scale, nan_colour=nan_colour)
        tile_values.reverse()  # each is let go as it is painted
        if not (self._is_video or splits):
            tiles = [
                Tile(paint(tile_values.pop().values), self._item_text(f.item, "#")) for f in frames
            ]
            return [grid("", tiles)]
        grids, noun = [], "mask" if self._are_objects else "frame"
        for item, own in groupby(frames, lambda frame: frame.item):
            tiles, numbers = [], self._frame_numbers(item)
            for frame in own:
                values = tile_values.pop().values
                moment = [f"{noun} {numbers.get(frame.number, frame.number)}"] * self._is_video
                planes = np.split(values, values.shape[2], 2) if splits else [values]
                for channel, plane in enumerate(planes):
                    caption = ", ".join([*moment, *[f"channel {channel}"] * splits])
                    tiles.append(Tile(paint(plane), caption))
            grids.append(grid(self._item_text(item, "item "), tiles))
        return grids

    def _item_text(self, item: int, lead: str) -> str:
        number = [f"{lead}{self._first_item + item}"] * ("B" in self._field.layout)
        return " · ".join([*number, *self._captions.of_item(item)])

    def _frame_numbers(self, item: int) -> dict[int, str]:
        """By the frames' places. A field may number all, or the last of each context."""
        name, numbers = self._captions.frame_numbers(item) if self._is_video else ("", [])
        total = self._field.frame_count(item)
        if not numbers or total % len(numbers):
            return {}
        step = total // len(numbers)
        if step > 1 and step != self._options.context:
            advice = f"{name} numbers one frame in {step}, so try --context {step}"
            self._remarks += [advice] * (not self._options.is_brief)
            return {}
        return {(place + 1) * step - 1: number for place, number in enumerate(numbers)}
