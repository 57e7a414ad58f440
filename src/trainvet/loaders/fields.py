"""What is known of each field over many samples, in bounded memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from trainvet.conventions.images import channel_axis
from trainvet.core.paths import path_json
from trainvet.core.tree import Path
from trainvet.loaders.leaves import Leaf, Role
from trainvet.stats import kernel
from trainvet.stats.field_stats import FieldStats
from trainvet.stats.summary import Summary

MAX_FIELDS = 500
_MAX_FORMS = 256
_MAX_CLASSES = 25_000
_BINS = 32
Form = tuple[str, tuple[int, ...]]  # dtype and shape


@dataclass(slots=True, eq=False)
class Field(FieldStats):
    """Public are `path`, `role`, `count`, `dtypes`, `shapes`, `stats`, `channels` and `classes`."""

    role: Role = "tag"
    forms: Counter[Form] = field(default_factory=Counter, repr=False)
    # Per number of axes, the least and the greatest length of each.
    extents: dict[int, tuple[tuple[int, ...], tuple[int, ...]]] = field(
        default_factory=dict, repr=False
    )
    classes: Counter[int] | None = None  # None for too many, or for what is no label
    example: str | None = None  # of text

    def merge(self, other: Field) -> None:
        self.count += other.count
        self.forms.update(other.forms)
        if len(self.forms) > 2 * _MAX_FORMS:
            self.forms = Counter(dict(self.forms.most_common(_MAX_FORMS)))
        for ends in other.extents.values():
            self.extend(*ends)
        self.add_values(other.summary)
        for number, channels in other.by_channel.items():
            self.add_channels(channels, other.channel_counts[number])
        if self.classes is not None and other.classes is not None:
            self.classes.update(other.classes)
            self.classes = self.classes if len(self.classes) <= _MAX_CLASSES else None

    def extend(self, least: tuple[int, ...], greatest: tuple[int, ...]) -> None:
        low, high = self.extents.get(len(least), (least, greatest))
        self.extents[len(least)] = tuple(map(min, low, least)), tuple(map(max, high, greatest))

    @property
    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(dtype for (dtype, _), _ in self.forms.most_common()))

    @property
    def shapes(self) -> list[tuple[tuple[int, ...], int]]:
        """The commonest, with their counts."""
        shapes: Counter[tuple[int, ...]] = Counter()
        for (_, shape), number in self.forms.items():
            shapes[shape] += number
        return sorted(shapes.items(), key=lambda item: (-item[1], item[0]))[:_MAX_FORMS]

    def histogram(self, bins: int = _BINS) -> tuple[int, ...] | None:
        return kernel.histogram(self.summary, bins) if self.summary else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": path_json(self.path),
            "role": self.role,
            "count": self.count,
            "dtypes": self.dtypes,
            "shapes": [{"shape": list(shape), "count": n} for shape, n in self.shapes],
            **self.stats_dict(),
            "classes": (self.classes and {str(n): self.classes[n] for n in sorted(self.classes)})
            or None,
        }


def merge_fields(into: dict[Path, Field], fields: list[Field]) -> bool:
    """Whether there was room for all of them."""
    for new in fields:
        if new.path in into:
            into[new.path].merge(new)
        elif len(into) < MAX_FIELDS:
            into[new.path] = new
    return all(new.path in into for new in fields)


class FieldAccumulator:
    """Takes the leaves of a run of samples. The kernel's accumulators stay open until the end."""

    def __init__(self) -> None:
        self._fields: dict[Path, Field] = {}
        self._open: dict[tuple[Path, str, int], list[kernel.Accumulator]] = {}
        self._counts = Counter[tuple[Path, str, int]]()
        self._faults: dict[tuple[Path, str, int], int] = {}

    def add(self, leaf: Leaf) -> bool:
        """Whether the leaf has a NaN or an Inf."""
        entry = self._fields.get(leaf.field)
        if entry is None:
            entry = self._fields[leaf.field] = Field(leaf.field, role=leaf.role)
        if not entry.example and isinstance(leaf.node, str):
            entry.example = leaf.node[:200]
        entry.count += 1
        entry.forms[leaf.dtype, leaf.shape] += 1
        values = leaf.values
        if values is None or not values.size or not leaf.element.is_numeric:
            return False
        axis = None if leaf.role == "label" else channel_axis(values.shape)
        parts = [values]
        if axis is not None:
            parts = list(values.swapaxes(0, axis))
        key = (leaf.field, leaf.element.name, len(parts) if axis else 0)
        self._counts[key] += 1
        if key not in self._open:
            self._open[key] = [kernel.Accumulator(leaf.element) for _ in parts]
        for accumulator, part in zip(self._open[key], parts, strict=True):
            accumulator.add_array(part)
        if leaf.element.kind in ("int", "bool"):
            return False
        faults = sum(s.nan + s.inf for s in (part.summary() for part in self._open[key]))
        before, self._faults[key] = self._faults.get(key, 0), faults
        return faults > before

    def count_classes(self, leaf: Leaf, counts: dict[int, int]) -> None:
        entry = self._fields[leaf.field]
        entry.classes = entry.classes or Counter()
        entry.classes.update(counts)

    def fields(self) -> list[Field]:
        for key, accumulators in self._open.items():
            path, _, channels = key
            parts = [accumulator.summary() for accumulator in accumulators]
            self._fields[path].add_values(reduce(Summary.merge, parts))
            if channels:
                parts = [part._replace(sample=b"") for part in parts]
                self._fields[path].add_channels(parts, self._counts[key])
        for entry in self._fields.values():
            for _, shape in entry.forms:
                entry.extend(shape, shape)
        return list(self._fields.values())
