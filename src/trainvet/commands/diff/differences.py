"""What differs between two sources. An object for each tensor is made only when asked for."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from trainvet.commands.diff.roles import Role
from trainvet.core.paths import path_json
from trainvet.core.tree import Path
from trainvet.findings import json_value
from trainvet.stats.pairs.difference import DifferenceTable, cosine_of, rel_l2_of


class Change(NamedTuple):
    """How a tensor changed, over the elements that are finite in both. None means undefined."""

    path: Path
    max_abs: float | None
    rel_l2: float | None
    cosine: float | None
    non_finite: int

    @property
    def is_from_zero(self) -> bool:
        """Whether it was all zero in A, so that no change is relative."""
        return self.rel_l2 == math.inf and self.cosine is None


class Unequal(NamedTuple):
    """Two values, or two tensors' dtypes and shapes."""

    path: Path
    a: Any
    b: Any


class Mismatch(NamedTuple):
    path: Path
    dtype_a: str
    shape_a: tuple[int, ...]
    dtype_b: str
    shape_b: tuple[int, ...]

    def unequal(self) -> Unequal:
        a, b = ({"dtype": dtype, "shape": list(shape)} for dtype, shape in (self[1:3], self[3:]))
        return Unequal(self.path, a, b)


class PairedTensors(NamedTuple):
    """The tensors that both sides have. Each is known by its number in the first three."""

    paths: Sequence[Path]
    roles: Sequence[Role]
    figures: DifferenceTable
    changed: Sequence[int]  # in the order of the report
    unmeasured: Sequence[int]  # whose values were not compared
    non_finite_in_both: Sequence[int]  # parameters with NaN or Inf that did not change

    def change(self, number: int) -> Change:
        first, second, product, gap, max_abs, finite, non_finite, *_ = self.figures.row(number)
        figures = rel_l2_of(first, gap), cosine_of(first, second, product), int(non_finite)
        return Change(self.paths[number], max_abs if finite else None, *figures)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Differences:
    tensors: PairedTensors
    unchanged: tuple[Path, ...]
    only_a: tuple[Path, ...]
    only_b: tuple[Path, ...]
    mismatches: tuple[Mismatch, ...]
    values: tuple[Unequal, ...]
    is_only_cast: bool  # they differ, and in nothing but casts

    @cached_property
    def changed(self) -> tuple[Change, ...]:
        return tuple(map(self.tensors.change, self.tensors.changed))

    @cached_property
    def mismatched(self) -> tuple[Unequal, ...]:
        return tuple(mismatch.unequal() for mismatch in self.mismatches)

    @property
    def identical(self) -> int:
        return len(self.unchanged)

    @property
    def differs(self) -> bool:
        return any((self.tensors.changed, self.only_a, self.only_b, self.mismatches, self.values))

    def as_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Differences)}

    def _json(self) -> dict[str, Any]:
        def entries(listed: Iterable[Unequal]) -> list[dict[str, Any]]:
            return [
                {"path": path_json(p), "a": json_value(a), "b": json_value(b)} for p, a, b in listed
            ]

        return {
            "differs": self.differs,
            "identical": self.identical,
            "changed": [_change_json(self.tensors.change(n)) for n in self.tensors.changed],
            "only_a": [path_json(path) for path in self.only_a],
            "only_b": [path_json(path) for path in self.only_b],
            "mismatched": entries(mismatch.unequal() for mismatch in self.mismatches),
            "values": entries(self.values),
        }


def _change_json(change: Change) -> dict[str, Any]:
    return {
        "path": path_json(change.path),
        "max_abs": json_value(change.max_abs),
        "rel_l2": json_value(change.rel_l2),
        "cosine": change.cosine,
        "non_finite": change.non_finite,
    }
