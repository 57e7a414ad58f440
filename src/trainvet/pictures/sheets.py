"""What is drawn of one batch, in a form that a terminal, an image file and a page can all show.

A Sheet has a Panel for each field. A panel has Grids of Tiles, and a tile is one captioned image.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from trainvet.conventions.field_roles import ANY_ITEM, name_of
from trainvet.core.dtypes import Array
from trainvet.core.paths import Globs, path_json, path_text
from trainvet.core.text import listing, rounded
from trainvet.core.tree import Path

if TYPE_CHECKING:
    from trainvet.conventions.box_formats import BoxFault, BoxFormat
    from trainvet.conventions.field_facts import Reading
    from trainvet.conventions.kinds.stated import StatedKind

Colour = tuple[int, int, int]
NAN_COLOUR, INF_COLOUR = (255, 0, 255), (0, 255, 255)
NO_DATA_COLOUR = (190, 190, 190)  # for NaN in a map that is mostly NaN
FAULT_COLOUR, PADDING_COLOUR = (255, 24, 24), (128, 132, 140)
# Viridis, at even steps.
_VIRIDIS = "440154 48186a 472d7b 424086 3b528b 33638d 2c728e 26828e 21918c "
HEAT = (_VIRIDIS + "1fa088 28ae80 3fbc73 5ec962 84d44b addc30 d8e219 fde725").split()
_MIN_ZOOMED_SIDE = 112


def plain_path(path: Path) -> Path:
    return tuple(key for key in path if key != ANY_ITEM)


@dataclass(frozen=True, slots=True, kw_only=True)
class DrawOptions:
    only: Globs | None = None
    layout: str | None = None
    range: tuple[float, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    raw: bool = False
    context: int = 1
    columns: int | None = None
    items: int | None = None
    kinds: tuple[StatedKind, ...] = ()
    # What `audit` has learnt from all samples, by the `plain_path` of each field.
    readings: Mapping[Path, Reading] = field(default_factory=dict)
    box_formats: Mapping[Path, BoxFormat] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()  # by number, with "" in any gap
    sample_rate: float | None = None
    dataset_sample_rate: float | None = None  # for a batch that has none of its own
    batch: int = 0  # its number in the loader, and that of its first item
    first_item: int = 0
    samples: tuple[object, ...] = ()  # the dataset index of each item, if that is known
    max_values: int = 16_000_000  # of all tiles together, which are shrunk to fit
    max_fields: int = 12
    max_items: int = 32
    max_frames: int = 100
    max_values_read: int = 30_000_000  # values of one field's frames, which take about a second
    max_channels: int = 32
    is_sample: bool = False  # known to be one sample, so that no axis counts items
    is_thumbnail: bool = False  # for another command's page, where no option of `view` applies

    def with_option(self, remark: str, option: str) -> str:
        return remark if self.is_thumbnail else f"{remark} ({option})"

    def item_name(self, item: int, items: int, prefix: str) -> str:
        if len(self.samples) == items:
            return f"sample {self.samples[item]}"
        return f"{prefix}{self.first_item + item}"


@dataclass(slots=True)
class Tile:
    pixels: Array  # RGB
    caption: str
    item: int = 0
    frame: int = 0
    # The Overlay or Plot that the pixels were painted from, for a terminal to paint more coarsely.
    drawing: object = None


@dataclass(slots=True)
class Grid:
    """The items of a batch, or the frames or channels of one item."""

    title: str
    tiles: list[Tile]
    columns: int
    has_given_columns: bool = False  # whether the user chose the columns
    is_animated: bool = False  # whether the tiles are frames, which a GIF shows in turn


class FaultyBox(NamedTuple):
    item: str  # such as "item 3", or "" in a single sample
    fault: BoxFault
    text: str  # with its stored values


class DrawnLabels(NamedTuple):
    """A field that is drawn over a panel's images, and how it was read."""

    path: Path
    kind: str  # boxes, keypoints, masks, polygons or padding
    drawn: int
    text: str
    format: str | None = None  # of boxes
    evidence: str | None = None  # for that format
    faults: tuple[FaultyBox, ...] = ()

    @property
    def faulty(self) -> int:
        return len(self.faults)

    @property
    def caption(self) -> str:
        name = name_of(self.path)
        return f"{name or f'field {path_text(self.path)}'}: {self.text}"

    def to_dict(self) -> dict[str, Any]:
        names = ("kind", "drawn", "format", "evidence", "faulty", "caption")
        return {"path": path_json(self.path), **{name: getattr(self, name) for name in names}}


@dataclass(slots=True)
class Panel:
    """One field. `path`, `layout`, `range`, `kind` and `tiles` are public."""

    path: Path
    layout: str
    range: str
    kind: str  # image, mask, heat or audio
    items: int
    form: str = field(repr=False)  # such as "float32 4×3×32×32"
    tiles: int = 0
    batch: int = 0
    nan: int = 0
    inf: int = 0
    nan_colour: Colour = field(default=NAN_COLOUR, repr=False)
    is_scale_given: bool = field(default=False, repr=False)
    shrink: float = field(default=1, repr=False)  # the factor by which the tiles were reduced
    is_sampled: bool = field(default=False, repr=False)  # whether that left pixels unread
    min_side: int = field(default=_MIN_ZOOMED_SIDE, repr=False)  # at which tiles are shown
    is_minor: bool = field(default=False, repr=False)  # it repeats what lies over the images
    labels: list[DrawnLabels] = field(default_factory=list, repr=False)
    remarks: list[str] = field(default_factory=list, repr=False)
    grids: list[Grid] = field(default_factory=list, repr=False)
    legend: list[tuple[str, Colour]] = field(default_factory=list, repr=False)
    colour_bar: tuple[str, str] | None = field(default=None, repr=False)  # its two ends

    @property
    def name(self) -> str:
        return path_text(self.path) or "(the whole)"

    @property
    def all_tiles(self) -> list[Tile]:
        return [tile for grid in self.grids for tile in grid.tiles]

    @property
    def arrays(self) -> list[Array]:
        return [tile.pixels for tile in self.all_tiles]

    @property
    def zoom(self) -> int:
        """The zoom for small tiles. It is an integer, so that pixels stay sharp squares."""
        longest: int = max(max(tile.shape[:2]) for tile in self.arrays)
        return math.ceil(self.min_side / longest)

    @property
    def caption(self) -> str:
        is_heat_map = self.kind == "heat" and self.colour_bar
        colours = f"a heat map of {self.range}" if is_heat_map else self.range
        parts = [f"{self.form}, read as {self.layout}, {colours}"]
        if marked := [f"{n:,} {what}" for n, what in ((self.nan, "NaN"), (self.inf, "Inf")) if n]:
            parts.append(f"{' and '.join(marked)} marked")
        parts += self.remarks
        if self.shrink > 1.05:
            factor = rounded(self.shrink, 2) if self.shrink < 10 else round(self.shrink)
            sampled = f"one pixel in {factor}×{factor} read"
            parts.append(sampled if self.is_sampled else f"shrunk {factor}×")
        return "; ".join([*parts, *(labels.caption for labels in self.labels)])

    def to_dict(self) -> dict[str, Any]:
        names = ("layout", "range", "kind", "tiles", "batch", "nan", "inf", "caption")
        fields = {"path": path_json(self.path), **{name: getattr(self, name) for name in names}}
        return fields | {"labels": [labels.to_dict() for labels in self.labels]}


class LeftOut(NamedTuple):
    """A field that a sheet does not show."""

    path: Path
    reason: str
    is_drawable: bool = False  # it holds pictures, but had no room or could not be read

    def to_dict(self) -> dict[str, Any]:
        return {"path": path_json(self.path), "reason": self.reason}


def left_out_text(fields: list[LeftOut]) -> str:
    """Name the fields, with each reason once."""
    by_reason: dict[str, list[str]] = {}
    for path, reason, _ in fields:
        name = path_text(path)
        by_reason.setdefault(reason, []).append(f"field {name}" if name.isdecimal() else name)
    return "; ".join(f"{listing(names, 8)}: {reason}" for reason, names in by_reason.items())


@dataclass(slots=True)
class Sheet:
    title: str
    panels: list[Panel]
    left_out: list[LeftOut] = field(default_factory=list)
    item_range: str = ""  # in a loader, such as "items 8 to 15 of 100"
