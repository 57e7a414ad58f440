"""`dryload` as a page."""

from __future__ import annotations

from collections.abc import Iterable

from trainvet.commands.dryload.run import DryloadResult
from trainvet.core.paths import path_text
from trainvet.core.text import count, percent, rounded
from trainvet.report.html.blocks import Column, Page, Section, Table


def _section(title: str, code: str, rows: Iterable[tuple[str, str]], first: str = "key") -> Section:
    table = Table([Column(first), Column("")])
    for label, note in rows:
        table.add(label, note=note)
    return Section(title, [table] if table.rows else [], key=("code", code))


def page(result: DryloadResult) -> Page:
    shapes = ((m["key"], f"saved {m['saved']}, live {m['live']}") for m in result.mismatched)
    rates = (", ".join(rounded(rate, 6) for rate in group) for group in result.next_rates)
    sections = [
        _section("Other shapes", "shape-mismatch", shapes),
        _section("Missing from the file", "missing-keys", ((key, "") for key in result.missing)),
        _section("Not in the model", "unexpected-keys", ((key, "") for key in result.unexpected)),
        _section("Tied, and loaded under another name", "", ((key, "") for key in result.tied)),
        _section(
            "Next rates", "lr-mismatch", ((str(n), text) for n, text in enumerate(rates)), "group"
        ),
    ]
    facts = [
        ("into", f"{result.target}, {count(result.values, 'value')}"),
        ("weights at", path_text(tuple(result.path))),
    ]
    share = f"{percent(result.loaded_values, result.values)} would load"
    headline = share, "good" if result.loaded_fraction == 1 else "error"
    return Page(result.file or "a live checkpoint", facts, sections, headline=headline)
