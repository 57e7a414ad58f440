"""`show` as a page."""

from __future__ import annotations

from trainvet.commands.show import layout
from trainvet.commands.show.run import ShowResult
from trainvet.core.text import count
from trainvet.report.html.blocks import Page, Section
from trainvet.report.html.pictures import previews
from trainvet.report.tree.html import tree_table


def page(result: ShowResult) -> Page:
    by_dtype = (
        f"{dtype}: {count(tensors, 'tensor')}, {count(elements, 'element')}"
        for dtype, tensors, elements in layout.by_dtype(result)
    )
    facts = [("holds", " · ".join(layout.facts(result))), ("dtypes", " · ".join(by_dtype))]
    sections = [
        Section("Contents", [tree_table(result.outline, result.findings)]),
        Section("Pictures", previews(result.preview)),
    ]
    return Page(
        result.file or result.format,
        [*facts, *result.metadata.items()],
        sections,
    )
