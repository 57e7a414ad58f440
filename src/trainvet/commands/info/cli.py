"""trainvet info"""

from __future__ import annotations

from typing import Literal

import click

import trainvet
from trainvet.cli.common import Shared, metric_option, mode_option, reporting


@click.command(short_help="Describe a checkpoint, or the best one of a run.")
@click.argument("checkpoint", type=click.Path(readable=False))
@metric_option
@mode_option
@reporting
def command(
    shared: Shared, checkpoint: str, metric: str | None, mode: Literal["min", "max"] | None
) -> trainvet.InfoResult:
    """Show a checkpoint's epoch, step, metrics, optimizer, scheduler and settings.

    Given a run's folder, it shows the best checkpoint, or the latest where there is no metric.
    No weights are read.

    \b
    Examples:
      trainvet info model_best.pth
      trainvet info runs/baseline --metric val_acc --all
    """
    return trainvet.info(checkpoint, metric=metric, mode=mode, ignore=shared.ignore)
