"""The `trainvet` program."""

import importlib
import io
import os
import sys
from typing import NoReturn

import click

from trainvet import _COMMANDS, __version__
from trainvet.cli.command import Command
from trainvet.cli.command_lines import own_arguments
from trainvet.cli.output import print_json_error
from trainvet.core.errors import UsageError
from trainvet.core.secrets import without_keys
from trainvet.core.urls import without_secrets

# Each heading of --help stands before this command.
_HEADINGS = {
    "check": "Before a run",
    "watch": "During a run",
    "compare": "After a run",
    "show": "For any file",
}

# The C extensions beside the kernel, by what they speed up. Each may fail to build by itself.
_EXTENSIONS = {
    "pickles": "trainvet.sources.pickles._opcodes",
    "permuted tensors": "trainvet.core.tensor_data._gather",
}


def _load_command(name: str) -> Command:
    command: Command = importlib.import_module(f"trainvet.commands.{name}.cli").command
    return command


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        sections: list[tuple[str, list[tuple[str, str]]]] = []
        for name in _COMMANDS:
            if name in _HEADINGS:
                sections.append((_HEADINGS[name], []))
            summary = _load_command(name).get_short_help_str(formatter.width - width - 4)
            sections[-1][1].append((name.ljust(width), summary))
        for heading, rows in sections:
            with formatter.section(heading):
                formatter.write_dl(rows)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            import difflib

            close = difflib.get_close_matches(cmd_name, _COMMANDS, 1)
            if close and not ctx.resilient_parsing:
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {close[0]!r}?")
            if os.path.exists(cmd_name) and not ctx.resilient_parsing:
                ctx.fail(f"{cmd_name!r} is not a command. To inspect it, put `show` before it.")
            return None
        return _load_command(cmd_name)


def _can_import(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def _print_version(context: click.Context, _: click.Parameter, is_given: bool) -> None:
    if is_given and not context.resilient_parsing:
        from trainvet.stats.kernel import DESCRIPTION

        slow = [job for job, module in _EXTENSIONS.items() if not _can_import(module)]
        lacking = f"; no C for {' or '.join(slow)}" if slow else ""
        click.echo(f"trainvet {__version__} ({DESCRIPTION}{lacking})")
        context.exit()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version, and whether the C extensions are in use.",
)
def program() -> None:
    """Check PyTorch training scripts, loaders, set-ups, checkpoints and batches.

    Files are read without torch, and without running their code.

    \b
    Examples:
      trainvet check -- python train.py
      trainvet audit data.py:get_loaders
      trainvet watch -- python train.py
      trainvet compare runs/baseline
      trainvet show checkpoint.pt
    """


def run() -> NoReturn:
    name = sys.argv[1] if sys.argv[1:] else ""
    as_json = "--json" in own_arguments(sys.argv[2:])
    if name in _COMMANDS:
        _load_command(name).prepare_process()
    try:
        status = program.main(prog_name="trainvet", standalone_mode=False)
    except click.ClickException as error:
        error.show(message := io.StringIO())
        sys.stderr.write(without_keys(without_secrets(message.getvalue())))
        if as_json and name in _COMMANDS:
            print_json_error(name, UsageError(error.format_message().rstrip(".")))
        status = 2
    except click.Abort:  # Ctrl-C
        status = 130
    sys.exit(status)
