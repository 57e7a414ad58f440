"""`compare` as a page."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainvet.commands.compare import layout
from trainvet.commands.compare.run import CompareResult
from trainvet.core.text import count, rounded, size_text
from trainvet.report.html.blocks import Column, Page, Section, Table, number
from trainvet.report.html.charts import Chart, Charts, Mark, Point, curve

_MOST_CHARTS = 24


def page(result: CompareResult) -> Page:
    rows = result.checkpoints
    folder = layout.common_folder([row.file for row in rows])
    series = {
        name: [row.metrics.get(name) for row in rows] for name in layout.ordered_metrics(result)
    }
    others = {"learning rate": "lr", "weight norm": "weight_norm", "weight change": "change"}
    for title, name in others.items():
        if any(values := [getattr(row, name) for row in rows]):
            series.setdefault(title, values)
    places = {name: [getattr(row, name) for row in rows] for name in ("epoch", "step")}
    places = {name: values for name, values in places.items() if set(values) != {None}}
    columns = [
        Column(name, True, place > 1) for place, name in enumerate([*places, *series, "size"])
    ]
    table = Table([Column("file"), *columns])
    for place, row in enumerate(rows):
        is_best = result.best is not None and row.file == result.best.file
        is_first_bad = result.first_bad is not None and row.file == result.first_bad.file
        cells = [number(values[place], digits=5) for values in (*places.values(), *series.values())]
        table.add(
            row.file.removeprefix(folder),
            [] if row.error else [*cells, number(row.size, size_text(row.size or 0))],
            note=row.error or "best" * is_best or "first bad" * is_first_bad,
            mark="error" if not row.is_valid else "good" * is_best,
            key=("file", row.file),
        )
    drawn = list(_charts(result, series, places, folder))[:_MOST_CHARTS]
    facts = [
        (lead, text)
        for lead, _, text in layout.conclusions(result, lambda file: file.removeprefix(folder))
    ]
    sections = [
        Section("Curves", [Charts(drawn)] if drawn else []),
        Section("Checkpoints", [table]),
    ]
    return Page(folder or count(len(rows), "checkpoint"), facts, sections, folder=folder)


def _charts(
    result: CompareResult,
    series: dict[str, list[float | None]],
    places: dict[str, list[float | None]],
    folder: str,
) -> Iterator[Chart]:
    files = [row.file for row in result.checkpoints]
    unit, xs = "checkpoint", {file: float(place) for place, file in enumerate(files)}
    readable = sum(not row.error for row in result.checkpoints)
    best_spread = 1
    for name, values in places.items():  # whichever tells the most checkpoints apart
        known = {
            f: x for f, x in zip(files, values, strict=True) if x is not None and math.isfinite(x)
        }
        if len(known) >= readable and len({*known.values()}) > best_spread:
            unit, xs, best_spread = name, known, len({*known.values()})
    flagged = ((result.best, "best", "good"), (result.first_bad, "first bad", "error"))
    marks = [
        Mark(xs[one.file], label, style) for one, label, style in flagged if one and one.file in xs
    ]
    for name, values in series.items():
        points = [
            Point(xs[file], value, f"{file.removeprefix(folder)}: {rounded(value, 6)}")
            for file, value in zip(files, values, strict=True)
            if value is not None and file in xs
        ]
        if points:
            yield curve(name, unit, points, marks)
