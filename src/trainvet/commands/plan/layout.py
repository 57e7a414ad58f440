"""`plan` in the terminal."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainvet.commands.plan.run import PlanResult
from trainvet.conventions.layer_names import fold_names
from trainvet.core.text import count, listing, rounded
from trainvet.report.chart import draw_chart
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.terminal import Line, Terminal

_MOST_NAMES = 24
_MOST_GROUPS = 12
_MOST_CHARTS = 3


def draw(result: PlanResult, terminal: Terminal) -> Iterator[Line]:
    yield from terminal.whole(result.target, "bold")
    sizes = (f"{size:,} {kind}" for kind, size in result.parameters.items())
    yield from terminal.wrap(f"{result.model} · parameters: {', '.join(sizes)}")
    if result.frozen:
        yield []
        yield [("frozen", "bold")]
        yield from _names(result.frozen, 2, terminal)
    if result.optimizer:
        yield []
        yield [(result.optimizer, "bold"), (f", {count(len(result.groups), 'group')}", "")]
        yield from _groups(result, terminal)
    if result.scheduler:
        yield from _curves(result, terminal)
    elif result.optimizer:
        yield []
        yield [("No scheduler: the rates are constant.", "")]
    yield from draw_findings(result, terminal)
    yield from draw_verdict(result, terminal)


def _names(names: list[str], indent: int, terminal: Terminal) -> Iterator[Line]:
    folded = names if terminal.shows_all else fold_names(names)
    is_cut = len(folded) > _MOST_NAMES and not terminal.shows_all
    text = f"{listing(folded, _MOST_NAMES)} (--all)" if is_cut else ", ".join(folded)
    yield from terminal.wrap(text, indent, "dim")


def _groups(result: PlanResult, terminal: Terminal) -> Iterator[Line]:
    shown = result.groups if terminal.shows_all else result.groups[:_MOST_GROUPS]
    for number, group in enumerate(shown):
        names = group["params"]
        held = f"{count(group['size'], 'value')} in {count(len(names), 'tensor')}"
        rates = f"lr {rounded(group['lr'], 6)}, weight_decay {rounded(group['weight_decay'], 6)}"
        lead = [(f"  group {number}  ", "bold")]
        yield from terminal.wrap(f"{rates}, {held if names else 'empty'}", 4, lead=lead)
        if names:
            yield from _names(names, 4, terminal)
    if rest := len(result.groups) - len(shown):
        yield [(f"  … {rest:,} more groups (--all)", "dim")]


def _curves(result: PlanResult, terminal: Terminal) -> Iterator[Line]:
    """Groups whose curves differ only in height share a chart."""
    shapes: dict[tuple[float, ...], list[int]] = {}
    for number, rates in enumerate(result.rates):
        if result.groups[number]["params"]:
            top = max(rates) or 1.0
            shape = tuple(round(rate / top, 6) for rate in rates[:: len(rates) // 500 + 1])
            shapes.setdefault(shape, []).append(number)
    charts = list(shapes.values())
    for first, *others in charts if terminal.shows_all else charts[:_MOST_CHARTS]:
        rates, unit = result.rates[first], result.unit
        alike = f" (same shape: {listing([str(n) for n in others])})" if others else ""
        yield []
        title = f", group {first}{alike}" if len(result.groups) > 1 else ""
        yield from terminal.wrap(
            f", {count(len(rates), unit)}{title}", 2, lead=[(result.scheduler or "", "bold")]
        )
        peak = max(rates)
        if min(rates) == peak:
            yield [(f"  {rounded(peak)} throughout", "")]
            continue
        if peak > 0 and all(map(math.isfinite, rates)):
            yield from draw_chart(rates, unit, terminal)
        at = rates.index(peak)
        rise = f", peaks at {rounded(peak)} in {unit} {at:,}" * (peak > 1.000001 * rates[0])
        yield from terminal.wrap(
            f"starts at {rounded(rates[0])}{rise}, ends at {rounded(rates[-1])}", 2
        )
    if len(charts) > _MOST_CHARTS and not terminal.shows_all:
        yield [(f"… {len(charts) - _MOST_CHARTS:,} more curves (--all)", "dim")]
