"""`trace` in the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from trainvet.commands.trace.run import MOST_SHOWN, Step, TraceResult
from trainvet.core.text import count
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.loader import draw_about, duration
from trainvet.report.terminal import Line, Terminal
from trainvet.report.tree.text import draw_tree


def shown_batches(result: TraceResult, shows_all: bool) -> list[int]:
    """The first few, and the first few with findings."""
    numbers = range(len(result.batches))
    guilty = sorted({f.batch or 0 for f in result.findings if f.severity != "note"})
    return list(numbers) if shows_all else sorted({*numbers[:MOST_SHOWN], *guilty[:MOST_SHOWN]})


def step_title(step: Step, number: int) -> str:
    return f"batch {number}" + (f" after {step.name}" if step.name else "")


def draw(result: TraceResult, terminal: Terminal) -> Iterator[Line]:
    yield from draw_about(result.about, terminal)
    yield [("  set-up   ", "dim"), (duration(result.setup_seconds), "")]
    numbers = shown_batches(result, terminal.shows_all)
    for number in numbers:
        for step in (result.batches[number], *result.batches[number].stages):
            findings = [f for f in result.findings if (f.batch, f.stage) == (number, step.name)]
            yield []
            yield [(step_title(step, number), "bold"), (f"  {duration(step.seconds)}", "dim")]
            yield from draw_tree(step.shown.outline, findings, terminal)
    if rest := len(result.batches) - len(numbers):
        yield []
        yield [(f"… and {count(rest, 'more batch')} (--all)", "dim")]
    if result.saved:
        yield []
        yield from terminal.whole(f"Saved batch 0 to {result.saved}")
    yield from draw_findings(result, terminal)
    yield from draw_verdict(result, terminal)
