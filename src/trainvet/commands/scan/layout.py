"""`scan` in the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainvet.commands.scan.fields import Merged, shape_text
from trainvet.commands.scan.run import ScanResult
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, percent, rounded, size_text
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.terminal import Line, Terminal
from trainvet.report.tree.cells import figures_of, is_whole_dtype

TITLES = ("files", "dtype", "shape", "min", "max", "mean", "std", "NaN", "Inf")
_MOST_ROWS = 60
_MOST_CHANNELS = 8


def facts(result: ScanResult) -> str:
    paths = count(len(result.tensors), "tensor path")
    recalled = [f"{result.from_journal:,} from the journal"] * bool(result.from_journal)
    return " · ".join([count(result.files, "file"), size_text(result.size), paths, *recalled])


def cells(tensor: Merged) -> list[str]:
    """As TITLES."""
    summary, shares = tensor.summary, ["", ""]
    figures: Sequence[str] = [""] * 4
    if summary:
        total = summary.finite + summary.nan + summary.inf
        shares = [f"{n:,} ({percent(n, total)})" if n else "" for n in (summary.nan, summary.inf)]
        if summary.finite:
            figures = figures_of(summary, is_whole=is_whole_dtype(str(tensor.dtype)))
    return [f"{tensor.count:,}", str(tensor.dtype), shape_text(tensor.shape), *figures, *shares]


def by_channel(tensor: Merged, most: int) -> Iterator[str]:
    for name in ("mean", "std") if tensor.channels else ():
        values = [getattr(channel, name) for channel in tensor.channels or ()]
        texts = ["-" if value is None else rounded(value, 4) for value in values]
        yield f"{name} by channel: {listing(texts, most)}"


def draw(result: ScanResult, terminal: Terminal) -> Iterator[Line]:
    yield from terminal.whole(listing(result.paths, 3), "bold")
    yield from terminal.wrap(facts(result))
    if result.tensors:
        yield []
        yield from _table(result, terminal)
    yield from draw_findings(result, terminal)
    yield from draw_verdict(result, terminal)


def _table(result: ScanResult, terminal: Terminal) -> Iterator[Line]:
    styles = {repr(f.path): f.severity for f in reversed(result.findings) if f.severity != "note"}
    most = len(result.tensors) if terminal.shows_all else _MOST_ROWS
    shown = [t for place, t in enumerate(result.tensors) if place < most or repr(t.path) in styles]
    rows = [list(TITLES), *map(cells, shown)]
    is_even = all(tensor.count == result.files for tensor in shown)
    used = [n for n in range(is_even, len(TITLES)) if any(row[n] for row in rows[1:])]
    table = [[(row[n], "dim" if row is rows[0] or n < 2 else "") for n in used] for row in rows]
    lines = list(terminal.table(table, right=[p for p, n in enumerate(used) if n not in (1, 2)]))
    names = [path_text(tensor.path) or "(the whole)" for tensor in shown]
    width = min(
        max(map(terminal.measure, names)), max(2, terminal.width - terminal.measure_line(lines[0]))
    )
    yield [(" " * (width + 2), ""), *lines[0]]
    for tensor, name, line in zip(shown, names, lines[1:], strict=True):
        style = styles.get(repr(tensor.path), "")
        if terminal.measure(name) > width:  # it gets a line to itself
            yield from terminal.whole(name, style)
            name = ""
        yield [(terminal.left(name, width + 2), style), *line]
        for text in by_channel(
            tensor, len(tensor.channels or ()) if terminal.shows_all else _MOST_CHANNELS
        ):
            yield from terminal.wrap(text, 2, "dim")
    if rest := len(result.tensors) - len(shown):
        yield [(f"… {rest:,} more, with no findings (--all)", "dim")]
    if any(None in tensor.shape for tensor in shown):
        yield [("* marks an axis whose length varies.", "dim")]
