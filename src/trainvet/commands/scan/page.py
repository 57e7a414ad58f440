"""`scan` as a page."""

from __future__ import annotations

from trainvet.commands.scan import layout
from trainvet.commands.scan.run import ScanResult
from trainvet.core.paths import path_text
from trainvet.core.text import listing
from trainvet.report.html.blocks import Column, Page, Section, Table, marks, number, path_key


def page(result: ScanResult) -> Page:
    files = Table([Column("file"), Column("findings")])
    found: dict[str | None, list[tuple[str, str]]] = {}
    for finding in result.findings:
        found.setdefault(finding.file, []).append((finding.code, finding.severity))
    for file in result.flagged:
        own = found.get(file, [("", "warning")])
        files.add(file, [", ".join(code for code, _ in own)], mark=own[0][1], key=("file", file))
    minor = ("files", "dtype", "min", "max")
    tensors = Table(
        [
            Column("path"),
            *(Column(t, t not in ("dtype", "shape"), t in minor) for t in layout.TITLES),
        ]
    )
    channels = Table(
        [Column("path"), *(Column(title, True) for title in ("mean", "std", "min", "max"))]
    )
    severities = marks(result.findings)
    for tensor in result.tensors:
        name, texts, stats = (
            path_text(tensor.path) or "(the whole)",
            layout.cells(tensor),
            tensor.stats,
        )
        figures = (
            (stats.min, stats.max, stats.mean, stats.std, stats.nan, stats.inf) if stats else ()
        )
        row = [number(tensor.count), *texts[1:3], *map(number, figures, texts[3:])]
        tensors.add(
            name, row, mark=severities.get(repr(tensor.path), ""), key=path_key(tensor.path)
        )
        if tensor.channels:
            channels.add(name)
        for place, own_stats in enumerate(tensor.channels or ()):
            values = (own_stats.mean, own_stats.std, own_stats.min, own_stats.max)
            channels.add(
                str(place), [number(v, digits=6) for v in values], depth=1, path=f"{name} {place}"
            )
    tables = (
        ("Files to look at", files),
        ("All files together", tensors),
        ("By channel", channels),
    )
    sections = [Section(title, [table] if table.rows else []) for title, table in tables]
    return Page(
        listing(result.paths, 3),
        [("holds", layout.facts(result))],
        sections,
    )
