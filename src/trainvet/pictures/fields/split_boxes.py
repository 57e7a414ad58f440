"""Joining boxes whose four coordinates are stored apart, and unwrapping those in a record."""

from dataclasses import replace

import numpy as np

from trainvet.conventions import field_roles
from trainvet.conventions.box_formats import named_box
from trainvet.conventions.field_facts import Reading
from trainvet.conventions.field_roles import words_of
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Items
from trainvet.pictures.fields.batch_fields import BatchField
from trainvet.pictures.fields.kinds import numbers
from trainvet.sources import live_document

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def join_boxes(fields: list[BatchField], is_batch: bool) -> None:
    """Replace the parts in `fields` by whole boxes."""
    for field in fields[:]:
        if field.path[-1:] == _CORNERS[:1]:
            _join_named(field, fields)
        elif field.path[-1:] == ("tensor",) and words_of(field.path[:-1]) & field_roles.BOXES:
            field.path = field.path[:-1]  # detectron2's Boxes
        elif field.words & field_roles.BOXES and named_box(field.first):
            _split_names(field, fields)
        elif is_batch and field.is_in_list and field.words & field_roles.BOXES:
            _join_collated(field, fields)


def _split_names(field: BatchField, fields: list[BatchField]) -> None:
    """Make a field of the class names with which its rows end."""
    rows = {i: row for i, node in field.members.items() if (row := named_box(node))}
    field.members = {i: Items("list", [*box]) for i, (box, _) in rows.items()}
    names = {i: name for i, (_, name) in rows.items()}
    fields.append(replace(field, path=(*field.path, "name"), members={**names}))


def _join_named(first: BatchField, fields: list[BatchField]) -> None:
    """Join Pascal VOC's xmin, ymin, xmax and ymax, which torchvision leaves as strings."""
    by_name = {f.path[-1]: f for f in fields if f.path and f.path[:-1] == first.path[:-1]}
    try:
        parts = [by_name[name] for name in _CORNERS]
        boxes = {i: Items("list", [float(p.members[i]) for p in parts]) for i in first.members}  # type: ignore[arg-type]
    except (KeyError, TypeError, ValueError, OverflowError):
        return
    fields[:] = [field for field in fields if field not in parts[1:]]
    first.members, first.reading = {**boxes}, Reading("boxes", "name", "xyxy")
    if first.path[-2:-1] == ("bndbox",):
        first.path = first.path[:-1]


def _join_collated(field: BatchField, fields: list[BatchField]) -> None:
    """Join the four tensors, one for each coordinate, that torch collates a list into."""
    members = field.members
    if [indices[-1] for indices in members] != [0, 1, 2, 3] * (len(members) // 4):
        return
    # Only torch's own collate function stacks the images as well.
    stacks = (f.first for f in fields if not f.depth and isinstance(f.first, Tensor))
    shapes = {stack.shape[:1] for stack in stacks if len(stack.shape) > 2}
    columns = [numbers(node) for node in members.values() if isinstance(node, Tensor)]
    if len(columns) == len(members) and all(c is not None and {c.shape} == shapes for c in columns):
        by_item = np.array(columns).T
        field.members = {(): live_document(by_item.reshape(len(by_item), -1, 4)).root}
