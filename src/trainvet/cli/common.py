"""What all commands share: options, output, errors and the exit status."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from itertools import islice
from typing import TYPE_CHECKING, Any, TextIO

import click

from trainvet.core.errors import (
    ExternalError,
    InternalError,
    OutOfMemoryError,
    TrainvetError,
    UserCodeError,
)

if TYPE_CHECKING:
    from trainvet.findings.result import Result
    from trainvet.parallel.executor import Progress
    from trainvet.report.terminal import Line, Terminal

_FAILING = {"error": ("error",), "warning": ("error", "warning"), "never": ()}
_UNITS = {"audit": "samples", "trace": "batches", "view": "batches"}  # of progress, if not bytes
_OPTIONS = (
    click.option("--all", "shows_all", is_flag=True, help="Fold nothing and leave nothing out."),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document."),
    click.option("--html", metavar="FILE", help="Also write the report as one web page."),
    click.option(
        "--fail-on",
        type=click.Choice(list(_FAILING)),
        default="error",
        show_default=True,
        help="Exit with status 1 on a finding this grave.",
    ),
    click.option(
        "--ignore",
        multiple=True,
        metavar="CODE[:GLOB]",
        help="Leave out findings with this code, at these paths. Repeatable.",
    ),
    click.option("--traceback", is_flag=True, help="Show Python's traceback with an error."),
)
only_option = click.option(
    "--only",
    multiple=True,
    metavar="GLOB",
    help="Take only these paths, such as 'model/*.bias'. Repeatable.",
)

cluster_option = click.option(
    "--cluster", metavar="ADDRESS", help="Read on the workers of this dask.distributed scheduler."
)
metric_option = click.option(
    "--metric", metavar="NAME", help="Choose the best checkpoint by this metric."
)
mode_option = click.option(
    "--mode",
    type=click.Choice(["min", "max"]),
    help="Whether the least or the greatest value is best.",
)


_reserved: TextIO | None = None


def reserve_stdout() -> None:
    """Keeps stdout for results. All else that is written to it from now on goes to stderr.

    It is done to the descriptor, and for good, to cover C code, workers and exit handlers.
    """
    global _reserved
    _reserved = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115
    os.dup2(2, 1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _results() -> TextIO:
    return _reserved or sys.stdout


@dataclass(frozen=True, slots=True)
class Shared:
    """What a command passes on to its function."""

    ignore: tuple[str, ...]
    progress: Progress
    prints_text: bool
    shows_all: bool
    writes_html: bool


def reporting(compute: Callable[..., Result]) -> Callable[..., int]:
    """Makes a command of a function that takes `Shared` and its own options, and gives a result."""

    @wraps(compute)
    def command(
        *,
        shows_all: bool,
        as_json: bool,
        html: str | None,
        fail_on: str,
        ignore: tuple[str, ...],
        traceback: bool,
        **options: Any,
    ) -> int:
        from trainvet.cli.progress import delayed_progress

        try:
            if html is not None:  # before work that may take an hour
                from trainvet.report.html import check_place

                check_place(html)
            with delayed_progress(_UNITS.get(_command_name())) as progress:
                shared = Shared(ignore, progress, not as_json, shows_all, html is not None)
                result = compute(shared, **options)
            if html is not None:
                result.save_html(html)
            if as_json:
                _print_json(result.to_dict())
            else:
                _print_text(result, shows_all)
        except Exception as error:
            if traceback:
                sys.excepthook(type(error), error, error.__traceback__)
            _report_failure(_as_failure(error), as_json)
            return 2
        return int(result._fails(_FAILING[fail_on]))

    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _command_name() -> str:
    return click.get_current_context().info_name or ""


def _as_failure(error: Exception) -> TrainvetError:
    if isinstance(error, TrainvetError):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemoryError("there was not enough memory", "Try again with more.")
    return InternalError(f"unexpected {type(error).__name__}: {error}")


def _report_failure(error: TrainvetError, as_json: bool) -> None:
    from trainvet.report.terminal import Terminal

    terminal = Terminal.of(sys.stderr)
    where = f"{error.file}: " if error.file else ""
    # Only the frames of the user's own code are lines; elsewhere a newline is part of a name.
    hints = error.hint.split("\n") if isinstance(error, UserCodeError) else [error.hint]
    lines = [[("trainvet: ", "error"), (where + error.message, "")]]
    lines += [[(f"  {hint}", "")] for hint in hints if hint]
    sys.stderr.write("".join(terminal.paint(line) + "\n" for line in lines))
    if as_json:
        print_json_failure(_command_name(), error)


def print_json_failure(command: str, error: TrainvetError) -> None:
    from trainvet.findings.result import SCHEMA_VERSION

    failure = {"code": error.code, "message": str(error)}
    _print_json(
        {
            "schema": SCHEMA_VERSION,
            "command": command,
            "findings": [],
            "skipped": [],
            "error": failure,
        }
    )


def _print_json(document: dict[str, Any]) -> None:
    import json

    from trainvet.core.limits import DEPTH

    # The encoder recurses twice per level of the tree.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 2 * DEPTH.default + 500))
    _write([json.dumps(document, allow_nan=False)])


def _print_text(result: Result, shows_all: bool) -> None:
    from trainvet.report import lines_of
    from trainvet.report.terminal import Terminal

    _write(lines_of(result, Terminal.of(_results(), shows_all=shows_all)))


def print_drawn(draw: Callable[[Terminal], Iterable[Line]]) -> bool:
    """For output that cannot wait for the result. Whether anyone still reads it."""
    from trainvet.report.terminal import Terminal

    terminal = Terminal.of(_results())
    return _write(map(terminal.paint, draw(terminal)))


def _write(lines: Iterable[str]) -> bool:
    try:
        remaining = iter(lines)
        while batch := list(islice(remaining, 256)):  # stdout may be unbuffered
            _results().write("\n".join(batch) + "\n")
        _results().flush()
    except OSError as error:
        # Or Python's own flush at exit would fail again, aloud.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _results().fileno())
        if not isinstance(error, BrokenPipeError):
            raise ExternalError(f"the output could not be written: {error.strerror}") from None
        return False
    return True
