"""The options of `trainvet plan`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.command import Command, Session
from trainvet.cli.options import meta_option, target_options

_COUNT = click.IntRange(1)


@click.command(
    cls=Command,
    short_help="Show the parameter groups and the learning rate over the run.",
    runs_user_code=True,
)
@click.argument("target")
@click.option("--steps", type=_COUNT, metavar="N", help="How often the run steps its scheduler.")
@click.option("--epochs", type=_COUNT, metavar="N", help="The run's length in epochs.")
@click.option("--steps-per-epoch", type=_COUNT, metavar="N", help="The train loader's length.")
@click.option("--optimizer", metavar="NAME", help="Build adamw, adam, radam, ranger or sgd.")
@click.option("--lr", type=float, metavar="RATE", help="The learning rate.  [default: 0.001]")
@click.option(
    "--schedule",
    metavar="NAME",
    help="Build steps, flat+decay, flat+linear, flat+cos, one-cycle, reduceplateau or none.",
)
@click.option(
    "--warmup-steps", type=click.IntRange(0), default=0, metavar="N", help="Warm-up steps."
)
@click.option(
    "--option",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    help="An optimizer or schedule option, such as weight_decay=0.05. Repeatable.",
)
@meta_option
@target_options
def command(session: Session, **options: Any) -> trainvet.PlanResult:
    """Show what TARGET would train, in which groups, at which learning rates. Nothing is trained.

    TARGET is file.py:name or module:name, and is or returns a model, or a mapping with model,
    optimizer and scheduler. The options can build an optimizer or a schedule that it lacks.

    \b
    Examples:
      trainvet plan train.py:setup --steps 250000
      trainvet plan model.py:Net --lr 3e-4 --option weight_decay=0.05 \\
          --schedule flat+cos --epochs 30 --steps-per-epoch 500 --warmup-steps 1000
    """
    return trainvet.plan(**options)
