"""Reading a field of keypoints into the overlays of its images."""

import numpy as np

from trainvet.conventions.name_words import vocabulary
from trainvet.core.dtypes import Array
from trainvet.pictures.colouring import object_colour
from trainvet.pictures.fields.batch_fields import BatchField
from trainvet.pictures.labels.items import NotDrawnError
from trainvet.pictures.labels.overlay import Outline, Overlay, Point
from trainvet.pictures.labels.scene import Scene
from trainvet.pictures.sheets import Colour, DrawnLabels

_MAX_POINTS = 2000  # on one image
_MIN_NORMALISED, _MAX_NORMALISED = -0.2, 1.5  # a point may lie outside its image
_VISIBILITY = vocabulary("vis visible visibility")
# COCO's person: the nose, and then the left and right eye, ear, shoulder, elbow, wrist, hip, knee
# and ankle. A colour for each side shows a flip that forgot to exchange them.
_PERSON = 17
_LEFT_LIMBS = ((0, 1), (1, 3), (5, 7), (7, 9), (5, 11), (11, 13), (13, 15))
_LIMBS = (*_LEFT_LIMBS, *((a and a + 1, b + 1) for a, b in _LEFT_LIMBS), (5, 6), (11, 12))
_LEFT, _RIGHT, _MIDDLE = (70, 230, 110), (255, 150, 40), (240, 240, 240)


def add_keypoints(field: BatchField, scene: Scene) -> DrawnLabels:
    split = scene.splitter.split(field)
    objects = {
        item: [one for array in split.by_item.get(item, []) for one in _objects(array)]
        for item in scene.overlays
    }
    if not any(objects.values()):
        return DrawnLabels(field.path, "keypoints", 0, "none")
    if split.index_field:
        scene.used.add(split.index_field.path)
    _join_visibility(field, objects, scene)
    every = [one for listed in objects.values() for one in listed]
    if len({one.shape[1] for one in every}) > 1:
        raise NotDrawnError("only some of its points have a visibility")
    points = np.concatenate(every)
    flags = _Flags(points)
    xy = points[flags.is_labelled(points), :2]
    is_normalised = bool(xy.size) and abs(xy).max() <= _MAX_NORMALISED and bool((xy % 1).any())
    is_centred = is_normalised and xy.min() < _MIN_NORMALISED
    for item, overlay in scene.overlays.items():
        for one in objects[item]:
            places = (one[:, :2] + 1) / 2 if is_centred else one[:, :2]
            places = places * overlay.unit if is_normalised else places
            places = np.nan_to_num(places).clip(-1e9, 1e9)
            _add_object(overlay, places, flags.is_labelled(one), flags.is_visible(one))
    unit = "in -1..1" if is_centred else "in 0..1" if is_normalised else "in pixels"
    details = [f"{flags.columns} {unit}"]
    if any(len(one) == _PERSON for one in every):
        details.append("joined as COCO's person")
        scene.keys |= {"left": _LEFT, "right": _RIGHT}
    if hidden := int((flags.is_labelled(points) & ~flags.is_visible(points)).sum()):
        details.append(f"{hidden:,} hidden (rings)")
    if unlabelled := len(points) - len(xy):
        details.append(f"{unlabelled:,} not labelled")
    if any(len(overlay.points) >= _MAX_POINTS for overlay in scene.overlays.values()):
        details.append(f"the first {_MAX_POINTS:,} of each image")
    return DrawnLabels(field.path, "keypoints", len(xy), ", ".join(details))


def _objects(array: Array) -> list[Array]:
    """Return the points of each object, as rows of x, y and perhaps a third number."""
    if not array.size:
        return []
    width = array.shape[-1] if array.ndim and array.dtype != object else 0
    if width in (2, 3):
        return list(array.reshape(-1, *(array.shape[-2:-1] or (1,)), width).astype(float))
    has_flags = width % 3 == 0 and width and np.isin(array[..., 2::3], (0, 1, 2)).all()
    if not (has_flags or (width and width % 2 == 0)):
        raise NotDrawnError("a keypoint should be x and y, and perhaps its visibility")
    columns = 3 if has_flags else 2
    return list(array.reshape(-1, width // columns, columns).astype(float))


def _join_visibility(field: BatchField, objects: dict[int, list[Array]], scene: Scene) -> None:
    """Add a third column from a field such as `keypoints_visible`."""
    counts = {item: sum(map(len, listed)) for item, listed in objects.items()}
    for other in scene.splitter.beside(field, _VISIBILITY):
        found = scene.splitter.per_row(other, counts)
        if found and all(flags.dtype != object for flags in found.values()):
            scene.used.add(other.path)
            for item, listed in objects.items():
                ends = np.cumsum([len(one) for one in listed])
                for n, (one, end) in enumerate(zip(listed, ends, strict=True)):
                    listed[n] = np.column_stack([one[:, :2], found[item][end - len(one) : end]])
            return


class _Flags:
    """What the third column means: COCO's 0, 1 and 2, a flag, a score, or else a depth."""

    def __init__(self, points: Array) -> None:
        third = np.nan_to_num(points[:, 2:])
        is_coco = bool(np.isin(third, (0, 1, 2)).all() and (third == 2).any())
        is_score = bool(third.size and third.min() >= 0 and 0 < third.max() <= 1)
        self._visible_from = 2 if is_coco else 0.5 if is_score else None
        self.columns = "x, y and visibility" if self._visible_from else "x and y"

    def is_labelled(self, points: Array) -> Array:
        x, y = points[:, 0], points[:, 1]
        is_filler = (x == y) & np.isin(x, (0, -1))
        if self._visible_from:  # with a flag of 0 or 1, a hidden point still has its place
            is_filler = (points[:, 2] == 0) & (is_filler | (self._visible_from == 2))
        labelled: Array = np.isfinite(points[:, :2]).all(axis=1) & ~is_filler
        return labelled

    def is_visible(self, points: Array) -> Array:
        if self._visible_from is None:
            return np.ones(len(points), bool)
        return points[:, 2] >= self._visible_from


def _add_object(overlay: Overlay, places: Array, is_labelled: Array, is_visible: Array) -> None:
    is_person = len(places) == _PERSON
    for n in np.flatnonzero(is_labelled)[: _MAX_POINTS - len(overlay.points)].tolist():
        colour = _side_colour(n) if is_person else object_colour(n + 1)
        name = "" if is_person or len(places) == 1 else str(n)
        x, y = places[n].tolist()
        overlay.points.append(Point(x, y, colour, bool(is_visible[n]), name))
    for a, b in _LIMBS if is_person and len(overlay.points) < _MAX_POINTS else ():
        if is_labelled[a] and is_labelled[b]:
            colour = _side_colour(b) if not a or a % 2 == b % 2 else _MIDDLE
            overlay.outlines.append(Outline(places[[a, b]], colour))


def _side_colour(number: int) -> Colour:
    return _LEFT if number % 2 else _RIGHT if number else _MIDDLE
