"""The report of `trace`."""

from collections.abc import Iterator

from trainvet.commands.scripts.layout import script_sections
from trainvet.commands.trace.run import Step, TraceResult
from trainvet.report import blocks
from trainvet.report.blocks import Medium, Paragraph, Report, Row, Section
from trainvet.report.loaders import config_section, duration, loader_facts
from trainvet.report.thumbnails import previews
from trainvet.report.tokens import passage_blocks


def layout(result: TraceResult) -> Report:
    facts = loader_facts(result.description, Row("set-up", text=duration(result.setup_seconds)))
    return Report(result.description.target, [facts], _sections(result))


def _sections(result: TraceResult) -> Iterator[Section]:
    for number, batch in enumerate(result.batches):
        for step in (batch, *batch.stages):
            yield Section(
                f"batch {number} after {step.name}" if step.name else f"batch {number}",
                _step_blocks(result, number, step),
                duration(step.seconds),
                Medium.FULL_TEXT if step.is_omitted else Medium.ANY,
                key=("batch", number, step.name),
            )
    omitted = blocks.Omitted(
        sum(not b.is_omitted for b in result.batches), len(result.batches), "batch"
    )
    yield Section("", [omitted], media=Medium.SHORT_TEXT | Medium.PAGE)
    if result.saved:
        yield Section("", [Paragraph(f"Saved batch 0 to {result.saved}", overflow="break")])
    yield from script_sections(result)
    yield config_section(result.description)


def _step_blocks(result: TraceResult, number: int, step: Step) -> Iterator[blocks.Block]:
    findings = [f for f in result.findings if (f.batch, f.stage) == (number, step.name)]
    yield blocks.Tree(step.shown.outline, findings, number, step.name)
    yield from passage_blocks(step.passages, result.tokenizer)
    yield blocks.Only(Medium.PAGE, previews(step.shown.preview, is_batch=True))
