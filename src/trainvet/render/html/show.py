"""`show` as a page."""

from __future__ import annotations

from trainvet.contents.show import ShowResult
from trainvet.core.words import count
from trainvet.render import show
from trainvet.render.html.blocks import Page, Section
from trainvet.render.html.pictures import glimpsed
from trainvet.render.html.tree import tree_table


def page(result: ShowResult) -> Page:
    by_dtype = (
        f"{dtype}: {count(tensors, 'tensor')}, {count(elements, 'element')}"
        for dtype, tensors, elements in show.by_dtype(result)
    )
    facts = [("holds", " · ".join(show.facts(result))), ("dtypes", " · ".join(by_dtype))]
    sections = [
        Section("Contents", [tree_table(result.outline, result.findings)]),
        Section("Pictures", glimpsed(result.glimpse)),
    ]
    return Page(
        result.file or result.format,
        [*facts, *result.metadata.items()],
        sections,
        show.checked(result),
    )
