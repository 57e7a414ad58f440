"""The options of `trainvet compare`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.command import Command, Settings
from trainvet.cli.options import cluster_option, log_option, metric_option, mode_option
from trainvet.core.errors import UsageError


@click.command(cls=Command, short_help="Put a run's checkpoints in one table, and name the best.")
@click.argument("sources", nargs=-1, required=True, metavar="RUN|FILE...")
@metric_option
@mode_option
@click.option("--deep", is_flag=True, help="Read the tensors too, and find the first NaN or Inf.")
@log_option
@click.option("--csv", metavar="FILE", help="Also write the table to this file.")
@cluster_option
def command(
    settings: Settings, sources: tuple[str, ...], csv: str | None, **options: Any
) -> trainvet.CompareResult:
    """Show a run's checkpoints in training order, name the best, and say how the run went.

    The folders of several runs are set side by side.

    \b
    Examples:
      trainvet compare runs/baseline
      trainvet compare 'runs/*/best.pt' --metric val_acc --csv table.csv
      trainvet compare runs/diverged --deep
      trainvet compare runs/baseline runs/wider
    """
    from trainvet.parallel.tasks import thread_count
    from trainvet.sources import holds_tensors

    # In `--csv run/*.pt`, the shell would make the first checkpoint the output.
    if csv and holds_tensors(csv):
        hint = "Give --csv the name of the table to write, such as table.csv."
        raise UsageError("--csv would overwrite this checkpoint", hint, csv)
    result = trainvet.compare(
        sources, processes=thread_count(), progress=settings.progress, **options
    )
    if csv:
        from trainvet.commands.compare.csv_table import to_csv
        from trainvet.core.atomic import write_atomically

        write_atomically(csv, to_csv(result))
    return result
