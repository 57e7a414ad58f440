"""`diff` as a page."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trainvet.commands.diff import layout
from trainvet.commands.diff.run import Change, DiffResult
from trainvet.core.paths import path_text
from trainvet.core.text import natural_key, rounded
from trainvet.core.tree import Path
from trainvet.report.html import charts
from trainvet.report.html.blocks import Column, Facts, Page, Section, Table, bar, number, path_key
from trainvet.report.terminal import Terminal

_MOST_BARS = 400
_WIDE = Terminal(600, shows_all=True)


def page(result: DiffResult) -> Page:
    weights, states = layout.weights_and_states(result)
    forms = [(m.path, f"{layout.form(m.a)} → {layout.form(m.b)}") for m in result.mismatched]
    same = "Equal within the tolerance" if any(result.tolerance) else "Identical"
    sections = [
        Section(
            "Change by layer",
            _by_layer(weights, result),
            "the largest relative change of each layer's tensors",
        ),
        Section("Changed tensors", _changes(weights, result)),
        Section("Optimizer state", _changes(states, result)),
        Section("Other dtype or shape", _listed(forms)),
        Section(
            "Other values", _listed([(v.path, layout.two_values(v, _WIDE)) for v in result.values])
        ),
        Section("Only in A", _listed([(path, "") for path in result.only_a])),
        Section("Only in B", _listed([(path, "") for path in result.only_b])),
        Section(same, _listed([(path, "") for path in result.unchanged])),
    ]
    sides = [(side, file or "a live object") for side, file in (("A", result.a), ("B", result.b))]
    facts = [*sides, *(("", text) for text in layout.how_matched(result))]
    title = " → ".join(file.rstrip("/").rpartition("/")[2] for _, file in sides)
    return Page(title, facts, sections)


def _by_layer(changes: Sequence[Change], result: DiffResult) -> list[charts.Charts | Table | Facts]:
    def layer(path: Path) -> str:
        return path_text(path).rpartition(".")[0] or path_text(path)

    largest: dict[str, float] = {}
    for change in changes:
        if change.rel_l2 is not None and math.isfinite(change.rel_l2):
            largest[layer(change.path)] = max(largest.get(layer(change.path), 0), change.rel_l2)
    if not any(largest.values()):
        return []
    homes = {change.path[:-1] for change in changes}
    # A frozen layer is as telling as one that moved.
    largest = {layer(path): 0.0 for path in result.unchanged if path[:-1] in homes} | largest
    names, top = sorted(largest, key=natural_key), max(largest.values())
    table = Table([Column("layer"), Column("relative L2", True)])
    for name in names:
        table.add(name or "(the whole)", [bar(largest[name], largest[name] / top)])
    if len(names) <= 30:
        return [table]
    step = -(-len(names) // _MOST_BARS)
    peaks = [max(names[n : n + step], key=largest.__getitem__) for n in range(0, len(names), step)]
    tips = [f"{name}: {rounded(largest[name])}" for name in peaks]
    chart = charts.bars(
        "relative L2", "layer, by name", 0, len(names), [largest[n] for n in peaks], tips
    )
    return [charts.Charts([chart]), table]


def _changes(changes: Sequence[Change], result: DiffResult) -> list[Table]:
    titles = ("relative L2", "max abs", "cosine", "NaN, Inf")
    table = Table([Column("tensor"), *(Column(t, True, t == "cosine") for t in titles)])
    top = max((c.rel_l2 for c in changes if c.rel_l2 and math.isfinite(c.rel_l2)), default=1)
    for change in changes:
        share = change.rel_l2 / top if change.rel_l2 and math.isfinite(change.rel_l2) else 0
        cells = [
            bar(change.rel_l2, share),
            number(change.max_abs, digits=3),
            number(change.cosine, digits=6),
            number(change.non_finite or None),
        ]
        table.add(
            layout.change_name(change, result),
            cells,
            mark="error" * bool(change.non_finite),
            key=path_key(change.path),
        )
    return [table] if changes else []


def _listed(rows: Sequence[tuple[Path, str]]) -> list[Table]:
    table = Table([Column("path"), Column("")])
    for path, note in rows:
        table.add(path_text(path) or "(the whole)", note=note, key=path_key(path))
    return [table] if rows else []
