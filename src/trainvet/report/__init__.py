"""Results as text. The module named after a command draws that command's result."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator

from trainvet.findings.result import Result
from trainvet.report.terminal import Line, Terminal


def draw_result(result: Result, terminal: Terminal) -> Iterator[Line]:
    module = importlib.import_module(f"trainvet.commands.{result.command}.layout")
    yield from module.draw(result, terminal)


def to_text(result: Result, width: int | None, shows_all: bool) -> str:
    stdout = Terminal.of(sys.stdout)
    terminal = Terminal(width or stdout.width, False, stdout.unicode, shows_all)
    return "\n".join(map(terminal.paint, draw_result(result, terminal)))
