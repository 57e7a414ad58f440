"""trainvet show"""

from __future__ import annotations

import click

import trainvet
from trainvet.cli.common import Shared, cluster_option, only_option, reporting


@click.command(short_help="List and check every tensor of a file.")
@click.argument("source", type=click.Path(readable=False))
@only_option
@click.option("--no-stats", is_flag=True, help="Read only the index: names, dtypes and shapes.")
@cluster_option
@reporting
def command(
    shared: Shared, source: str, only: tuple[str, ...], no_stats: bool, cluster: str | None
) -> trainvet.ShowResult:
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
    return trainvet.show(
        source,
        only=only,
        stats=not no_stats,
        cluster=cluster,
        ignore=shared.ignore,
        progress=shared.progress,
    )
