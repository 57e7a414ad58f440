"""The `trainvet` program."""

from __future__ import annotations

import gc
import importlib
import io
import os
import sys
from typing import NoReturn

import click

import trainvet
from trainvet.cli.common import print_json_failure, reserve_stdout
from trainvet.core.errors import UsageError
from trainvet.core.urls import without_secrets

_COMMANDS = (
    "show",
    "scan",
    "extract",
    "info",
    "compare",
    "diff",
    "trace",
    "audit",
    "view",
    "plan",
    "dryload",
)
_FILE_LIKE = ("FILE", "DIR", "TARGET")
_RUN_USER_CODE = {"trace", "audit", "view", "plan", "dryload"}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            import difflib

            close = difflib.get_close_matches(cmd_name, _COMMANDS, 1)
            if close and not ctx.resilient_parsing:
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {close[0]!r}?")
            if os.path.exists(cmd_name) and not ctx.resilient_parsing:
                ctx.fail(f"{cmd_name!r} is no command. To look into it, put `show` before it.")
            return None
        command: click.Command = importlib.import_module(
            f"trainvet.commands.{cmd_name}.cli"
        ).command
        for parameter in command.params:
            is_argument = isinstance(parameter, click.Argument)
            if is_argument or str(getattr(parameter, "metavar", "")).startswith(_FILE_LIKE):
                parameter.type = click.Path(readable=False)  # so that the shell offers files
        return command


def _print_version(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked and not context.resilient_parsing:
        from trainvet.stats.kernel import DESCRIPTION

        click.echo(f"trainvet {trainvet.__version__} ({DESCRIPTION})")
        context.exit()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version and which kernel is in use.",
)
def program() -> None:
    """Inspect PyTorch checkpoints, batches, loaders and set-ups.

    Files are read without torch, and without running their code.

    \b
    Examples:
      trainvet show checkpoint.pt
      trainvet compare runs/baseline
      trainvet audit data.py:get_loaders
    """


def run() -> NoReturn:
    if _RUN_USER_CODE.intersection(sys.argv[1:2]):
        if not {"-h", "--help"}.intersection(sys.argv):
            reserve_stdout()
        if sys.argv[1] == "audit":  # so that it ends what its workers started, as on Ctrl-C
            import signal

            signal.signal(signal.SIGTERM, signal.default_int_handler)
    else:
        # Trees are many small objects that all stay alive, which is the collector's worst case.
        gc.set_threshold(200_000, 50, 50)
        # OpenBLAS starts a thread per core when NumPy is imported, and none would have work.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        status = program.main(prog_name="trainvet", standalone_mode=False)
    except click.ClickException as error:
        error.show(said := io.StringIO())
        sys.stderr.write(without_secrets(said.getvalue()))
        if "--json" in sys.argv[2:] and sys.argv[1] in _COMMANDS:
            print_json_failure(sys.argv[1], UsageError(error.format_message().rstrip(".")))
        status = 2
    except click.Abort:  # Ctrl-C
        status = 130
    sys.exit(status)
