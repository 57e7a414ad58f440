"""What a page is made of. The template draws a block by its `kind`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from trainvet.core.text import rounded
from trainvet.findings.finding import Finding
from trainvet.report.terminal import Terminal

# Control characters and changes of writing direction become escapes, as in the terminal.
visible = Terminal().safe


@dataclass(slots=True)
class Facts:
    kind: ClassVar[str] = "facts"
    rows: Sequence[tuple[str, str]]


@dataclass(slots=True)
class Column:
    title: str
    is_number: bool = False
    is_minor: bool = False  # left out on a narrow screen


@dataclass(slots=True)
class Table:
    """Rows that fold, filter and sort. The script draws only those in sight."""

    kind: ClassVar[str] = "table"
    columns: Sequence[Column]
    rows: list[dict[str, Any]] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)  # by which findings name each row
    id: str = ""

    def add(
        self,
        label: str,
        cells: Iterable[Any] = (),
        *,
        depth: int = 0,
        path: str | None = None,
        note: str = "",
        mark: str = "",
        key: Hashable = None,
    ) -> None:
        """A cell is text, a `number`, a `bar`, or a `histogram`. `note` fills the columns left."""
        row = {
            "label": visible(label),
            "cells": [visible(cell) if isinstance(cell, str) else cell for cell in cells],
            "depth": depth,
            "path": None if path in (None, label) else visible(path or ""),
            "note": visible(note),
            "mark": mark,
        }
        self.rows.append({name: value for name, value in row.items() if value or name == "label"})
        self.keys.append(key)

    def data(self) -> dict[str, Any]:
        columns = [[visible(c.title), c.is_number, c.is_minor] for c in self.columns]
        return {"columns": columns, "rows": self.rows}


def number(value: float | None, text: str | None = None, digits: int = 4) -> Any:
    if value is None:
        return ""
    if text is None:
        text = f"{value:,}" if isinstance(value, int) else rounded(value, digits)
    # NaN and Inf sort to the far end, where one looks for trouble.
    is_finite = abs(value) < 1e308 if isinstance(value, int) else math.isfinite(value)
    return {"text": visible(text), "value": value if is_finite else 1.7e308}


def bar(value: float | None, share: float) -> Any:
    return (
        ""
        if value is None
        else {**number(value, digits=3), "share": round(min(max(share, 0), 1), 3)}
    )


def histogram(counts: Sequence[float] | None, is_sampled: bool = False) -> Any:
    if not (counts and any(counts)):
        return ""
    return {"bins": [math.ceil(16 * n / max(counts)) for n in counts], "sampled": is_sampled}


@dataclass(slots=True)
class Section:
    title: str
    blocks: list[Any]
    note: str = ""
    key: Hashable = None  # by which findings name it
    id: str = ""


@dataclass(slots=True)
class Page:
    title: str
    facts: Sequence[tuple[str, str]]
    sections: list[Section]
    headline: tuple[str, str] | None = None  # the answer in a few words, and its style
    folder: str = ""  # which the findings' files need not repeat
    _places: dict[Hashable, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.sections = [section for section in self.sections if section.blocks]
        for place, section in enumerate(self.sections):
            section.id = f"s{place}"
            self._places.setdefault(section.key, section.id)
            for inner, block in enumerate(section.blocks):
                if hasattr(block, "keys"):
                    block.id = f"t{place}_{inner}"
                    for row, key in enumerate(block.keys):
                        self._places.setdefault(key, f"{block.id}-{row}")
        self._places.pop(None, None)

    def place_of(self, finding: Finding) -> str | None:
        """The id of what a finding is about: its sample, file, path, code or batch."""
        path = repr(finding.path)
        keys = (
            *(("sample", sample) for sample in (finding.samples or ())[:1]),
            ("file", finding.file),
            ("path", finding.batch, finding.stage, path),
            ("path", None, None, path),
            ("code", finding.code),
            ("batch", finding.batch, finding.stage),
            "any",
        )
        return next((self._places[key] for key in keys if key in self._places), None)


def path_key(path: object, batch: int | None = None, stage: str | None = None) -> Hashable:
    return "path", batch, stage, repr(path)


def marks(findings: Iterable[Finding]) -> dict[str, str]:
    """The gravest severity at each path. Findings come with the gravest first."""
    return {repr(f.path): f.severity for f in reversed(list(findings)) if f.path is not None}
