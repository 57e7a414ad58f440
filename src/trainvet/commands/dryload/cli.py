"""The options of `trainvet dryload`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.command import Command, Settings
from trainvet.cli.options import meta_option, target_options
from trainvet.setups.kept import keep_from_now_on


@click.command(
    cls=Command,
    short_help="Say whether a checkpoint would load, and resume correctly.",
    runs_user_code=True,
    command_line="target",
)
@click.argument("checkpoint")
@click.argument("target")
@meta_option
@target_options
def command(settings: Settings, **options: Any) -> trainvet.DryloadResult:
    """Say what loading CHECKPOINT into TARGET would do. No weights are read.

    TARGET is file.py:name or module:name, and is or returns a model, or a tuple or mapping with
    model, optimizer and scheduler.
    Or it is `--` and then the command line that you train with.

    \b
    Examples:
      trainvet dryload pretrained.pt model.py:Net --arg classes=6
      trainvet dryload last.ckpt train.py:setup --config config.yaml --meta
      trainvet dryload last.pt -- python train.py
    """
    keep_from_now_on()
    return trainvet.dryload(**options)
