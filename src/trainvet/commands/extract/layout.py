"""`extract` in the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from trainvet.commands.extract.run import ExtractResult
from trainvet.core.text import count, listing, size_text
from trainvet.report.findings import draw_findings, draw_verdict
from trainvet.report.terminal import Line, Terminal

_MOST_NAMES = 4


def draw(result: ExtractResult, terminal: Terminal) -> Iterator[Line]:
    yield from terminal.whole(result.written[0], "bold")
    total = count(len(result.saved) + len(result.lost), "tensor")
    saved = f"{len(result.saved):,} of {total}" if result.lost else total
    origin = f"{result.file} ({result.format})" if result.file else result.format
    yield from terminal.wrap(f"safetensors · {size_text(result.size)} · {saved} from {origin}")
    most = len(result.names) if terminal.shows_all else _MOST_NAMES
    yield from terminal.wrap(listing(result.names, most), 2, "dim")
    yield from draw_findings(result, terminal)
    yield from draw_verdict(result, terminal)
