"""trainvet extract"""

from __future__ import annotations

import click

import trainvet
from trainvet.cli.common import Shared, only_option, reporting


@click.command(short_help="Save a file's intact tensors as safetensors.")
@click.argument("source", type=click.Path(readable=False))
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(readable=False),
    metavar="OUT.safetensors",
    help="The file to write. It appears whole or not at all.",
)
@click.option(
    "--root",
    metavar="PATH",
    help="Take what lies below this path, and name it from there. 'model' gives a state dict.",
)
@only_option
@reporting
def command(
    shared: Shared, source: str, output: str, root: str | None, only: tuple[str, ...]
) -> trainvet.ExtractResult:
    """Rescue the intact tensors of a damaged file, or convert a pickle without running it.

    SOURCE is anything that `show` reads, and is never changed.

    \b
    Examples:
      trainvet extract cut_off.pt -o rescued.safetensors
      trainvet extract downloaded.ckpt --root state_dict -o model.safetensors
      trainvet extract checkpoint.pt --only 'model/encoder.*' -o encoder.safetensors
    """
    return trainvet.extract(
        source, output, only=only, root=root, ignore=shared.ignore, progress=shared.progress
    )
