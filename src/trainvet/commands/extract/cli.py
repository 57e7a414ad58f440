"""The options of `trainvet extract`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.command import Command, Settings
from trainvet.cli.options import only_option


@click.command(cls=Command, short_help="Save a file's intact tensors as safetensors.")
@click.argument("source")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT.safetensors",
    help="The file to write. It is written atomically.",
)
@click.option(
    "--root",
    metavar="PATH",
    help="Save only this subtree, with names relative to it. 'model' gives a state dict.",
)
@only_option
def command(settings: Settings, **options: Any) -> trainvet.ExtractResult:
    """Rescue the intact tensors of a damaged file, or convert a pickle without running it.

    SOURCE is anything that `show` reads, and is never changed.

    \b
    Examples:
      trainvet extract cut_off.pt -o rescued.safetensors
      trainvet extract downloaded.ckpt --root state_dict -o model.safetensors
      trainvet extract checkpoint.pt --only 'model/encoder.*' -o encoder.safetensors
    """
    return trainvet.extract(progress=settings.progress, **options)
