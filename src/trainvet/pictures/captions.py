"""Captions for tiles, from the batch's other fields."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from trainvet.conventions import field_roles
from trainvet.core.dtypes import decode
from trainvet.core.errors import TrainvetError
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import rounded
from trainvet.core.tree import Blob, Items, Node, Path
from trainvet.pictures.colouring import class_name
from trainvet.pictures.fields.batch_fields import BatchField

_MAX_FIELDS = 3
_MAX_TEXT_LENGTH = 200
_MAX_VALUES = 100_000
_ABOUT_A_SAMPLE = field_roles.DESCRIPTION | field_roles.FRAME_NUMBER
_FILE = re.compile(r"\S*[/\\]([^\s/\\]+[/\\][^\s/\\]+\.\w{2,4})")


def _values(node: Node, item: int | None) -> list[Any]:
    """Return the values of one item of a leaf, or all of them if `item` is None."""
    if isinstance(node, Tensor):
        box = [range(length) for length in node.shape]
        box[:1] = box[:1] if item is None else [range(item, item + 1)]
        if len(node.shape) > 1 + (item is not None) or node.shape[-1:] > (_MAX_VALUES,):
            return []
        try:
            return list(decode(node.element, node.read(tuple(box))).ravel().tolist())
        except TrainvetError:
            return []
    if isinstance(node, Items):
        return list(node.nodes if item is None else node.nodes[item : item + 1])
    return [node.read(_MAX_TEXT_LENGTH) if isinstance(node, Blob) else node]


def _is_ragged(field: BatchField) -> bool:
    """Whether it has a value for each object, and so is no caption even where there is one."""
    sizes = {
        node.size if isinstance(node, Tensor) else len(node)
        for node in field.members.values()
        if isinstance(node, Tensor | Items)
    }
    return len(sizes) > 1 and 1 in sizes


def _number_text(value: Any) -> str:
    return rounded(value, 4) if isinstance(value, float) else key_text(value)[:_MAX_TEXT_LENGTH]


class Captions:
    def __init__(
        self, fields: Sequence[BatchField], path: Path, items: int | None, classes: Sequence[str]
    ) -> None:
        """Caption the field at `path`. `items` is None for a single image or video."""

        def fits(field: BatchField) -> bool:
            if items is not None:
                return field.depth < 2 and field.length == items and not _is_ragged(field)
            is_near = field.path[:-1] == path[:-1] or field.words & _ABOUT_A_SAMPLE
            return not field.depth and bool(is_near)

        self._is_single, self._class_names = items is None, classes
        fields = sorted(filter(fits, fields), key=lambda f: not f.words & field_roles.DESCRIPTION)
        self._fields = fields[:50]
        self.used: set[Path] = set()  # the fields that a caption has shown

    def _values_of(self, field: BatchField, item: int) -> list[Any]:
        if field.depth:
            return _values(field.members[item,], None) if (item,) in field.members else []
        return _values(field.first, None if self._is_single else item)

    def of_item(self, item: int) -> list[str]:
        by_field = ((field, self._values_of(field, item)) for field in self._fields)
        single = (
            (field, values[0])
            for field, values in by_field
            if len(values) == 1 and values[0] not in (None, "")
        )
        shown = list(islice(single, _MAX_FIELDS))
        self.used.update(field.path for field, _ in shown)
        return [self._text(field, value) for field, value in shown]

    def _text(self, field: BatchField, value: Any) -> str:
        if isinstance(value, str):
            if len(value) > _MAX_TEXT_LENGTH:
                return f"{value[:_MAX_TEXT_LENGTH]}…"
            # There is room for few letters, and files differ at the end of their paths.
            return file[1] if (file := _FILE.fullmatch(value)) else value
        name = field_roles.name_of(field.path)
        name = name or ("length" if field.reading.kind == "lengths" else "")
        is_label = not name or field.words & field_roles.LABEL
        if is_label and type(value) is int and (known := class_name(value, self._class_names)):
            return f"{known} ({value})"
        if not name and type(value) is int:
            name = "label"
        return f"{name} {_number_text(value)}".strip()

    def frame_numbers(self, item: int) -> tuple[str, list[str]]:
        """Return the name and the values of the field that numbers an item's frames."""
        for field in self._fields:
            values = self._values_of(field, item) if field.words & field_roles.FRAME_NUMBER else []
            if len(values) > 1 and all(isinstance(value, int | float) for value in values):
                self.used.add(field.path)
                return field_roles.name_of(field.path), list(map(_number_text, values))
        return "", []
