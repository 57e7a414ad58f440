"""`info` as a page."""

from __future__ import annotations

from trainvet.commands.info import layout
from trainvet.commands.info.run import InfoResult
from trainvet.report.html.blocks import Column, Page, Section, Table, path_key
from trainvet.report.terminal import Terminal


def page(result: InfoResult) -> Page:
    overview = layout.overview(result, Terminal(shows_all=True))
    facts = [("is", " · ".join(layout.facts(result))), ("chosen as", result.chosen or "")]
    facts += [(label.strip(), text + remark) for label, text, remark in overview]
    sections = []
    for title, entries, _ in layout.blocks(result):
        table = Table([Column("name"), Column("value")])
        for label, text, remark in entries:
            table.add(label, note=text + remark, key=path_key((label,)))
        sections.append(Section(title, [table] if entries else []))
    return Page(result.file or "a live checkpoint", facts, sections)
