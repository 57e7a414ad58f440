"""`extract` as a page."""

from __future__ import annotations

from trainvet.commands.extract.run import ExtractResult
from trainvet.core.paths import path_text
from trainvet.core.text import count, size_text
from trainvet.report.html.blocks import Column, Page, Section, Table, path_key


def page(result: ExtractResult) -> Page:
    lost, saved = Table([Column("path")]), Table([Column("path"), Column("saved as")])
    for path in result.lost:
        lost.add(path_text(path), mark="error", key=path_key(path))
    for path, name in zip(result.saved, result.names, strict=True):
        saved.add(path_text(path), [name], key=path_key(path))
    facts = [("from", f"{result.file or 'a live object'} ({result.format})")]
    facts.append(("holds", f"{count(len(result.saved), 'tensor')}, {size_text(result.size)}"))
    sections = [
        Section("Lost", [lost] if result.lost else [], key="any"),
        Section("Saved", [saved]),
    ]
    return Page(result.written[0], facts, sections)
