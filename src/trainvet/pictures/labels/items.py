"""Sharing out a field of labels among the images of a batch."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from trainvet.conventions import field_roles
from trainvet.conventions.name_words import vocabulary
from trainvet.core.dtypes import Array
from trainvet.core.tree import Items, Node
from trainvet.pictures.fields.batch_fields import BatchField
from trainvet.pictures.fields.kinds import numbers

_INDEX = vocabulary("idx idxs index indices ind inds id ids")
ByItem = dict[int, list[Array]]


class NotDrawnError(Exception):
    """Says why a field cannot be drawn over its images. It never leaves `pictures`."""


class Split(NamedTuple):
    by_item: ByItem
    index_field: BatchField | None = None  # the one that gives each row's item


class Splitter:
    """`size` is the number of items, or None for a single sample.

    In videos of so many `frames`, each frame takes the place of an item, as numbered by `key`.
    """

    def __init__(self, fields: Sequence[BatchField], size: int | None, frames: int = 0) -> None:
        self.fields, self.size, self.frames = fields, size, frames

    def key(self, item: int, frame: int) -> int:
        return item * self.frames + frame if self.frames else item

    def item_of(self, key: int) -> int:
        return key // (self.frames or 1)

    def split(self, field: BatchField, has_index_column: bool = False) -> Split:
        """Return each item's arrays. `has_index_column` allows for YOLO's first column."""
        split = self._by_item(field, has_index_column and not self.frames)
        if not self.frames:
            return split
        by_frame: ByItem = {}
        for item, arrays in split.by_item.items():
            frames = arrays[0] if len(arrays) == 1 and arrays[0].ndim else arrays
            if len(frames) != self.frames:
                raise NotDrawnError(f"it does not have an entry for each of {self.frames} frames")
            by_frame |= {self.key(item, n): [np.asarray(each)] for n, each in enumerate(frames)}
        return Split(by_frame, split.index_field)

    def _by_item(self, field: BatchField, has_index_column: bool) -> Split:
        if field.depth:
            return Split(self._from_lists(field))
        if (values := _values(field.first)) is None:
            raise NotDrawnError("it is too large, or does not hold numbers")
        if self.size is None:
            return Split({0: [values]})
        rows = len(values) if values.ndim else 0
        if found := self.index_for(rows):
            return Split(self._by_index(values, found[1]), found[0])
        if has_index_column and self._starts_with_index(values):
            return Split(self._by_index(values[:, 1:], values[:, 0]), field)
        if rows == self.size:
            return Split({item: [np.asarray(part)] for item, part in enumerate(values)})
        if self.size == 1 or not values.size:
            return Split({0: [values]})
        raise NotDrawnError(f"nothing says which of {self.size:,} images each of its rows is in")

    def index_for(self, rows: int) -> tuple[BatchField, Array] | None:
        """Return a field such as `batch_idx`, which gives the item of each of so many rows."""
        for field in self.fields:
            if field.depth or "batch" not in field.words or field.words - {"batch"} - _INDEX:
                continue
            index = numbers(field.first)
            if index is not None and index.size == rows and self._is_index(index):
                return field, index.ravel()
        return None

    def beside(self, field: BatchField, words: frozenset[str]) -> Iterator[BatchField]:
        """Yield the other fields that have one of these words, the nearest first."""
        others = [other for other in self.fields if other is not field and other.words & words]
        yield from sorted(others, key=lambda other: other.path[:-1] != field.path[:-1])

    def per_row(self, field: BatchField, counts: dict[int, int]) -> dict[int, Array] | None:
        """Return a flat array for each item, if the field has so many values for each."""
        try:
            by_item = self.split(field).by_item
        except NotDrawnError:
            return None
        flat = {item: np.concatenate([*map(np.ravel, by_item[item])]) for item in by_item}
        fits = all(len(flat.get(item, ())) == number for item, number in counts.items())
        return flat if fits else None

    def classes_for(
        self, field: BatchField, counts: dict[int, int]
    ) -> tuple[BatchField, dict[int, Array]] | None:
        """Return the field that has a class for each of the objects, and each item's classes."""
        unnamed = [other for other in self.fields if not other.words and other is not field]
        for other in [*self.beside(field, field_roles.LABEL | {"name", "names"}), *unnamed]:
            if other.reading.kind in ("boxes", "keypoints") or "file" in other.words:
                continue
            found = self.per_row(other, counts)
            if found is not None and all(map(_are_classes, found.values())):
                return other, found
        return None

    def _from_lists(self, field: BatchField) -> ByItem:
        if self.size == 1 and field.list_length != 1:  # torch's collation of one list of objects
            return Splitter(self.fields, None)._from_lists(field)
        if self.size is not None and field.list_length != self.size:
            raise NotDrawnError(f"it lists {field.list_length:,} items for {self.size:,} images")
        by_item: ByItem = {}
        is_nested = field.depth > (self.size is not None)
        # The innermost lists are joined, so that a list of rows is read as a tensor would be.
        for outer, group in groupby(field.members, lambda i: i[:-1] if is_nested else i):
            arrays = [a for i in group if (a := _values(field.members[i])) is not None]
            if is_nested and len({array.shape for array in arrays}) == 1:
                arrays = [np.stack(arrays)]
            if arrays:
                by_item.setdefault(0 if self.size is None else outer[0], []).extend(arrays)
        return by_item

    def _is_index(self, values: Array) -> bool:
        return bool(np.isin(values, np.arange(self.size or 0)).all())

    def _starts_with_index(self, rows: Array) -> bool:
        """Whether the first column numbers the images, and is not the class of one box each."""
        if rows.ndim != 2 or rows.shape[1] < 5 or not self._is_index(rows[:, 0]):
            return False
        return rows.shape[1] > 5 or self.size not in (1, len(rows))

    def _by_index(self, values: Array, index: Array) -> ByItem:
        return {int(item): [values[index == item]] for item in np.unique(index)}


def _values(node: Node) -> Array | None:
    texts = node.nodes if isinstance(node, Items) else [node]
    if texts and all(isinstance(text, str) for text in texts):
        return np.array(texts if isinstance(node, Items) else node, object)
    return numbers(node)


def _are_classes(values: Array) -> bool:
    if values.dtype == object:
        return all(isinstance(value, str) for value in values)
    return bool(np.isfinite(values).all() and (values == np.rint(values)).all())
