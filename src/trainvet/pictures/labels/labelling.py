"""Finding the image that each field of labels belongs to, and drawing them together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from trainvet.conventions import field_roles
from trainvet.conventions.kinds.partners import partner_of
from trainvet.core.dtypes import Array
from trainvet.core.errors import TrainvetError
from trainvet.core.tree import Path
from trainvet.pictures.colouring import LUMA_WEIGHTS, heat_colours
from trainvet.pictures.fields.batch_fields import BatchField
from trainvet.pictures.fields.image_fields import ImageField
from trainvet.pictures.labels import masks
from trainvet.pictures.labels.boxes import add_boxes
from trainvet.pictures.labels.items import NotDrawnError, Splitter
from trainvet.pictures.labels.keypoints import add_keypoints
from trainvet.pictures.labels.overlay import Overlay
from trainvet.pictures.labels.painting import paint_overlay
from trainvet.pictures.labels.scene import Scene
from trainvet.pictures.resizing import resized
from trainvet.pictures.sheets import INF_COLOUR, DrawnLabels, DrawOptions, Panel

_MIN_SIDE, _MAX_SIDE, _THUMBNAIL_SIDE = 224, 960, 280
_MIN_SHARED_SIDE = 440  # of large images, however many there are
_OBJECT_SIDE = 128  # of the tile of one object's mask
_ROW_WIDTH = 1360
_MAX_CLASSES, _MAX_THUMBNAIL_CLASSES = 80, 16  # in a legend


class Drawn(NamedTuple):
    field: BatchField
    images: ImageField
    panel: Panel


class Labelled(NamedTuple):
    used: set[Path]  # the fields that the pictures now show
    reasons: dict[Path, str]  # for those of labels that they do not


def has_coordinates(field: BatchField) -> bool:
    return field.reading.kind in ("boxes", "keypoints") or masks.holds_polygons(field)


def draw_labels(
    drawn: Sequence[Drawn], fields: Sequence[BatchField], options: DrawOptions
) -> Labelled:
    """Draw the selected boxes, keypoints and masks into the panels of their images."""
    result = Labelled(set(), {})
    images = [d for d in drawn if d.panel.kind == "image" and not d.images.is_mask]
    images = images or [d for d in drawn if d.panel.kind == "heat" and _may_be_input(d)]
    coordinates = [field for field in fields if field.is_selected and has_coordinates(field)]
    coordinates = [field for field in coordinates if all(d.field is not field for d in drawn)]
    all_masks = [d for d in drawn if d.panel.kind == "mask" or _is_soft_mask(d)]
    paths = [image.field.path for image in images]
    for number, image in enumerate(images):
        own = [f for f in coordinates if (partner_of(f.path, paths) or 0) == number]
        own_masks = [m for m in all_masks if (partner_of(m.field.path, paths) or 0) == number]
        if own or own_masks:
            _label(image, own, own_masks, fields, options, result)
    if not images:
        result.reasons.update((field.path, "there is no image to draw on") for field in coordinates)
    return result


def _is_soft_mask(drawn: Drawn) -> bool:
    is_grey = drawn.panel.kind == "image" and drawn.images.parts[0].length("C") == 1
    is_float = drawn.images.tensor.element.kind == "float"
    return is_grey and is_float and drawn.field.reading.kind == "class-mask"


def _may_be_input(drawn: Drawn) -> bool:
    return not (drawn.images.is_mask or drawn.field.words & field_roles.TARGET)


def _label(
    image: Drawn,
    coordinates: list[BatchField],
    own_masks: list[Drawn],
    fields: Sequence[BatchField],
    options: DrawOptions,
    result: Labelled,
) -> None:
    panel, layout = image.panel, image.images.layout
    frames = max(image.images.frame_count(t.item) for t in panel.all_tiles) if "T" in layout else 0
    splitter = Splitter(fields, image.images.length if "B" in layout else None, frames)
    scene = Scene({}, splitter, options)
    for tile in panel.all_tiles:
        part = image.images.parts_of(tile.item)[0]
        size = part.length("W"), part.length("H")
        scene.overlays[splitter.key(tile.item, tile.frame)] = Overlay(tile.pixels, size, size)
    has_boxes = any(field.reading.kind == "boxes" for field in coordinates)

    def attempt(path: Path, add: Callable[[], DrawnLabels | None]) -> bool:
        try:
            with np.errstate(all="ignore"):  # coordinates may be infinite
                labels = add()
        except (NotDrawnError, TrainvetError) as error:
            if isinstance(error, TrainvetError) and error.is_fatal:
                raise
            result.reasons[path] = getattr(error, "message", str(error))
            return False
        if labels:
            panel.labels.append(labels)
            scene.used.add(path)
        return labels is not None

    # Padding comes first, since normalised coordinates refer to the rest.
    for mask in own_masks:
        attempt(mask.field.path, partial(masks.add_padding, mask.images, scene, has_boxes))
    _apply_stated_sizes(scene)
    for field in coordinates:
        add = {"boxes": add_boxes, "keypoints": add_keypoints}.get(field.reading.kind or "")
        attempt(field.path, partial(add or masks.add_polygons, field, scene))
    for mask in _class_masks(own_masks, scene):
        if attempt(mask.field.path, partial(masks.add_masks, mask.images, scene)):
            break  # a second would hide it
        mask.panel.remarks.append(f"not laid over {panel.name}: {result.reasons[mask.field.path]}")
    if panel.kind == "heat" and any(labels.kind == "masks" for labels in panel.labels):
        _to_grey(panel)
    if panel.labels:
        _paint(panel, scene, own_masks)
    result.used.update(scene.used)


def _class_masks(own_masks: list[Drawn], scene: Scene) -> Iterator[Drawn]:
    for mask in own_masks:
        is_other = mask.field.words & field_roles.NOT_CLASS_MASK
        if mask.field.path not in scene.used and (mask.images.stated_kind or not is_other):
            yield mask


def _apply_stated_sizes(scene: Scene) -> None:
    """Let normalised boxes span the padding where `size` says so, as transformers may."""
    counts = dict.fromkeys(scene.overlays, 2)
    for field in scene.splitter.fields:
        if field.path[-1:] == ("size",) and (sizes := scene.splitter.per_row(field, counts)):
            for item, overlay in scene.overlays.items():
                overlay.is_unit_padded = tuple(sizes[item][::-1]) == overlay.size


def _to_grey(panel: Panel) -> None:
    """Repaint a heat map in grey, so that the colours of classes show over it."""
    darkest, brightest = heat_colours(np.array([0, 1])) @ LUMA_WEIGHTS
    for tile in panel.all_tiles:
        is_marked = [(tile.pixels == mark).all(-1) for mark in (panel.nan_colour, INF_COLOUR)]
        grey = 255 * (tile.pixels @ LUMA_WEIGHTS - darkest) / (brightest - darkest)
        grey = np.rint(grey).clip(0, 255).astype(np.uint8)
        tile.pixels = np.where(np.any(is_marked, 0)[..., None], tile.pixels, grey[..., None])
    panel.colour_bar = None
    panel.remarks.append("from black to white")


def _paint(panel: Panel, scene: Scene, own_masks: list[Drawn]) -> None:
    longest = max(max(tile.shape[:2]) for tile in panel.arrays)
    side = _display_side(longest, panel.tiles, scene.options)
    for tile in panel.all_tiles:
        overlay = scene.overlays[scene.splitter.key(tile.item, tile.frame)]
        overlay = replace(overlay, image=_scaled(tile.pixels, side / longest, panel))
        own_side = max(side // 2, round(max(tile.pixels.shape[:2]) * side / longest))
        tile.pixels = paint_overlay(overlay, overlay.viewport(own_side), panel)
        tile.drawing = overlay
        tile.caption = " · ".join(filter(None, [tile.caption, *overlay.notes]))
    panel.shrink = max(1, max(max(overlay.size) for overlay in scene.overlays.values()) / side)
    classes = [entry for _, entry in sorted(scene.legend.items())]
    if len(classes) > (_MAX_THUMBNAIL_CLASSES if scene.options.is_thumbnail else _MAX_CLASSES):
        panel.remarks.append(f"{len(classes):,} classes")
        classes = []
    panel.legend = [*classes, *list(scene.keys.items())[:_MAX_CLASSES], *panel.legend]
    columns = max(1, _ROW_WIDTH // max(tile.shape[1] for tile in panel.arrays))
    _set_columns(panel, columns)
    padding = [labels.path for labels in panel.labels if labels.kind == "padding"]
    for _, images, mask_panel in own_masks:
        is_alike = len(mask_panel.grids) == len(panel.grids) and mask_panel.tiles == panel.tiles
        is_minor = images.has_mask_per_object or mask_panel.path in padding
        if is_alike and not is_minor:  # so that they line up
            _fit(mask_panel, side)
            _set_columns(mask_panel, columns)
        elif mask_panel.path in scene.used:
            _fit(mask_panel, _OBJECT_SIDE)
            mask_panel.is_minor = True
            if images.has_mask_per_object:
                _join_grids(mask_panel)


def _join_grids(panel: Panel) -> None:
    """Put all masks in one grid, since one for each image would be nearly empty."""
    for grid in panel.grids:
        first = grid.tiles[0]
        first.caption = " · ".join(filter(None, (grid.title, first.caption)))
    panel.grids = [replace(panel.grids[0], title="", tiles=panel.all_tiles)]


def _display_side(longest: int, tiles: int, options: DrawOptions) -> int:
    """Return the longer side of a tile. Small images grow by a whole factor, to stay sharp."""
    if longest < _MIN_SIDE:
        return longest * math.ceil(_MIN_SIDE / longest)
    if options.is_thumbnail:
        return min(longest, _THUMBNAIL_SIDE)
    return min(longest, _MAX_SIDE, max(_MIN_SHARED_SIDE, _ROW_WIDTH // (options.columns or tiles)))


def _set_columns(panel: Panel, columns: int) -> None:
    for grid in panel.grids:
        if not grid.has_given_columns:
            grid.columns = min(grid.columns, columns)


def _scaled(pixels: Array, factor: float, panel: Panel) -> Array:
    """Shrink a tile. One that is to be enlarged stays as it is until it is shown."""
    height, width = (max(1, round(length * factor)) for length in pixels.shape[:2])
    return resized(pixels, (width, height), panel) if factor < 1 else pixels


def _fit(panel: Panel, side: int) -> None:
    longest = max(max(tile.shape[:2]) for tile in panel.arrays)
    panel.min_side = min(side, longest * max(1, side // longest))
    if longest > side:
        for tile in panel.all_tiles:
            tile.pixels = _scaled(tile.pixels, side / longest, panel)
        panel.shrink *= longest / side
