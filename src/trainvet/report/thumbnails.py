"""Small pictures for the pages of commands other than `view`. Drawing them imports NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.core.errors import TrainvetError
from trainvet.report.blocks import Pictures

if TYPE_CHECKING:
    from trainvet.contents.preview import Preview
    from trainvet.core.tree import Node
    from trainvet.pictures.sheets import Panel


def thumbnails(root: Node, *, is_batch: bool) -> list[Panel]:
    from trainvet.pictures.drawing import make_sheet
    from trainvet.pictures.sheets import DrawOptions

    small = DrawOptions(
        max_values=1_500_000, max_frames=10, max_items=8, max_channels=8, is_thumbnail=True
    )
    return make_sheet(root, "", small, is_batch=is_batch).panels


def previews(preview: Preview | None, *, is_batch: bool = False) -> Iterator[Pictures]:
    try:
        panels = thumbnails(preview.tree(), is_batch=is_batch) if preview else []
    except TrainvetError:  # the file has since been deleted; the report works without pictures
        return
    yield Pictures(panels)
