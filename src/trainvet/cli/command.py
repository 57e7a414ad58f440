"""The base of every command: its common options, output, errors and exit status."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from trainvet.cli import output
from trainvet.cli.command_lines import is_command, own_arguments
from trainvet.cli.options import repeatable_option
from trainvet.cli.progress import delayed_progress
from trainvet.core.errors import InternalError, TrainvetError, shortage

if TYPE_CHECKING:
    from trainvet.parallel.tasks import Progress

_FAILING_SEVERITIES = {"error": ("error",), "warning": ("error", "warning"), "never": ()}
_FILE_METAVARS = ("FILE", "OUT", "DIR", "TARGET")
_DASHES_ADVICE = "Put trainvet's options first, then `--`, then the line that you train with."
_COMMON_OPTIONS = (
    click.option("--all", "shows_all", is_flag=True, help="Fold nothing and leave nothing out."),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document."),
    click.option("--html", metavar="FILE", help="Also write the report as one web page."),
    click.option(
        "--fail-on",
        type=click.Choice(list(_FAILING_SEVERITIES)),
        show_default=True,
        help="Exit with status 1 on a finding of at least this severity.",
    ),
    repeatable_option(
        "--ignore", metavar="CODE[:GLOB]", help="Leave out findings with this code, at these paths."
    ),
    click.option("--traceback", is_flag=True, help="Show Python's traceback with an error."),
)


class Settings(NamedTuple):
    """How this run of the program reports its progress and its result."""

    progress: Progress
    prints_text: bool
    shows_all: bool
    writes_html: bool


class Command(click.Command):
    """A command whose function takes a `Settings`, its own options and `ignore`, and returns a
    result. Declare it with `@click.command(cls=Command, ...)`.

    Args:
        progress_unit: What the progress bar counts, if not bytes.
        runs_user_code: Whether it does. What that code prints then goes to stderr.
        command_line: The argument that gets the words after `--`, as a tuple. If it may also be
            one word, such as `data.py:loader`, declare it without `nargs`.
        interrupt_on_sigterm: Treat SIGTERM and SIGHUP as Ctrl-C, so that it can stop its workers.
    """

    fail_on = "error"  # the default of --fail-on

    def __init__(
        self,
        *arguments: Any,
        progress_unit: str | None = None,
        runs_user_code: bool = False,
        command_line: str | None = None,
        interrupt_on_sigterm: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._progress_unit = progress_unit
        self._runs_user_code = runs_user_code
        self._interrupt_on_sigterm = interrupt_on_sigterm
        self._command_line = command_line
        self._hides_arguments = False
        for add_option in _COMMON_OPTIONS:
            add_option(self)
        for parameter in self.params:
            if parameter.name == "fail_on":
                parameter.default = self.fail_on
            is_argument = isinstance(parameter, click.Argument)
            if is_argument or (parameter.metavar or "").startswith(_FILE_METAVARS):
                parameter.type = click.Path(readable=False)  # so that the shell offers files

    def prepare_process(self) -> None:
        """Change the process-wide settings that this command needs."""
        if self._interrupt_on_sigterm:
            from trainvet.core.signals import interrupt_on_termination

            interrupt_on_termination()
        if not self._runs_user_code:
            # Trees are many small objects that all stay alive, the collector's worst case.
            gc.set_threshold(200_000, 50, 50)
            atexit.register(gc.freeze)  # or Python searches them all for cycles as it exits
            # OpenBLAS starts a thread per core when NumPy is imported, and none would have work.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        elif not {"-h", "--help"}.intersection(own_arguments(sys.argv)):
            output.reserve_stdout()
            self._hides_arguments = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if self._command_line is None or ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        from trainvet.launch.command_line import TypedCommand, is_launcher

        own = own_arguments(args)
        words = args[len(own) + 1 :]
        takes_target = any(p.name == self._command_line and p.nargs == 1 for p in self.params)
        if not words or (takes_target and not is_command(words)):
            try:
                return super().parse_args(ctx, args)
            except click.UsageError as error:
                if any(map(is_launcher, own)):
                    raise click.UsageError(_DASHES_ADVICE, ctx) from error
                raise
        rest = super().parse_args(ctx, [*own, "--", words[0]])
        if not ctx.params[self._command_line]:  # An argument before it has taken that word.
            first = next(p for p in self.params if isinstance(p, click.Argument))
            raise click.MissingParameter(ctx=ctx, param=first)
        if not takes_target and len(ctx.params[self._command_line]) > 1:
            ctx.fail(_DASHES_ADVICE)
        ctx.params[self._command_line] = TypedCommand(words)
        return rest

    def invoke(self, ctx: click.Context) -> int:
        """Run the command, print its result or its error, and return the exit status."""
        if self._hides_arguments:  # A dataset or a worker may parse them at any time.
            del sys.argv[1:]
        options = dict(ctx.params)
        shows_traceback = options.pop("traceback")
        try:
            return self._run(**options)
        except Exception as error:
            if shows_traceback:
                output.print_traceback(error)
            failure = as_trainvet_error(error)
            output.print_error(failure)
            if options["as_json"]:
                output.print_json_error(ctx.info_name or "", failure)
            return 2

    def _run(
        self, *, shows_all: bool, as_json: bool, html: str | None, fail_on: str, **options: Any
    ) -> int:
        if html is not None:  # before work that may take an hour
            from trainvet.report.html import check_destination

            check_destination(html)
        assert self.callback
        with delayed_progress(self._progress_unit) as progress:
            settings = Settings(progress, not as_json, shows_all, html is not None)
            result = self.callback(settings, **options)
        self.report(result, html=html, as_json=as_json, shows_all=shows_all)
        return self.status(result, fail_on)

    def report(self, result: Any, *, html: str | None, as_json: bool, shows_all: bool) -> None:
        if html is not None:
            result.save_html(html)
        if as_json:
            output.print_json(result._json_parts())
        else:
            from trainvet.report.text import draw_result

            output.print_lines(lambda terminal: draw_result(result, terminal), shows_all)

    def status(self, result: Any, fail_on: str) -> int:
        return int(result._fails(_FAILING_SEVERITIES[fail_on]))


def as_trainvet_error(error: Exception) -> TrainvetError:
    if isinstance(error, TrainvetError):
        return error
    return shortage(error) or InternalError(f"unexpected {type(error).__name__}: {error}")
