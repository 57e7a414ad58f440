"""trainvet diff"""

from __future__ import annotations

import click

import trainvet
from trainvet.cli.common import Shared, only_option, reporting


@click.command(short_help="Show what differs between two files, and by how much.")
@click.argument("a", type=click.Path(readable=False))
@click.argument("b", type=click.Path(readable=False))
@click.option(
    "--rtol", type=float, default=0.0, help="Count numbers as equal within this share of B's."
)
@click.option(
    "--atol", type=float, default=0.0, help="Count numbers as equal within this distance."
)
@only_option
@reporting
def command(
    shared: Shared, a: str, b: str, rtol: float, atol: float, only: tuple[str, ...]
) -> trainvet.DiffResult:
    """Compare two checkpoints or batches, of any formats. Exits with 1 if they differ.

    It finds the weights inside a training checkpoint, and sees through prefixes such as `module.`.

    \b
    Examples:
      trainvet diff epoch_10.pt epoch_20.pt --only model
      trainvet diff last.ckpt model.safetensors --atol 1e-6
    """
    return trainvet.diff(
        a, b, rtol=rtol, atol=atol, only=only, ignore=shared.ignore, progress=shared.progress
    )
