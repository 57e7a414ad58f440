"""Reading a field of boxes into the overlays of its images."""

import numpy as np

from trainvet.conventions.box_formats import (
    BoxFault,
    BoxFormat,
    fault_of,
    guess_format,
    has_class_column,
    is_padding,
    layouts_for,
)
from trainvet.conventions.field_facts import Evidence
from trainvet.conventions.field_roles import name_of
from trainvet.core.dtypes import Array
from trainvet.core.text import count, rounded
from trainvet.pictures.colouring import object_colour
from trainvet.pictures.fields.batch_fields import BatchField
from trainvet.pictures.labels.items import NotDrawnError
from trainvet.pictures.labels.overlay import Box
from trainvet.pictures.labels.scene import EVIDENCE_TEXT, Scene
from trainvet.pictures.sheets import FAULT_COLOUR, DrawnLabels, FaultyBox, plain_path

_MAX_BOXES = 1000  # on one image
_FAR = 1e9  # pixels
_FAULT_WORDS: dict[BoxFault, tuple[str, str]] = {  # for its tag, and for a sentence
    "swapped": ("swapped corners", "has swapped corners"),
    "no area": ("no area", "has no area"),
    "outside": ("outside", "lies outside the image"),
    "sticks out": ("sticks out", "reaches outside the image"),
}
_SCORES = frozenset({"score", "scores", "conf", "confidence"})
_Sized = list[tuple[Array, tuple[int, int] | None]]


def add_boxes(field: BatchField, scene: Scene) -> DrawnLabels:
    split = scene.splitter.split(field, has_index_column=True)
    rows = {item: _rows(split.by_item.get(item, [])) for item in scene.overlays}
    counts = {item: len(part) for item, part in rows.items()}
    real = {item: np.flatnonzero(~is_padding(part)) for item, part in rows.items()}
    sizes = {item: overlay.unit[::-1] for item, overlay in scene.overlays.items()}
    sized: _Sized = [(rows[item][real[item]], sizes[item]) for item in rows]
    box_format, evidence, rivals = _format_of(field, sized, scene)
    classes = _classes(field, rows, box_format, scene)
    scores = _scores(field, counts, scene)
    faults: list[FaultyBox] = []
    for key, overlay in scene.overlays.items():
        overlay.notes.append(count(len(real[key]), "box") if len(real[key]) else "no boxes")
        chosen = real[key][:_MAX_BOXES]
        stored, unit = rows[key][chosen], (1, 1) if box_format.is_normalised else sizes[key]
        if not len(chosen):
            continue
        in_unit, in_pixels = box_format.corners(stored), box_format.corners(stored, sizes[key])
        places = np.nan_to_num(in_pixels).clip(-_FAR, _FAR).tolist()
        for n, row in enumerate(chosen.tolist()):
            name, colour = scene.style_of(classes[key][row]) if classes else ("", None)
            if scores:
                name = f"{name} {scores[key][row]:.2f}".strip()
            fault = fault_of(in_unit[n].tolist(), unit)
            tag = _FAULT_WORDS[fault][0] if fault else ""
            overlay.boxes.append(Box(tuple(places[n]), colour or object_colour(row + 1), name, tag))
            if fault:
                values = stored[n, box_format.first_column :][:4].tolist()
                text = f"({', '.join(rounded(v, 4) for v in values)}) {_FAULT_WORDS[fault][1]}"
                faults.append(FaultyBox(scene.item_name(key), fault, text))
                overlay.notes[-1] += f"; {text}" if _is_first_fault(overlay.boxes) else ""
    if faults:
        scene.keys["faulty box"] = FAULT_COLOUR
    total = sum(map(len, real.values()))
    details = [f"{len(faults):,} faulty"] if faults else []
    if split.index_field:
        scene.used.add(split.index_field.path)
        by = "its first column" if split.index_field is field else split.index_field.name
        details.append(f"shared out by {by}")
    if non_finite := sum(map(_count_non_finite, rows.values())):
        details.append(f"{non_finite:,} with NaN or Inf left out")
    if padding := sum(counts.values()) - total - non_finite:
        details.append(f"{count(padding, 'row')} of padding left out")
    if max(map(len, real.values())) > _MAX_BOXES:
        details.append(f"the first {_MAX_BOXES:,} of each image")
    details.insert(0, _format_text(box_format, evidence, rivals))
    text = ", ".join(details) if total or non_finite else "none"
    stated = str(box_format) if total else None
    return DrawnLabels(field.path, "boxes", total, text, stated, evidence, tuple(faults))


def _rows(arrays: list[Array]) -> Array:
    arrays = [array for array in arrays if array.size]
    widths = {array.shape[-1] if array.ndim else 0 for array in arrays}
    if len(widths) > 1 or not widths <= {4, 5, 6} or any(a.dtype == object for a in arrays):
        raise NotDrawnError("a box should be a row of 4 to 6 numbers")
    rows = [array.reshape(-1, array.shape[-1]) for array in arrays]
    return np.concatenate(rows).astype(float) if rows else np.empty((0, 4))


def _format_of(
    field: BatchField, sized: _Sized, scene: Scene
) -> tuple[BoxFormat, Evidence, list[str]]:
    """Return the format, its evidence, and the other layouts that the values fit as well."""
    layout, evidence = field.reading.box_format, field.reading.evidence or "values"
    if len({rows.shape[1] for rows, _ in sized if len(rows)}) > 1:
        raise NotDrawnError("its rows differ in length")
    if known := scene.options.box_formats.get(plain_path(field.path)):
        return known, evidence if layout else "values", []
    if not (layout or all(has_class_column(rows) for rows, _ in sized if len(rows))):
        raise NotDrawnError("its boxes may be rotated or 3D; state their format with --kind")
    guessed = guess_format(sized, layout, name_of(field.path))
    if layout and guessed.layout != layout:
        raise NotDrawnError(f"boxes in the format {layout} are not supported")
    if layout:
        return guessed, evidence, []

    def fitting(name: str) -> int:
        fits = guessed._replace(layout=name).fits
        return sum(int(fits(rows, size).sum()) for rows, size in sized if len(rows))

    best = fitting(guessed.layout)
    tied = [name for name in layouts_for(guessed) if fitting(name) == best]
    # Most boxes fit with their axes exchanged, so that is not worth saying.
    return guessed, "values", [name for name in tied if name not in (guessed.layout, "yxyx")]


def _format_text(box_format: BoxFormat, evidence: Evidence, rivals: list[str]) -> str:
    unit = "in 0..1" if box_format.is_normalised else "in pixels"
    text = f"{box_format.layout} {unit}, {EVIDENCE_TEXT[evidence]}"
    return f"{text} ({' or '.join(rivals)} would fit too)" if rivals else text


def _count_non_finite(rows: Array) -> int:
    """Count the rows with NaN or Inf, except those that are all NaN, which are padding."""
    return int((is_padding(rows) & ~np.isfinite(rows).all(1) & ~np.isnan(rows).all(1)).sum())


def _is_first_fault(boxes: list[Box]) -> bool:
    return not any(box.fault for box in boxes[:-1])


def _classes(
    field: BatchField, rows: dict[int, Array], box_format: BoxFormat, scene: Scene
) -> dict[int, Array]:
    counts = {item: len(part) for item, part in rows.items()}
    width = max((part.shape[1] for part in rows.values() if len(part)), default=4)
    if (column := box_format.class_column(width)) is not None:
        # A detector's six columns end with a score and then a class.
        for candidate in (column, width - 1):
            own = {item: part[:, candidate] for item, part in rows.items() if len(part)}
            values = np.concatenate([np.empty(0), *own.values()])
            if not np.isinf(values).any() and not (np.nan_to_num(values) % 1).any():
                return {key: np.nan_to_num(part) for key, part in own.items()}
    if found := scene.splitter.classes_for(field, counts):
        scene.used.add(found[0].path)
        return found[1]
    return {}


def _scores(field: BatchField, counts: dict[int, int], scene: Scene) -> dict[int, Array]:
    for other in scene.splitter.beside(field, _SCORES):
        found = scene.splitter.per_row(other, counts)
        if found and all(values.dtype.kind == "f" for values in found.values()):
            scene.used.add(other.path)
            return found
    return {}
