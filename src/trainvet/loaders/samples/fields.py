"""The statistics of each field over many samples, in bounded memory."""

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Self

from trainvet.conventions.box_formats import BoxFormat, usual_format
from trainvet.conventions.field_facts import MAX_TAGS, UNKNOWN, Kind, Reading
from trainvet.conventions.field_roles import name_of
from trainvet.conventions.image_axes import channel_axis
from trainvet.core.dtypes import widen
from trainvet.core.paths import path_json
from trainvet.core.tree import Path
from trainvet.loaders.samples.leaves import FieldRole, Leaf, Notes
from trainvet.stats import kernel
from trainvet.stats.field_stats import FieldStats
from trainvet.stats.summary import Summary

_MAX_FORMS = 256
_MAX_CLASSES = 25_000
_MAX_BINCOUNT = 1 << 16
_BINS = 32
Shape = tuple[int, ...]
Form = tuple[str, Shape]  # dtype and shape


@dataclass(slots=True, eq=False)
class Field(FieldStats):
    """Its API: `path`, `role`, `kind`, `count`, `dtypes`, `shapes`, `stats`, `channels` and
    `classes`.
    """

    role: FieldRole = "tag"
    reading: Reading = field(default=UNKNOWN, repr=False)
    forms: Counter[Form] = field(default_factory=Counter, repr=False)
    # For each number of axes, the minimum and maximum length of each axis.
    shape_ranges: dict[int, tuple[Shape, Shape]] = field(default_factory=dict, repr=False)
    classes: Counter[int] | None = None  # None if it is not a label, or has too many
    example: str | None = None  # of a text field
    notes: Notes = field(default_factory=Notes, repr=False)

    @property
    def kind(self) -> Kind | None:
        return self.reading.kind

    @property
    def box_format(self) -> BoxFormat | None:
        """The format in which its boxes were read."""
        return usual_format(self.notes.counts, self.reading.box_format, name_of(self.path))

    def merge(self, other: Self) -> None:
        self.notes.merge(other.notes)
        self.reading = self.reading if self.kind else other.reading
        self.count += other.count
        self.forms.update(other.forms)
        if len(self.forms) > 2 * _MAX_FORMS:
            self.forms = Counter(dict(self.forms.most_common(_MAX_FORMS)))
        for ends in other.shape_ranges.values():
            self.widen_range(*ends)
        if self.summary is None:  # It has been empty so far, as in images without objects.
            self.classes = Counter() if other.classes else None
        self.add_values(other.summary)
        for number, channels in other.by_channel.items():
            self.add_channels(channels, other.channel_counts[number])
        if self.classes is not None and other.classes is not None:
            self.classes.update(other.classes)
            self.classes = self.classes if len(self.classes) <= _MAX_CLASSES else None

    def widen_range(self, smallest: Shape, largest: Shape) -> None:
        axes = len(smallest)
        low, high = self.shape_ranges.get(axes, (smallest, largest))
        self.shape_ranges[axes] = tuple(map(min, low, smallest)), tuple(map(max, high, largest))

    @property
    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(dtype for (dtype, _), _ in self.forms.most_common()))

    @property
    def shapes(self) -> list[tuple[Shape, int]]:
        """The most common shapes, with their counts."""
        shapes: Counter[Shape] = Counter()
        for (_, shape), number in self.forms.items():
            shapes[shape] += number
        return sorted(shapes.items(), key=lambda item: (-item[1], item[0]))[:_MAX_FORMS]

    def histogram(self, bins: int = _BINS) -> tuple[int, ...] | None:
        return kernel.histogram(self.summary, bins) if self.summary else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": path_json(self.path),
            "role": self.role,
            "kind": self.kind,
            "kind_from": self.reading.evidence if self.kind else None,
            "box_format": str(box_format) if (box_format := self.box_format) else None,
            "count": self.count,
            "dtypes": self.dtypes,
            "shapes": [{"shape": list(shape), "count": n} for shape, n in self.shapes],
            **self.stats_dict(),
            "classes": {str(n): k for n, k in sorted((self.classes or {}).items())} or None,
        }


class FieldAccumulator:
    """Sums up the leaves of many samples. The kernel's accumulators stay open until `finish`."""

    def __init__(self, *, of_samples: bool, counts_words: bool = False) -> None:
        self._counts_words = counts_words  # as classes, which is slow and only serves --classes
        self._words: set[Path] = set()  # the fields whose labels are words, and not tags
        self._of_samples = of_samples  # and not of batches
        self._fields: dict[Path, Field] = {}
        # By path, dtype and number of channels.
        self._accumulators: dict[tuple[Path, str, int], list[kernel.Accumulator]] = {}
        self._counts = Counter[tuple[Path, str, int]]()
        self._non_finite: dict[tuple[Path, str, int], int] = {}

    def add(self, leaves: list[Leaf], *, counts_classes: bool) -> None:
        for leaf in leaves:
            self._add(leaf)
            if leaf.kind == "token-labels" and self._are_words(leaf):
                continue
            if counts_classes and leaf.role == "label" and (counts := _class_counts(leaf)):
                entry = self._fields[leaf.field]
                leaf.class_counts, entry.classes = counts, entry.classes or Counter()
                entry.classes.update(counts)

    def _are_words(self, labels: Leaf) -> bool:
        if self._counts_words or labels.values is None:
            return False
        if labels.field not in self._words and labels.values.max(initial=0) > MAX_TAGS:
            self._words.add(labels.field)
        return labels.field in self._words

    def _add(self, leaf: Leaf) -> None:
        entry = self._fields.get(leaf.field)
        if entry is None:
            entry = self._fields[leaf.field] = Field(leaf.field, role=leaf.role)
        if entry.reading is UNKNOWN:
            entry.reading = leaf.reading
        if not entry.example and isinstance(leaf.node, str):
            entry.example = leaf.node[:200]
        leaf.notes = entry.notes
        entry.count += 1
        entry.forms[leaf.dtype, leaf.shape] += 1
        values = leaf.values
        if values is None or not values.size or not leaf.element.is_numeric:
            return
        axis = None if leaf.role == "label" else channel_axis(values.shape, self._of_samples)
        parts = [values] if axis is None else list(values.swapaxes(0, axis))
        key = (leaf.field, leaf.element.name, len(parts) if axis else 0)
        self._counts[key] += 1
        if key not in self._accumulators:
            self._accumulators[key] = [kernel.Accumulator(leaf.element) for _ in parts]
        for accumulator, part in zip(self._accumulators[key], parts, strict=True):
            accumulator.add_array(part)
        if leaf.element.kind not in ("int", "bool"):
            total = sum(s.nan + s.inf for s in (part.summary() for part in self._accumulators[key]))
            leaf.has_non_finite, self._non_finite[key] = total > self._non_finite.get(key, 0), total

    def finish(self) -> dict[Path, Field]:
        for key, accumulators in self._accumulators.items():
            path, _, channels = key
            parts = [accumulator.summary() for accumulator in accumulators]
            self._fields[path].add_values(reduce(Summary.merge, parts))
            if channels:
                parts = [part._replace(sample=b"") for part in parts]
                self._fields[path].add_channels(parts, self._counts[key])
        for entry in self._fields.values():
            has_words = entry.summary and entry.summary.max > MAX_TAGS and not self._counts_words
            if entry.kind == "token-labels" and has_words:
                entry.classes = None  # which has only the rows without such a label
            for _, shape in entry.forms:
                entry.widen_range(shape, shape)
        return self._fields


def _class_counts(leaf: Leaf) -> dict[int, int] | None:
    """Return how often each value occurs, or None unless all of them are integers."""
    import numpy as np

    values: Any = leaf.values
    if values is None or leaf.element.kind not in ("int", "float") or not values.size:
        return None
    if leaf.element.kind == "float":
        values = widen(leaf.element, values)
        if not (np.abs(values) < 2**53).all() or (values != np.round(values)).any():
            return None
        values = values.astype(np.int64)
    if values.size == 1:
        return {values.item(): 1}
    if values.min() >= 0 and values.max() < _MAX_BINCOUNT and values.dtype != np.uint64:
        counts = np.bincount(values.ravel("K"))
        found = counts.nonzero()[0]
        return dict(zip(found.tolist(), counts[found].tolist(), strict=True))
    found, counts = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))
