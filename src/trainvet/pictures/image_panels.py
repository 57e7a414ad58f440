"""The panel of a field of images: choosing its tiles, reading them and colouring them."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from trainvet.conventions.field_facts import pil_mode
from trainvet.conventions.image_axes import COLOUR_CHANNELS
from trainvet.core.errors import UsageError
from trainvet.core.paths import path_text
from trainvet.core.text import count, rounded
from trainvet.pictures import colouring, scales, sheets
from trainvet.pictures.captions import Captions
from trainvet.pictures.fields.batch_fields import BatchField, form_of
from trainvet.pictures.fields.image_fields import ImageField, ImageTensor
from trainvet.pictures.sheets import DrawOptions, Grid, Panel, Tile
from trainvet.pictures.tile_values import TileValues, read_tile

_IMAGE_COLUMNS, _FRAME_COLUMNS = 8, 5
_MAX_TILE_SIDE, _MIN_TILE_SIDE = 1024, 16
_MAX_LEGEND_ENTRIES = 24
_MIN_FRAMES = 20  # of each video, however large they are


class _Frame(NamedTuple):
    item: int
    number: int  # among the item's frames
    part: ImageTensor
    offset: int  # among the part's frames


class PanelBuilder:
    def __init__(self, field: ImageField, fields: Sequence[BatchField], options: DrawOptions):
        self._field, self._options = field, options
        self._is_video = "T" in field.layout
        items = field.length if "B" in field.layout else None
        self.captions = Captions(fields, field.path, items, options.class_names)
        # A list of masks for each item has one for each object, and --context is not about those.
        self._are_objects = field.has_mask_per_object
        self._remarks: list[str] = []

    def build(self, max_values: int) -> Panel:
        field = self._field
        stored_channels = max(part.length("C") for part in field.parts)
        is_grey_and_alpha = stored_channels == 2 and pil_mode(field.tensor)
        channels = 1 if is_grey_and_alpha else stored_channels
        frames, bands = self._choose(stored_channels, channels not in COLOUR_CHANNELS)
        tiles = self._read(frames, bands, max_values)
        scale = scales.scale_of(field, tiles, channels, self._options)
        panel = Panel(field.path, field.layout, scale.name, scale.kind, field.length, self._form())
        panel.batch, panel.is_scale_given = self._options.batch, scale.is_given
        panel.shrink = max(tile.shrink for tile in tiles)
        panel.is_sampled = any(tile.is_sampled for tile in tiles)
        panel.nan, panel.inf = sum(tile.nan for tile in tiles), sum(tile.inf for tile in tiles)
        if scale.kind != "image" and 2 * panel.nan > sum(tile.size for tile in tiles):
            panel.nan_colour = sheets.NO_DATA_COLOUR
        self._add_legend(panel, scale, tiles)
        panel.grids = list(self._grids(panel, scale, frames, tiles))
        panel.tiles = len(panel.arrays)
        panel.remarks = list(dict.fromkeys(filter(None, [scale.remark, *self._remarks])))
        return panel

    def _remark_on_limit(self, text: str, option: str) -> None:
        self._remarks.append(self._options.with_option(text, option))

    def _choose(self, channels: int, is_multiband: bool) -> tuple[list[_Frame], int]:
        """Return the frames that there is room for, and how many of their channels to read."""
        field, options = self._field, self._options
        max_items = options.max_items // (8 if is_multiband else 4 if self._is_video else 1)
        present = range(field.stacked.readable_length("B")) if field.stacked else [*field.listed]
        items = present[: options.items or max_items]
        if len(items) < (field.length if field.stacked else len(present)):
            self._remark_on_limit(f"{len(items):,} of {field.length:,} items", "--items")
        readable = max(part.readable_length("C") for part in field.parts)
        bands = min(readable, max(4, options.max_channels // (8 if self._is_video else 1)))
        if bands < channels:
            self._remark_on_limit(f"{bands} of {channels:,} channels", "--all")
        area = max(part.length("H") * part.length("W") for part in field.parts)
        affordable = options.max_values_read // (len(items) * area * bands)
        each = min(options.max_frames, max(_MIN_FRAMES, affordable))
        return [frame for item in items for frame in islice(self._frames(item, each), each)], bands

    def _frames(self, item: int, max_frames: int) -> Iterator[_Frame]:
        context = self._options.context if self._is_video and not self._are_objects else 1
        total = self._field.frame_count(item)
        if total % context:
            name = path_text(self._field.path) or "the video"
            message = f"--context {context} does not divide the {count(total, 'frame')} of {name}"
            raise UsageError(message, "Give the number of stored frames per drawn frame.")
        if total // context > max_frames:
            self._remark_on_limit(f"the first {max_frames} frames of each", "--all")
        start = 0
        for part in self._field.parts_of(item):
            for offset in range((-start - 1) % context, part.readable_length("T"), context):
                yield _Frame(item, start + offset, part, offset)
            start += part.length("T")

    def _read(self, frames: list[_Frame], bands: int, max_values: int) -> list[TileValues]:
        side = math.isqrt(max_values // (len(frames) * max(bands, 3)))
        side = max(_MIN_TILE_SIDE, min(side, _MAX_TILE_SIDE))
        return [read_tile(frame.part, frame.item, frame.offset, side, bands) for frame in frames]

    def _form(self) -> str:
        form = form_of([part.tensor for part in self._field.parts])
        return form if self._field.stacked else f"a list of {form}"

    def _add_legend(self, panel: Panel, scale: scales.Scale, tiles: list[TileValues]) -> None:
        if scale.kind == "mask":
            labels = scales.classes_in(tiles)
            if 0 < len(labels) <= _MAX_LEGEND_ENTRIES:
                panel.legend = [(str(label), colouring.class_colour(label)) for label in labels]
            else:
                self._remarks.append(f"{len(labels):,} values")
        elif scale.kind == "heat" and any(np.isfinite(tile.low).any() for tile in tiles):
            panel.colour_bar = rounded(scale.low[0], 4), rounded(scale.high[0], 4)
        if panel.nan:
            panel.legend.append(("NaN", panel.nan_colour))
        if panel.inf:
            panel.legend.append(("Inf", sheets.INF_COLOUR))

    def _grids(
        self, panel: Panel, scale: scales.Scale, frames: list[_Frame], unpainted: list[TileValues]
    ) -> Iterator[Grid]:
        by_channel = scale.kind != "image" and any(tile.values.shape[2] > 1 for tile in unpainted)
        is_animated = self._is_video and not (by_channel or self._are_objects)
        given = self._options.columns
        columns = given or (_FRAME_COLUMNS if is_animated else _IMAGE_COLUMNS)
        grid = partial(
            Grid, columns=columns, has_given_columns=given is not None, is_animated=is_animated
        )
        paint = partial(colouring.paint, scale=scale, nan_colour=panel.nan_colour)
        unpainted.reverse()  # each is popped as it is painted, to free its memory
        if not (self._is_video or by_channel):
            captions = ((self._item_caption(frame.item, "#"), frame.item) for frame in frames)
            yield grid("", [Tile(paint(unpainted.pop().values), *each) for each in captions])
            return
        noun = "mask" if self._are_objects else "frame"
        for item, item_frames in groupby(frames, lambda frame: frame.item):
            tiles, numbers = [], self._frame_numbers(item)
            for frame in item_frames:
                values, place = unpainted.pop().values, (item, frame.number)
                caption = f"{noun} {numbers.get(frame.number, frame.number)}"
                if by_channel:
                    prefix = f"{caption}, " if self._is_video else ""
                    planes = enumerate(np.split(values, values.shape[2], 2))
                    tiles += [
                        Tile(paint(plane), f"{prefix}channel {n}", *place) for n, plane in planes
                    ]
                else:
                    tiles.append(Tile(paint(values), caption, *place))
            yield grid(self._item_caption(item, "item "), tiles)

    def _item_caption(self, item: int, prefix: str) -> str:
        texts = self.captions.of_item(item)
        if "B" in self._field.layout:
            texts.insert(0, self._options.item_name(item, self._field.length, prefix))
        return " · ".join(texts)

    def _frame_numbers(self, item: int) -> dict[int, str]:
        """Return numbers by frame index. A field may number all, or the last of each context."""
        name, numbers = self.captions.frame_numbers(item) if self._is_video else ("", [])
        total = self._field.frame_count(item)
        if not numbers or total % len(numbers):
            return {}
        step = total // len(numbers)
        if step in (1, self._options.context):
            return {(index + 1) * step - 1: number for index, number in enumerate(numbers)}
        if not self._options.is_thumbnail:
            self._remarks.append(f"{name} numbers one frame in {step}, so try --context {step}")
        return {}
