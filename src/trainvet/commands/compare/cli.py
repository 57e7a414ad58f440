"""trainvet compare"""

from __future__ import annotations

from typing import Literal

import click

import trainvet
from trainvet.cli.common import Shared, cluster_option, metric_option, mode_option, reporting
from trainvet.core.errors import UsageError
from trainvet.sources import holds_tensors


@click.command(short_help="Put a run's checkpoints in one table, and name the best.")
@click.argument(
    "sources", nargs=-1, required=True, metavar="RUN|FILE...", type=click.Path(readable=False)
)
@metric_option
@mode_option
@click.option("--deep", is_flag=True, help="Read the tensors too, and find the first NaN or Inf.")
@click.option(
    "--csv",
    metavar="FILE",
    type=click.Path(readable=False),
    help="Also write the table to this file.",
)
@cluster_option
@reporting
def command(
    shared: Shared,
    sources: tuple[str, ...],
    metric: str | None,
    mode: Literal["min", "max"] | None,
    deep: bool,
    csv: str | None,
    cluster: str | None,
) -> trainvet.CompareResult:
    """Show a run's checkpoints in training order, with their metrics, and name the best.

    \b
    Examples:
      trainvet compare runs/baseline
      trainvet compare 'runs/*/best.pt' --metric val_acc --csv table.csv
      trainvet compare runs/diverged --deep
    """
    # In `--csv run/*.pt`, the shell would make the first checkpoint the output.
    if csv and holds_tensors(csv):
        hint = "Give --csv the name of the table to write, such as table.csv."
        raise UsageError("--csv would overwrite this checkpoint", hint, csv)
    from trainvet.parallel.executor import thread_count

    result = trainvet.compare(
        sources,
        metric=metric,
        mode=mode,
        deep=deep,
        cluster=cluster,
        processes=thread_count(),
        ignore=shared.ignore,
        progress=shared.progress,
    )
    if csv:
        from trainvet.commands.compare.csv_table import to_csv
        from trainvet.core.atomic import write_atomically

        write_atomically(csv, to_csv(result))
    return result
