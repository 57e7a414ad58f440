"""The options of `trainvet trace`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli import options as shared
from trainvet.cli.command import Command, Settings


@click.command(
    cls=Command,
    short_help="Show the batch that a loader really yields.",
    progress_unit="batches",
    runs_user_code=True,
    command_line="target",
)
@click.argument("target")
@shared.count_option("--batches", "How many batches to load.  [default: 1]", default=1)
@shared.names_option
@shared.kind_option
@shared.tokenizer_option
@shared.repeatable_option("--then", metavar="TARGET", help="Pass the batch through this.")
@click.option("--save", metavar="FILE", help="Save the first batch, for show, diff and view.")
@shared.target_options
def command(settings: Settings, **options: Any) -> trainvet.TraceResult:
    """Load a batch from your own code, and show and check every value of it.

    TARGET is file.py:name or module:name: a dataset, a loader, a mapping of them by split, or a
    class or function that makes one.
    Or it is `--` and then the command line that you train with.

    \b
    Examples:
      trainvet trace data.py:get_loaders --config config.yaml --split val
      trainvet trace data.py:Photos --arg root=photos --names image,label
      trainvet trace data.py:loader --then process.py:tokenize --save batch.pt
      trainvet trace --split val -- python train.py --lr 0.1
    """
    return trainvet.trace(progress=settings.progress, **options)
