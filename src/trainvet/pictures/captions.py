"""Captions for tiles, from the batch's other fields."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainvet.core.dtypes import decode
from trainvet.core.errors import TrainvetError
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Blob, Items, Node
from trainvet.core.words import figure
from trainvet.meaning.conventions import words
from trainvet.pictures.columns import ANY_ITEM, Column

_MOST_FIELDS = 3
_MOST_TEXT = 200
_MOST_VALUES = 100_000
_LABEL_WORDS = {"label", "labels", "target", "class", "y", "category"}
_FIRST_WORDS = {*_LABEL_WORDS, "prompt", "prompts", "caption", "captions", "text", "name"}
_FRAME_WORDS = {"frame", "frames", "idx", "idxs", "index", "indices", "t", "time", "timestamps"}


def _name(column: Column) -> str:
    return next((k for k in column.path[::-1] if isinstance(k, str) and k != ANY_ITEM), "")


def _values(node: Node, item: int | None) -> list[Any]:
    """Of a whole leaf, or of one item of it."""
    if isinstance(node, Tensor):
        box = [range(length) for length in node.shape]
        box[:1] = box[:1] if item is None else [range(item, item + 1)]
        if len(node.shape) > 1 + (item is not None) or node.shape[-1:] > (_MOST_VALUES,):
            return []
        try:
            return list(decode(node.element, node.read(tuple(box))).ravel().tolist())
        except TrainvetError:
            return []
    if isinstance(node, Items):
        return list(node.nodes if item is None else node.nodes[item : item + 1])
    return [node.read(_MOST_TEXT) if isinstance(node, Blob) else node]


class Captions:
    def __init__(
        self, columns: Sequence[Column], items: int | None, class_names: Sequence[str]
    ) -> None:
        """`items` is None for one image or video, whose fields are single values."""
        self._is_single, self._class_names = items is None, class_names
        fitting = [
            c
            for c in columns
            if c.depth < 2 and (not c.depth if items is None else c.length == items)
        ]
        self._columns = sorted(fitting, key=lambda c: not words(_name(c)) & _FIRST_WORDS)[:50]

    def _of(self, column: Column, item: int) -> list[Any]:
        if column.depth:
            return _values(column.members[item,], None) if (item,) in column.members else []
        return _values(column.first, None if self._is_single else item)

    def of_item(self, item: int) -> list[str]:
        texts = []
        for column in self._columns:
            values, name = self._of(column, item), _name(column)
            if len(values) == 1 and values[0] not in (None, ""):
                texts.append(self._text(name, values[0]))
            if len(texts) == _MOST_FIELDS:
                break
        return texts

    def _text(self, name: str, value: Any) -> str:
        if isinstance(value, str):
            return value[:_MOST_TEXT]
        is_label = not name or words(name) & _LABEL_WORDS
        if is_label and type(value) is int and 0 <= value < len(self._class_names):
            return f"{self._class_names[value]} ({value})"
        text = figure(value, 4) if isinstance(value, float) else key_text(value)[:_MOST_TEXT]
        return f"{name or 'label' * (type(value) is int)} {text}".strip()

    def frame_numbers(self, item: int) -> tuple[str, list[str]]:
        """The field that numbers an item's frames, and its values."""
        for column in self._columns:
            values = self._of(column, item) if words(_name(column)) & _FRAME_WORDS else []
            if len(values) > 1 and all(isinstance(value, int | float) for value in values):
                return _name(column), [
                    figure(v, 4) if isinstance(v, float) else str(v) for v in values
                ]
        return "", []
