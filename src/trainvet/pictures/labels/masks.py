"""Laying masks over their images: a map of classes, a mask for each object, or polygons."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from trainvet.conventions import field_roles
from trainvet.conventions.name_words import vocabulary
from trainvet.core.dtypes import Array
from trainvet.core.text import count
from trainvet.pictures.colouring import IGNORED_CLASS, class_colour, object_colour
from trainvet.pictures.fields.batch_fields import BatchField, shape_of
from trainvet.pictures.fields.image_fields import ImageField, ImageTensor
from trainvet.pictures.fields.kinds import numbers
from trainvet.pictures.labels.items import NotDrawnError
from trainvet.pictures.labels.overlay import Outline, Overlay, Regions
from trainvet.pictures.labels.scene import Scene
from trainvet.pictures.scales import IGNORED_LABELS
from trainvet.pictures.sheets import PADDING_COLOUR, Colour, DrawnLabels
from trainvet.pictures.tile_values import read_tile

_MAX_PLANES, _MAX_LISTED = 200, 10_000  # of one image, and of one item
_MAX_SIDE = 1024
_MAX_STRETCH = 1.03  # between the two sides of a mask that is smaller than its image
_POLYGONS = vocabulary("segmentation polygon polygons")
_PADDING = field_roles.PADDING_MASK | {"pixel"}


class _Plane(NamedTuple):
    """One map of classes, or the mask of one object."""

    part: ImageTensor
    item: int
    frame: int
    channel: int

    @property
    def size(self) -> tuple[int, int]:
        return self.part.length("W"), self.part.length("H")

    def read(self, max_side: int) -> Array:
        tile = read_tile(self.part, self.item, self.frame, max_side, 1, self.channel)
        values = np.asarray(np.nan_to_num(tile.values[..., 0], posinf=0, neginf=0))
        return values if tile.is_integer else (values > values.max() / 2).astype(np.uint8)  # soft


def _planes_of(mask: ImageField, items: Iterable[int]) -> list[_Plane]:
    planes = (
        _Plane(part, item, frame, channel)
        for item in items
        for part in mask.parts_of(item)
        for frame in range(part.readable_length("T"))
        for channel in range(part.readable_length("C"))
    )
    return list(islice(planes, _MAX_LISTED))


def _planes_by_image(mask: ImageField, scene: Scene) -> dict[int, list[_Plane]]:
    splitter, stacked = scene.splitter, mask.stacked
    present = range(stacked.readable_length("B")) if stacked else mask.listed
    items = {splitter.item_of(key) for key in scene.overlays}
    if splitter.size is None:  # then the first axis counts objects or frames
        by_item = {0: _planes_of(mask, present)}
    elif mask.length == splitter.size:
        by_item = {item: _planes_of(mask, [item]) for item in items if item in present}
    elif found := splitter.index_for(mask.length):
        rows = {item: np.flatnonzero(found[1] == item).tolist() for item in items}
        by_item = {n: _planes_of(mask, [row for row in rows[n] if row in present]) for n in items}
    else:
        sizes = count(mask.length, "item"), count(splitter.size, "image")
        raise NotDrawnError("it has {} for {}".format(*sizes))
    if splitter.frames:
        by_item = {
            splitter.key(item, frame): planes
            for item, listed in by_item.items()
            for frame, planes in enumerate(_by_frame(listed, splitter.frames))
        }
    return {key: by_item[key] for key in sorted(scene.overlays) if by_item.get(key)}


def _by_frame(planes: list[_Plane], frames: int) -> list[list[_Plane]]:
    each, rest = divmod(len(planes), frames)
    if rest or not each:
        raise NotDrawnError(f"it does not have a mask for each of {frames} frames")
    part = planes[0].part
    if part.length("C") == frames != part.length("T"):  # the objects come before the frames
        return [planes[frame::frames] for frame in range(frames)]
    return [planes[frame * each : (frame + 1) * each] for frame in range(frames)]


def add_padding(mask: ImageField, scene: Scene, has_boxes: bool) -> DrawnLabels | None:
    """Mark the padding, if the mask is one that sets each image's top left part apart."""
    is_named = bool(mask.words & _PADDING)
    if not (is_named or (has_boxes and mask.words == {"mask"} and mask.tensor.dtype == "bool")):
        return None
    sizes = {}
    for item, planes in _planes_by_image(mask, scene).items():
        if len(planes) != 1 or planes[0].size != scene.overlays[item].size:
            return None
        plane = planes[0].read(max(planes[0].size))
        is_image = plane == plane[0, 0]  # DETR's mask is true on padding, and transformers' false
        width, height = int(is_image[0].sum()), int(is_image[:, 0].sum())
        if not is_image[:height, :width].all() or is_image.sum() != width * height:
            return None
        sizes[item] = width, height
    for item, size in sizes.items():
        scene.overlays[item].unpadded = size
    padded = sum(size != scene.overlays[item].size for item, size in sizes.items())
    if padded:
        scene.keys["padding (hatched)"] = PADDING_COLOUR
    return DrawnLabels(mask.path, "padding", padded, f"padding in {count(padded, 'image')}")


def _extent(size: tuple[int, int], overlay: Overlay) -> tuple[int, int]:
    """Return the part of the image that a mask of this width and height covers."""
    if size in (overlay.size, overlay.unpadded):
        return size
    ratios = sorted(image / mask for image, mask in zip(overlay.size, size, strict=True))
    if ratios[1] > _MAX_STRETCH * ratios[0]:
        sizes = ("{1}×{0}".format(*each) for each in (size, overlay.size))
        raise NotDrawnError("it is {}, and its image is {}".format(*sizes))
    return overlay.size


def add_masks(mask: ImageField, scene: Scene) -> DrawnLabels:
    planes = {key: _without_copies(found) for key, found in _planes_by_image(mask, scene).items()}
    extents = {key: _extent(found[0].size, scene.overlays[key]) for key, found in planes.items()}
    counts = {key: len(found) for key, found in planes.items()}
    most = max(counts.values(), default=0)
    side = min(_MAX_SIDE, max(max(overlay.image.shape) for overlay in scene.overlays.values()))
    # A single plane is the mask of the only object, if there is a box and a class for that.
    has_one_box_each = all(len(scene.overlays[key].boxes) == 1 for key in planes)
    is_named = has_one_box_each and "masks" in mask.words
    is_stack = most > 1 or is_named or (mask.has_mask_per_object and "labels" in mask.words)
    add = _add_stacks if is_stack else _add_maps
    drawn, text = add(mask, planes, side, scene)
    for key, extent in extents.items():
        if regions := scene.overlays[key].regions:
            scene.overlays[key].regions = regions._replace(extent=extent)
    details = [f"{text} laid over"]
    if any(planes[key][0].size != extent for key, extent in extents.items()):
        details.append("scaled to the size of the images")
    if most > _MAX_PLANES:
        details.append(f"the first {_MAX_PLANES} of each image")
    return DrawnLabels(mask.path, "masks", drawn, ", ".join(details))


def _without_copies(planes: list[_Plane]) -> list[_Plane]:
    """Return one plane in place of three equal ones, as a grey file opened as RGB has."""
    if len(planes) != 3 or planes[-1].channel != 2:
        return planes
    first, *others = (plane.read(_MAX_SIDE) for plane in planes)
    return planes[:1] if first.any() and all((first == other).all() for other in others) else planes


def _add_maps(
    mask: ImageField, planes: dict[int, list[_Plane]], side: int, scene: Scene
) -> tuple[int, str]:
    maps = {key: found[0].read(side) for key, found in planes.items()}
    # If nothing else is set, 255 is the white of a binary mask and not an ignored pixel.
    is_binary = all(np.isin(values, (0, 255)).all() for values in maps.values())
    # YOLO, which has a batch index for its boxes, numbers the objects of an image in one mask.
    is_yolo = any(field.name == "batch_idx" for field in scene.splitter.fields)
    has_objects = is_yolo or bool(mask.words & {"instance", "instances"})
    for key, values in maps.items():
        overlay = scene.overlays[key]
        labels, inverse = np.unique(values, return_inverse=True)
        colours, numbers = [(0, 0, 0)], []
        for label in map(int, labels):
            if label in IGNORED_LABELS and not is_binary:
                scene.keys[f"ignored ({label}, hatched)"] = IGNORED_CLASS
                numbers.append(-1)
                continue
            numbers.append(len(colours) if label else 0)
            if is_binary and label:
                colours.append(scene.keys.setdefault(str(label), object_colour(1)))
            elif is_yolo and 0 < label <= len(overlay.boxes):
                colours.append(overlay.boxes[label - 1].colour)
            elif label:
                colours.append(class_colour(label) if has_objects else scene.style_of(label)[1])
        numbered = np.array(numbers, np.int32)[inverse.reshape(values.shape)]
        overlay.regions = Regions(numbered, np.array(colours))
    return len(maps), "objects" if has_objects else "classes"


def _add_stacks(
    mask: ImageField, planes: dict[int, list[_Plane]], side: int, scene: Scene
) -> tuple[int, str]:
    counts = {key: len(found) for key, found in planes.items()}
    classes = scene.splitter.classes_for(mask.source, counts)
    has_boxes = any(overlay.boxes for overlay in scene.overlays.values())
    are_channels = "C" in mask.layout and not (mask.source.depth or has_boxes)

    def colour_of(key: int, number: int) -> Colour:
        if classes:
            return scene.style_of(classes[1][key][number])[1]
        if len(boxes := scene.overlays[key].boxes) == counts[key]:
            return boxes[number].colour
        colour = object_colour(number + 1)
        return scene.keys.setdefault(f"channel {number}", colour) if are_channels else colour

    drawn = 0
    for key, found in planes.items():
        if len({plane.size for plane in found}) > 1:
            raise NotDrawnError("the masks of one image differ in size")
        values = (plane.read(side) for plane in found[:_MAX_PLANES])
        regions = scene.overlays[key].regions = _flattened(values, partial(colour_of, key))
        drawn += len(regions.colours) - 1
    if classes:
        scene.used.add(classes[0].path)
    return drawn, f"{drawn:,}"


def _flattened(masks: Iterator[Array], colour_of: Callable[[int], Colour]) -> Regions:
    """Return one map of binary masks. Where they overlap, the smallest is on top."""
    first = next(masks)
    numbers, areas = np.zeros(first.shape, np.int16), np.full(first.shape, first.size + 1)
    colours = [(0, 0, 0)]
    for number, values in enumerate(chain([first], masks)):
        is_set = values > 0
        if area := int(is_set.sum()):  # an empty one is padding
            is_on_top = is_set & (areas > area)
            numbers[is_on_top], areas[is_on_top] = len(colours), area
            colours.append(colour_of(number))
    return Regions(numbers, np.array(colours))


def holds_polygons(field: BatchField) -> bool:
    shape = shape_of(field.first)
    is_outline = len(shape) == 1 and shape[0] >= 6 and not shape[0] % 2
    return bool(field.words & _POLYGONS) and field.depth > 0 and is_outline


def add_polygons(field: BatchField, scene: Scene) -> DrawnLabels:
    """Add COCO's polygons: a list for each object, each as x, y, x, y and so on."""
    if scene.splitter.frames:
        raise NotDrawnError("polygons are not drawn on videos")
    is_batch, drawn = scene.splitter.size is not None, 0
    classes = next(scene.splitter.beside(field, field_roles.LABEL), None)
    for indices, node in field.members.items():
        overlay = scene.overlays.get(indices[0] if is_batch else 0)
        values = numbers(node)
        if overlay is None or values is None or values.size < 6 or values.size % 2:
            continue
        label = classes.members.get(indices[:-1]) if classes else None
        colour = object_colour(indices[max(len(indices) - 2, 0)] + 1)
        if isinstance(label, int | str):
            colour = scene.style_of(label)[1]
        overlay.outlines.append(Outline(np.nan_to_num(values).reshape(-1, 2), colour, True))
        drawn += 1
    return DrawnLabels(field.path, "polygons", drawn, count(drawn, "polygon"))
