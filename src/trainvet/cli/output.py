"""Printing results to stdout, and errors to stderr."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, TextIO

from trainvet.core.errors import ExternalError, TrainvetError, UserCodeError
from trainvet.core.secrets import hide_keys_in, without_keys

if TYPE_CHECKING:
    from trainvet.report.terminal import Line, Terminal

_ITEMS_PER_WRITE = 256
_reserved: TextIO | None = None


def reserve_stdout() -> None:
    """Keep stdout for results, and send everything else that is written to it to stderr.

    The file descriptor is redirected, permanently, to cover C code, workers and exit handlers.
    """
    global _reserved
    _reserved = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115
    os.dup2(2, 1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def print_error(error: TrainvetError) -> None:
    from trainvet.report.terminal import Terminal

    terminal = Terminal.of(sys.stderr)
    where = f"{error.file}: " if error.file else ""
    # Only a traceback of the user's code has lines. Elsewhere a newline is part of a name.
    hints = error.hint.split("\n") if isinstance(error, UserCodeError) else [error.hint]
    lines = [[("trainvet: ", "error"), (where + error.message, "")]]
    lines += [[(f"  {hint}", "")] for hint in hints if hint]
    sys.stderr.write("".join(terminal.paint(line) + "\n" for line in lines))


def print_traceback(error: BaseException) -> None:
    import traceback

    sys.stderr.write(without_keys("".join(traceback.format_exception(error))))


def print_json_error(command: str, error: TrainvetError) -> None:
    from trainvet.findings.result import SCHEMA_VERSION

    document = {"schema": SCHEMA_VERSION, "command": command, "findings": [], "skipped": []}
    print_json({**document, "error": {"code": error.code, "message": str(error)}})


def print_json(document: dict[str, Any]) -> None:
    """Print it on one line, with its keys hidden. An iterator in it is written as a list."""
    from trainvet.core.limits import DEPTH

    # The encoder recurses twice per level of the tree.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 2 * DEPTH.default + 500))
    _write(_json_pieces(document))


def _json_pieces(document: dict[str, Any]) -> Iterator[str]:
    """A long list is encoded in batches, so that it is never in memory as a whole."""
    import json

    def encoded(value: object) -> str:
        return json.dumps(hide_keys_in({"": value})[""], allow_nan=False, check_circular=False)

    # Encoded first, so that an error in them leaves no half of a document.
    texts = {k: encoded(v) for k, v in document.items() if not isinstance(v, Iterator)}
    for number, (name, value) in enumerate(document.items()):
        yield f"{', ' if number else '{'}{json.dumps(name)}: {texts.get(name, '[')}"
        if name not in texts:
            separator = ""
            while batch := list(islice(value, _ITEMS_PER_WRITE)):
                yield separator + encoded(batch)[1:-1]
                separator = ", "
            yield "]"
    yield "}\n"


def print_lines(draw: Callable[[Terminal], Iterable[Line]], shows_all: bool = False) -> bool:
    """Print what `draw` yields for this terminal. Return False if the pipe has been closed."""
    from trainvet.report.terminal import Terminal

    terminal = Terminal.of(_reserved or sys.stdout, shows_all=shows_all)
    return _write(_painted(draw(terminal), terminal))


def print_to_stderr(draw: Callable[[Terminal], Iterable[Line]], shows_all: bool) -> None:
    """Like `print_lines`, where stdout is the script's. Its terminal may be gone by now."""
    from trainvet.report.terminal import Terminal

    terminal = Terminal.of(sys.stderr, shows_all=shows_all)
    with suppress(ExternalError):
        _write(_painted(draw(terminal), terminal), sys.stderr)


def _painted(lines: Iterable[Line], terminal: Terminal) -> Iterator[str]:
    remaining = map(terminal.paint, lines)
    while batch := list(islice(remaining, _ITEMS_PER_WRITE)):  # stdout may be unbuffered
        yield "\n".join(batch) + "\n"


def _write(pieces: Iterable[str], stream: TextIO | None = None) -> bool:
    stream = stream or _reserved or sys.stdout
    try:
        for piece in pieces:
            stream.write(piece)
        stream.flush()
    except OSError as error:
        # Otherwise Python's own flush at exit would fail again, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise ExternalError(f"the output could not be written: {error.strerror}") from None
        return False
    return True
