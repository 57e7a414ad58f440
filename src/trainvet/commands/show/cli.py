"""The options of `trainvet show`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.command import Command, Settings
from trainvet.cli.options import cluster_option, only_option


@click.command(cls=Command, short_help="List and check every tensor of a file.")
@click.argument("source")
@only_option
@click.option("--no-stats", is_flag=True, help="Read only the index: names, dtypes and shapes.")
@cluster_option
def command(settings: Settings, no_stats: bool, **options: Any) -> trainvet.ShowResult:
    """List everything in a saved batch or checkpoint, with statistics, and check it.

    SOURCE is a torch.save file, a pickle, safetensors, npy, npz, HDF5, TorchScript, a
    torch.export archive, a sharded index, or a Hugging Face or distributed checkpoint folder. It
    may be zipped or compressed, or cut off, and may be a URL.

    \b
    Examples:
      trainvet show checkpoint.pt
      trainvet show checkpoint.pt --only 'model/*.bias' --json
      trainvet show batch.pt --fail-on warning --ignore 'nan:targets/*'
    """
    return trainvet.show(stats=not no_stats, progress=settings.progress, **options)
