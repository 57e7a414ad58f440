"""`trace` as a page."""

from __future__ import annotations

from trainvet.commands.trace import layout
from trainvet.commands.trace.run import TraceResult
from trainvet.report import loader
from trainvet.report.html.blocks import Page, Section
from trainvet.report.html.config import config_section
from trainvet.report.html.pictures import previews
from trainvet.report.tree.html import tree_table


def page(result: TraceResult) -> Page:
    sections, numbers = [], layout.shown_batches(result, False)
    for number in numbers:
        for step in (result.batches[number], *result.batches[number].stages):
            findings = [f for f in result.findings if (f.batch, f.stage) == (number, step.name)]
            table = tree_table(step.shown.outline, findings, number, step.name)
            title = layout.step_title(step, number)
            blocks = [table, *previews(step.shown.preview, is_batch=True)]
            seconds, key = loader.duration(step.seconds), ("batch", number, step.name)
            sections.append(Section(title[0].upper() + title[1:], blocks, seconds, key))
    facts = [*loader.facts(result.about), ("set-up", loader.duration(result.setup_seconds))]
    if len(numbers) < len(result.batches):
        facts.append(("shown", f"{len(numbers)} of {len(result.batches):,} batches"))
    return Page(
        result.about.target,
        facts,
        [*sections, config_section(result.about)],
    )
