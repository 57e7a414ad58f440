"""Panels of `view` as blocks of a page."""

from __future__ import annotations

import base64
import io
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from trainvet.contents.preview import Preview
from trainvet.core.errors import TrainvetError
from trainvet.core.tree import Node

if TYPE_CHECKING:
    from trainvet.pictures.sheets import Panel, Tile


@dataclass(slots=True)
class Pictures:
    kind: ClassVar[str] = "pictures"
    panels: Sequence[Panel]
    keys: list[Hashable] = field(default_factory=list)  # by which findings name each panel
    titles: Sequence[str] = ()  # in place of the panels' names
    is_gallery: bool = False  # small panels, side by side
    id: str = ""

    @staticmethod
    def source(tile: Tile) -> str:
        from PIL import Image

        data = io.BytesIO()
        Image.fromarray(tile.pixels).save(data, "PNG", compress_level=3)
        return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()

    @staticmethod
    def zoom(panel: Panel) -> int:
        from trainvet.pictures.canvas import zoom_of

        return zoom_of([tile for grid in panel.grids for tile in grid.tiles])

    @staticmethod
    def heat_stops() -> str:
        from trainvet.pictures.colouring import HEAT

        return ",".join(f"#{colour}" for colour in HEAT)


def thumbnails(root: Node, *, is_batch: bool) -> list[Panel]:
    from trainvet.pictures.drawing import sheet_of
    from trainvet.pictures.sheets import DrawOptions

    small = DrawOptions(
        most_values=1_500_000, most_frames=10, most_items=8, most_channels=8, is_brief=True
    )
    return sheet_of(root, "", small, is_batch=is_batch).panels


def previews(preview: Preview | None, *, is_batch: bool = False) -> list[Pictures]:
    try:
        panels = thumbnails(preview.tree(), is_batch=is_batch) if preview else []
    except TrainvetError:  # the file has gone since, and the report stands without pictures
        return []
    return [Pictures(panels)] if panels else []
