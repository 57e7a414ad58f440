"""Graphs and tensors that pile up from step to step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainvet.checks.data.epochs.memory_growth import MEMORY_GROWTH
from trainvet.checks.loop.wording import unless_crashed
from trainvet.core.text import count, size_text
from trainvet.findings import Outcomes, Severity, check
from trainvet.loop.watching.late.facts import GrownMemory, PiledGraphs

if TYPE_CHECKING:
    from trainvet.loop.observers.graphs.kept_graphs import KeptGraphs, Series

_MIN_UPDATES = 3
_FEW = 6
_DETACH_THE_STATE = "Detach the state that goes on to the next step, and drop retain_graph=True."


@check
def memory_growth(graphs: KeptGraphs) -> Outcomes:
    recorder = graphs.recorder
    if not graphs.growing and 0 < len(recorder.updates) < _MIN_UPDATES:
        yield MEMORY_GROWTH.skipped(
            unless_crashed(recorder, f"it takes {_MIN_UPDATES} updates to tell")
        )
    told = set()
    for series in graphs.growing:
        holder = series.holder
        site = holder.site if holder and holder.site else series.site
        if site in told or (holder.limit if holder else series.is_emptied):
            continue
        told.add(site)
        yield MEMORY_GROWTH(
            _message(series),
            severity=_severity(series),
            hint=_hint(series),
            step=series.step,
            origin=recorder.origin(site, "forward"),
        )


def _severity(series: Series) -> Severity:
    holder = series.holder
    if series.is_carried or (holder and holder.is_sum):
        return "warning"
    return "note" if holder is None or (series.is_emptied and series.most <= _FEW) else "warning"


def _message(series: Series) -> str:
    holder = series.holder
    what = "past steps" if series.is_training else "batches that are not trained on"
    sizes = [count(holder.nodes, "graph node")] if holder else []
    if series.size:
        sizes.append(f"at least {size_text(series.size)} of tensors")
    growth = f", and memory grows by {' and '.join(sizes)} with each" if sizes else ""
    who = _who(holder.name if holder else None)
    return f"{who} keeps the graphs of {what}: {series.most:,} were alive at once{growth}"


def _hint(series: Series) -> str:
    if series.is_carried:
        return _DETACH_THE_STATE
    if not series.is_training:
        return "Run it under `torch.no_grad()`."
    return MEMORY_GROWTH.cure


def _who(holder: str | None) -> str:
    return f"`{holder}`" if holder else "an object that is not the script's own"


@check
def piled_graphs(fact: PiledGraphs) -> Outcomes:
    yield MEMORY_GROWTH(
        f"{_who(fact.holder)} keeps the graphs of past steps, as seen from step {fact.step:,} on, "
        f"and memory grows by up to {count(fact.nodes, 'graph node')} with each",
        severity="warning" if fact.holder or fact.is_carried else "note",
        hint=_DETACH_THE_STATE if fact.is_carried else MEMORY_GROWTH.cure,
        step=fact.step,
        origin=fact.origin,
    )


@check
def grown_memory(fact: GrownMemory) -> Outcomes:
    growth = f"{fact.memory} grows by {size_text(fact.size)} with each step"
    growth += f", as seen from step {fact.step:,} on"
    yield MEMORY_GROWTH(
        f"`{fact.holder}` is never emptied, so {growth}" if fact.holder else growth,
        severity="warning" if fact.holder else "note",
        hint="Keep only the numbers that you need, or write the tensors out and empty it."
        if fact.holder
        else "Unless a cache or a buffer is still filling, look for what each step leaves behind.",
        step=fact.step,
        origin=fact.origin if fact.holder else None,
    )
