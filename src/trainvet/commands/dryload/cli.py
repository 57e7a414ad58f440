"""trainvet dryload"""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.common import Shared, reporting
from trainvet.cli.targets import meta_option, target_options


@click.command(short_help="Say whether a checkpoint would load, and resume right.")
@click.argument("checkpoint", type=click.Path(readable=False))
@click.argument("target")
@meta_option
@target_options
@reporting
def command(shared: Shared, checkpoint: str, target: str, **options: Any) -> trainvet.DryloadResult:
    """Say what loading CHECKPOINT into TARGET would do. No weights are read.

    TARGET is file.py:name or module:name, and gives a model, or a mapping with model, optimizer
    and scheduler.

    \b
    Examples:
      trainvet dryload pretrained.pt model.py:Net --arg classes=6
      trainvet dryload last.ckpt train.py:setup --config config.yaml --meta
    """
    return trainvet.dryload(checkpoint, target, ignore=shared.ignore, **options)
