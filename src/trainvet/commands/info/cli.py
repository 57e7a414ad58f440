"""The options of `trainvet info`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.command import Command, Settings
from trainvet.cli.options import log_option, metric_option, mode_option


@click.command(cls=Command, short_help="Describe a checkpoint, or the best one of a run.")
@click.argument("checkpoint")
@metric_option
@mode_option
@log_option
def command(settings: Settings, checkpoint: str, **options: Any) -> trainvet.InfoResult:
    """Show a checkpoint's epoch, step, metrics, optimizer, scheduler and settings.

    Given a run's folder, it shows the best checkpoint, or the latest where there is no metric.
    No weights are read. If a log is given or found, it shows the curves and how the run went.

    \b
    Examples:
      trainvet info model_best.pth
      trainvet info runs/baseline --metric val_acc --all
    """
    return trainvet.info(checkpoint, **options)
