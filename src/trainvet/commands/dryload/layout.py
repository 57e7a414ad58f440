"""`dryload` in the terminal. The findings name the keys in groups, and --all lists each."""

from __future__ import annotations

from collections.abc import Iterator

from trainvet.commands.dryload.run import DryloadResult
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.paths import path_text
from trainvet.core.text import count, percent, rounded
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.terminal import Line, Terminal

_MOST_RATE_LINES = 6


def draw(result: DryloadResult, terminal: Terminal) -> Iterator[Line]:
    yield from terminal.whole(f"{result.file or 'a live checkpoint'} → {result.target}", "bold")
    source = f", from {path_text(tuple(result.path))}" if result.path else ""
    yield from terminal.wrap(
        f" of the model's {count(result.values, 'value')} would load{source}",
        2,
        lead=[(percent(result.loaded_values, result.values), _style(result))],
    )
    if result.tied:
        yield from terminal.wrap(
            f"Tied, and loaded under another name: {summarize_names(result.tied)}. A plain "
            "load_state_dict needs strict=False for that.",
            style="dim",
        )
    yield from _next_rates(result, terminal)
    if terminal.shows_all:
        yield from _every_key(result, terminal)
    yield from draw_findings(result, terminal)
    yield from draw_verdict(result, terminal)


def _style(result: DryloadResult) -> str:
    return "good" if result.loaded_fraction == 1 else "error"


def _next_rates(result: DryloadResult, terminal: Terminal) -> Iterator[Line]:
    alike: dict[str, list[str]] = {}
    for number, rates in enumerate(result.next_rates):
        alike.setdefault(", ".join(rounded(rate, 6) for rate in rates), []).append(str(number))
    if alike:
        yield []
        yield [("next rates", "bold")]
    shown = list(alike.items())[: None if terminal.shows_all else _MOST_RATE_LINES]
    for rates_text, numbers in shown:
        label = "all groups" if len(alike) == 1 else f"group {summarize_names(numbers)}"
        yield from terminal.wrap(rates_text, 4, lead=[(f"  {label}  ", "dim")])
    if len(shown) < len(alike):
        yield [(f"  … {len(alike) - len(shown):,} more (--all)", "dim")]


def _every_key(result: DryloadResult, terminal: Terminal) -> Iterator[Line]:
    shapes = [f"{m['key']}  saved {m['saved']}, live {m['live']}" for m in result.mismatched]
    kinds = {"missing": result.missing, "unexpected": result.unexpected, "mismatched": shapes}
    for title, keys in kinds.items():
        if keys:
            yield []
            yield [(title, "bold")]
            yield from ([(f"  {key}", "")] for key in keys)
