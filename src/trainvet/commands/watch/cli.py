"""The options of `trainvet watch`, and its exit status, which is the script's."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from typing import Any

import click

import trainvet
from trainvet.cli import output
from trainvet.cli.command import Command, Settings, as_trainvet_error
from trainvet.cli.command_lines import own_arguments
from trainvet.cli.options import count_option


class _WatchCommand(Command):
    fail_on = "never"

    def prepare_process(self) -> None:
        """The script inherits this process's environment and stdout, so they stay as they are."""
        own = set(own_arguments(sys.argv))
        if "--json" in own and not own & {"-h", "--help"}:
            output.reserve_stdout()

    def report(self, result: Any, *, html: str | None, as_json: bool, shows_all: bool) -> None:
        from trainvet.launch.pass_through.relay import handling_signals
        from trainvet.report.text import draw_result

        with handling_signals(lambda number: None):
            try:
                if as_json:
                    output.print_json(result.to_dict())
                output.print_to_stderr(lambda terminal: draw_result(result, terminal), shows_all)
                if html is not None:
                    result.save_html(html)
            except Exception as error:
                with suppress(OSError):
                    output.print_error(as_trainvet_error(error))

    def status(self, result: Any, fail_on: str) -> int:
        if result.watched.was_stopped:
            return 1
        if result.status < 0:
            _end_by_signal(-result.status)
            return int(128 - result.status)  # A container's first process survives that.
        return int(result.status) or super().status(result, fail_on)


def _end_by_signal(number: int) -> None:
    """Die of the script's signal, since a shell ends its loop on Ctrl-C only then."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core dump would replace the script's.
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


@click.command(
    cls=_WatchCommand,
    short_help="Run a training script, and catch its first NaN.",
    command_line="command",
)
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.option(
    "--out",
    metavar="DIR",
    help="Where the log, incidents and report go.  [default: a new folder in trainvet-runs]",
)
@click.option(
    "--on-nan",
    type=click.Choice(["stop", "skip", "continue"]),
    help="Stop the script, drop that update, or only report it.  [default: stop]",
)
@count_option("--max-skips", "Stop after this many skipped updates in a row.  [default: 10]", min=0)
@click.option("--no-replay", is_flag=True, help="Do not start the script again to find the cause.")
def command(
    settings: Settings, command: tuple[str, ...], no_replay: bool, **options: Any
) -> trainvet.WatchResult:
    """Run COMMAND for real, and catch its first step that is not finite.

    That step is kept as an incident, and replayed to find its line and its sample. stdin, stdout,
    signals and the exit status are the script's, and the report goes to stderr. The status is 1 if
    trainvet has stopped the script. --fail-on applies only where the script exits with 0.

    \b
    Examples:
      trainvet watch -- python train.py --lr 0.1
      trainvet watch --on-nan skip --out runs/7/watch -- torchrun --nproc-per-node 2 train.py
    """
    given = {name: value for name, value in options.items() if value is not None}
    return trainvet.watch(command, replay=not no_replay, **given)
