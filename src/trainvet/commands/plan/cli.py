"""The options of `trainvet plan`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.command import Command, Settings
from trainvet.cli.options import count_option, meta_option, repeatable_option, target_options
from trainvet.setups.kept import keep_from_now_on


@click.command(
    cls=Command,
    short_help="Show the parameter groups and the learning rate over the run.",
    runs_user_code=True,
    command_line="target",
)
@click.argument("target")
@count_option("--steps", "The run's length in scheduler steps.")
@count_option("--epochs", "The run's length in epochs.")
@count_option("--steps-per-epoch", "The train loader's length.")
@click.option("--optimizer", metavar="NAME", help="One of adamw, adam, radam, ranger, sgd.")
@click.option("--lr", type=float, metavar="RATE", help="The learning rate.  [default: 0.001]")
@click.option(
    "--schedule",
    metavar="NAME",
    help="One of steps, flat+decay, flat+linear, flat+cos, one-cycle, reduceplateau, none.",
)
@count_option("--warmup-steps", "The length of the warm-up.", min=0, default=0)
@repeatable_option(
    "--option",
    "options",
    metavar="NAME=VALUE",
    help="An optimizer or schedule option, such as weight_decay=0.05.",
)
@meta_option
@target_options
def command(settings: Settings, **options: Any) -> trainvet.PlanResult:
    """Show what TARGET would train, in which groups, at which learning rates. Nothing is trained.

    TARGET is file.py:name or module:name, and is or returns a model, or a tuple or mapping with
    model, optimizer and scheduler. The options can build an optimizer or a schedule that it lacks.
    Or it is `--` and then the command line that you train with.

    \b
    Examples:
      trainvet plan train.py:setup --steps 250000
      trainvet plan model.py:Net --lr 3e-4 --option weight_decay=0.05 \\
          --schedule flat+cos --epochs 30 --steps-per-epoch 500 --warmup-steps 1000
      trainvet plan -- python train.py --epochs 90
    """
    keep_from_now_on()
    return trainvet.plan(**options)
