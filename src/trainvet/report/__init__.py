"""Results as text. The module named after a command draws that command's result."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator

from trainvet.findings.result import Result
from trainvet.report.terminal import Terminal


def lines_of(result: Result, terminal: Terminal) -> Iterator[str]:
    drawn = importlib.import_module(f"trainvet.commands.{result.command}.layout").draw(
        result, terminal
    )
    return map(terminal.paint, drawn)


def to_text(result: Result, width: int | None, shows_all: bool) -> str:
    found = Terminal.of(sys.stdout)
    return "\n".join(
        lines_of(result, Terminal(width or found.width, False, found.unicode, shows_all))
    )
