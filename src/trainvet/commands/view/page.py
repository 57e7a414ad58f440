"""`view` as a page."""

from __future__ import annotations

from trainvet.commands.view.run import ViewResult
from trainvet.report import loader
from trainvet.report.html.blocks import Page, Section, path_key
from trainvet.report.html.config import config_section
from trainvet.report.html.pictures import Pictures


def page(result: ViewResult) -> Page:
    sections = []
    for number, sheet in enumerate(result.sheets):
        keys = [path_key(panel.path, number if result.about else None) for panel in sheet.panels]
        title, note = (
            (f"Batch {number}", sheet.title.rpartition(" · ")[2])
            if result.about
            else ("Pictures", "")
        )
        sections.append(Section(title, [Pictures(sheet.panels, keys)], note))
    facts = loader.facts(result.about) if result.about else []
    if len(result.sheets) < result.batches:
        facts.append(("shown", f"the first {len(result.sheets):,} of {result.batches:,} batches"))
    return Page(
        result.source or "a live batch",
        facts,
        [*sections, config_section(result.about)],
    )
