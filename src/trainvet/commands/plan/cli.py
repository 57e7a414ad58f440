"""trainvet plan"""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.common import Shared, reporting
from trainvet.cli.targets import meta_option, target_options

_COUNT = click.IntRange(1)


@click.command(short_help="Show a set-up's parameter groups and its rate over the run.")
@click.argument("target")
@click.option("--steps", type=_COUNT, metavar="N", help="How often the run steps its scheduler.")
@click.option("--epochs", type=_COUNT, metavar="N", help="The run's length in epochs.")
@click.option("--steps-per-epoch", type=_COUNT, metavar="N", help="The train loader's length.")
@click.option("--optimizer", metavar="NAME", help="Build adamw, adam, radam, ranger or sgd.")
@click.option("--lr", type=float, metavar="RATE", help="Its learning rate.  [default: 0.001]")
@click.option(
    "--schedule",
    metavar="NAME",
    help="Build steps, flat+decay, flat+linear, flat+cos, one-cycle, reduceplateau or none.",
)
@click.option("--warmup-steps", type=click.IntRange(0), default=0, metavar="N", help="Its warm-up.")
@click.option(
    "--option",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    help="An option of either, such as weight_decay=0.05. Repeatable.",
)
@meta_option
@target_options
@reporting
def command(shared: Shared, target: str, **options: Any) -> trainvet.PlanResult:
    """Show what TARGET would train, in which groups, and at which rates. It trains nothing.

    TARGET is file.py:name or module:name, and gives a model, or a mapping with model, optimizer
    and scheduler. What it leaves out can be built from the options.

    \b
    Examples:
      trainvet plan train.py:setup --steps 250000
      trainvet plan model.py:Net --lr 3e-4 --option weight_decay=0.05 \\
          --schedule flat+cos --epochs 30 --steps-per-epoch 500 --warmup-steps 1000
    """
    return trainvet.plan(target, ignore=shared.ignore, **options)
