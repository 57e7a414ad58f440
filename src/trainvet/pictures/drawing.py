"""Making the sheet of a batch: a panel for each field that can be drawn, and the rest by name."""

from collections.abc import Sequence

from trainvet.core.errors import TrainvetError
from trainvet.core.tree import Node, Path
from trainvet.pictures.audio.panels import AudioPanel
from trainvet.pictures.audio.recordings import is_spectrogram, is_waveform
from trainvet.pictures.fields.batch_fields import BatchField, batch_fields
from trainvet.pictures.fields.image_fields import ImageField, image_fields
from trainvet.pictures.fields.kinds import assign_kinds
from trainvet.pictures.fields.left_out import reason_for
from trainvet.pictures.fields.split_boxes import join_boxes
from trainvet.pictures.image_panels import PanelBuilder
from trainvet.pictures.labels.labelling import Drawn, draw_labels, has_coordinates
from trainvet.pictures.sheets import DrawOptions, LeftOut, Sheet


def make_sheet(root: Node, title: str, options: DrawOptions, *, is_batch: bool = False) -> Sheet:
    """Draw the fields of `root`. `is_batch` says that it came from a loader."""
    fields = batch_fields(root, options.only, is_batch)
    join_boxes(fields, is_batch)
    assign_kinds(fields, options, is_batch)
    if not options.layout:
        _select_images_of_labels(fields)
    drawable = _drawable(fields, options, is_batch)
    # If there is no room for all, photographs and videos come first.
    kept = sorted(drawable, key=lambda field: "C" not in getattr(drawable[field], "layout", ""))
    kept = kept[: options.max_fields]
    sheet, drawn = Sheet(title, []), []
    shown: set[Path] = {field.path for field in drawable}
    for field, images in drawable.items():
        if field not in kept:
            sheet.left_out.append(LeftOut(field.path, "no room; choose with --only", True))
            continue
        try:
            if images:
                builder = PanelBuilder(images, fields, options)
                sheet.panels.append(builder.build(options.max_values // len(kept)))
                drawn.append(Drawn(field, images, sheet.panels[-1]))
                shown |= builder.captions.used
            else:
                sound = AudioPanel(field, fields, options)
                sheet.panels.append(sound.build())
                shown |= sound.used
        except TrainvetError as error:
            if error.is_fatal:
                raise
            sheet.left_out.append(LeftOut(field.path, error.message, True))
    labelled = draw_labels(drawn, fields, options)
    shown |= labelled.used
    for field in fields:
        if field.is_selected and field.path not in shown:
            reason = labelled.reasons.get(field.path) or reason_for(field)
            sheet.left_out.append(LeftOut(field.path, reason))
            shown.add(field.path)
    return sheet


def _select_images_of_labels(fields: Sequence[BatchField]) -> None:
    """Also select an image if --only selects nothing but boxes or keypoints."""
    images = [field for field in fields if field.reading.kind == "image"]
    has_labels = any(field.is_selected and has_coordinates(field) for field in fields)
    if images and has_labels and not any(field.is_selected for field in images):
        images[0].is_selected = True


def _drawable(
    fields: Sequence[BatchField], options: DrawOptions, is_batch: bool
) -> dict[BatchField, ImageField | None]:
    """Return the fields that get a panel, each with its images or with None for sound."""
    images = {found.source: found for found in image_fields(fields, options, is_batch)}
    drawable: dict[BatchField, ImageField | None] = {}
    for field in fields:
        is_sound = field.is_selected and (is_waveform(field) or is_spectrogram(field))
        if is_sound and not (options.layout and field in images):
            drawable[field] = None
        elif field in images:
            drawable[field] = images[field]
    return drawable
