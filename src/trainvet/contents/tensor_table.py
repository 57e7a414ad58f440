"""A source's tensors with their statistics, in columns and detached from the file.

A model may have 100,000 tensors, of which a report shows a few dozen. So a tensor is known by its
position, and an object is made for it only when one is asked for.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainvet.core.paths import path_json
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path
from trainvet.findings import json_value
from trainvet.stats.field_stats import Stats
from trainvet.stats.reading.measurements import Measurement, Measurements


@dataclass(slots=True, eq=False)
class TensorEntry:
    """One tensor in the result of `show`.

    Attributes:
        path: Its keys from the top of the file.
        dtype, shape, device: As saved.
        stats: Its statistics, or None if it was not read.
        unreadable: Why it has no values, or None.
    """

    path: Path
    dtype: str
    shape: tuple[int, ...]
    device: str
    layout: str = field(repr=False)
    measured: Measurement = field(repr=False)
    same_as: Path | None = field(default=None, repr=False)  # the first path with the same data
    parameter: str | None = field(default=None, repr=False)  # whose optimizer state this is

    @property
    def stats(self) -> Stats | None:
        return None if self.measured.summary is None else Stats.of(self.measured.summary)

    @property
    def unreadable(self) -> str | None:
        return self.measured.absent.reason if self.measured.absent else None

    def to_dict(self) -> dict[str, Any]:
        stats, measured = self.stats, self.measured
        entry: dict[str, Any] = {
            "path": path_json(self.path),
            "dtype": self.dtype,
            "shape": list(self.shape),
            "device": self.device,
            "stats": stats and stats.to_dict(),
        }
        if measured.absent:
            entry["unreadable"] = measured.absent.reason
        if self.layout != "strided":
            entry["layout"] = self.layout
        if measured.histogram:
            counts = list(measured.histogram)
            entry["histogram"] = {"counts": counts, "sampled": measured.is_sampled}
        if measured.values is not None:
            entry["values"] = json_value(measured.values)
        if self.same_as is not None:
            entry["same_as"] = path_json(self.same_as)
        if self.parameter is not None:
            entry["parameter"] = self.parameter
        return entry


class Form(NamedTuple):
    """What many tensors have in common."""

    dtype: str
    shape: tuple[int, ...]
    device: str
    layout: str


class TensorTable:
    """Indexing it and iterating over it make a `TensorEntry`."""

    def __init__(
        self,
        paths: list[Path],
        tensors: Sequence[Tensor],
        measured: Measurements,
        parameters: Sequence[str | None] = (),
    ) -> None:
        self.paths, self.measured, self._parameters = paths, measured, parameters
        known: dict[tuple[str, ...], int] = {}
        # For each tensor, its place in `forms`. A shape is a key as text: the file chose it.
        self.form_numbers = [
            known.setdefault((t.element.name, repr(t.shape), t.device, t.layout), len(known))
            for t in tensors
        ]
        examples = dict(zip(self.form_numbers, tensors, strict=True)).values()
        self.forms = [Form(t.dtype, t.shape, t.device, t.layout) for t in examples]
        # For a tensor with the data of an earlier one, the position of that one.
        self.same_as = {n: first for n, first in measured.same_as.items() if tensors[n].size}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, position: int) -> TensorEntry:
        first = self.same_as.get(position)
        return TensorEntry(
            self.paths[position],
            *self.forms[self.form_numbers[position]],
            self.measured[position],
            None if first is None else self.paths[first],
            self._parameters[position] if self._parameters else None,
        )

    def __iter__(self) -> Iterator[TensorEntry]:
        return map(self.__getitem__, range(len(self)))
