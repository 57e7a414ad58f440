"""`compare` in the terminal."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from trainvet.checkpoints.ranking import Row, ranked_metrics
from trainvet.commands.compare.run import CompareResult
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, rounded, size_text
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.terminal import BARS, Line, Span, Terminal

_MOST_TREND_WIDTH = 30
_MOST_TRENDS = 12
_LEAST_NAME_WIDTH = 16
Column = tuple[str, list[Span]]


def draw(result: CompareResult, terminal: Terminal) -> Iterator[Line]:
    rows = result.checkpoints
    folder = common_folder([row.file for row in rows])

    def short(file: str) -> str:
        return file.removeprefix(folder)

    if folder:
        yield from terminal.whole(folder, "bold")
    is_placed = any(row.epoch is not None or row.step is not None for row in rows)
    order = "in training order" if is_placed else "by name, since none has an epoch or a step"
    yield from terminal.wrap(f"{count(len(rows), 'checkpoint')}, {order}")
    yield []
    names = ordered_metrics(result)
    yield from _table(result, names, short, terminal)
    yield from _trends(rows, names, terminal)
    yield []
    for lead, style, text in conclusions(result, short):
        yield from terminal.wrap(text, 2 * bool(lead), lead=[(f"{lead}: ", style)] * bool(lead))
    shortened = tuple(replace(f, file=f.file and short(f.file)) for f in result.findings)
    yield from draw_findings(replace(result, findings=shortened), terminal)
    yield from draw_verdict(result, terminal)


def ordered_metrics(result: CompareResult) -> list[str]:
    chosen = result.best and result.best.metric
    return sorted(
        ranked_metrics(result.checkpoints),
        key=lambda name: (name != chosen, name.startswith("best_")),
    )


def common_folder(files: Sequence[str]) -> str:
    folders = (file.rstrip(os.sep).split(os.sep)[:-1] for file in files)
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))
    return "".join(parts[0] + os.sep for parts in shared)


def _column(title: str, values: Sequence[float | None], digits: int = 4) -> list[Column]:
    """None where no row has a value."""
    if all(value is None for value in values):
        return []
    finite = {value for value in values if value is not None and math.isfinite(value)}
    while 4 <= digits < 7 and len({rounded(value, digits) for value in finite}) < len(finite):
        digits += 1
    texts = [
        "" if v is None else f"{v:,}" if isinstance(v, int) else rounded(v, digits) for v in values
    ]
    return [(title, [(text, "error" if text.endswith(("nan", "inf")) else "") for text in texts])]


def _table(
    result: CompareResult, names: list[str], short: Callable[[str], str], terminal: Terminal
) -> Iterator[Line]:
    rows = result.checkpoints
    lead = [*_column("epoch", [r.epoch for r in rows]), *_column("step", [r.step for r in rows])]
    metrics = [c for name in names for c in _column(name, [r.metrics.get(name) for r in rows])]
    deep = [
        *_column("norm", [r.weight_norm for r in rows]),
        *_column("change", [r.change for r in rows], 3),
    ]
    extra = [
        *_column("lr", [r.lr for r in rows], 3),
        ("size", [("" if r.size is None else size_text(r.size), "dim") for r in rows]),
    ]
    files = [short(row.file) for row in rows]

    def width_of(columns: list[Column]) -> int:
        return sum(
            2 + max(terminal.measure(title), *(len(text) for text, _ in cells))
            for title, cells in columns
        )

    # Names give way down to a third of the width; then the lesser metrics do, then size and rate.
    wanted = max(map(terminal.measure, files))
    least = min(wanted, max(terminal.width // 3, _LEAST_NAME_WIDTH))
    left_out = []
    while (
        not terminal.shows_all
        and 2 + least + width_of(lead + metrics + deep + extra) > terminal.width
        and (len(metrics) > 1 or extra)
    ):
        left_out.append((metrics if len(metrics) > (2 if extra else 1) else extra).pop()[0])
    columns = lead + metrics + deep + extra
    room = wanted if terminal.shows_all else max(terminal.width - 2 - width_of(columns), least)

    table: list[list[Span]] = [[("  file", "dim"), *((title, "dim") for title, _ in columns)]]
    for number, (row, file) in enumerate(zip(rows, files, strict=True)):
        is_best = result.best is not None and row.file == result.best.file
        mark, style = (
            ("!", "error") if not row.is_valid else ("*", "good") if is_best else (" ", "")
        )
        name = file if terminal.measure(file) <= room else "…" + file[3 - room :]
        table.append([(f"{mark} {name}", style), *(cells[number] for _, cells in columns)])
    lines = terminal.table(table, right=range(1, len(columns) + 1))
    yield next(lines)
    for row, line in zip(rows, lines, strict=True):
        yield line
        if row.error:
            yield terminal.fit([(f"    {row.error}", "error")])
    if left_out:
        yield from terminal.wrap(f"No room for {listing(left_out[::-1], 8)} (--all).", 0, "dim")


def _trends(rows: Sequence[Row], names: list[str], terminal: Terminal) -> Iterator[Line]:
    series = {name: [row.metrics[name] for row in rows if name in row.metrics] for name in names}
    table = [
        [
            (name, ""),
            (_sparkline(values), "chart"),
            (f"{rounded(values[0], 4)} → {rounded(values[-1], 4)}", ""),
        ]
        for name, values in series.items()
        if len(values) > 1
    ]
    if table:
        yield []
        yield from map(
            terminal.fit,
            terminal.table(table if terminal.shows_all else table[:_MOST_TRENDS], indent=2),
        )


def _sparkline(values: list[float]) -> str:
    """A long series shows the last value of each stretch. `!` is NaN or Inf."""
    width = min(len(values), _MOST_TREND_WIDTH)
    shown = [values[(n + 1) * len(values) // width - 1] for n in range(width)]
    finite = [value / 2 for value in shown if math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)
    levels = (
        round((v / 2 - low) / ((high - low) or 1) * (len(BARS) - 1)) if math.isfinite(v) else None
        for v in shown
    )
    return "".join("!" if level is None else BARS[level] for level in levels)


def conclusions(
    result: CompareResult, short: Callable[[str], str]
) -> Iterator[tuple[str, str, str]]:
    """Each has a lead, its style, and the text."""
    if best := result.best:
        having = sum(best.metric in row.metrics for row in result.checkpoints)
        files = len(result.checkpoints)
        scope = f" Only {having} of {files} files record it." if having < files else ""
        score = f"{best.metric} {rounded(best.value, 6)}"
        yield ("Best", "good", f"{short(best.file)}, with {score} ({best.reason}).{scope}")
    else:
        yield ("Best", "bold", "none can be named, since no sound file has a usable metric.")
    if bad := result.first_bad:
        yield ("First bad", "error", f"{short(bad.file)}, at {path_text(bad.path)}.")
        yield ("Last good", "good", _advice(result, short))
    elif result.all_clear:
        yield ("", "", result.all_clear)


def _advice(result: CompareResult, short: Callable[[str], str]) -> str:
    if result.last_good is None or result.resume_from is None:
        return "none before it."
    if result.resume_from == result.last_good:
        return f"{short(result.last_good)}. Resume from there."
    return (
        f"{short(result.last_good)}, but its weights had already blown up. "
        f"Resume from {short(result.resume_from)}."
    )
