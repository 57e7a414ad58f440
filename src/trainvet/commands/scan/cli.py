"""trainvet scan"""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.common import Shared, cluster_option, only_option, reporting


@click.command(short_help="Check thousands of files, and name the odd ones.")
@click.argument("paths", nargs=-1, required=True, type=click.Path(readable=False))
@only_option
@click.option("--per-channel", is_flag=True, help="Also give each channel's statistics.")
@click.option(
    "--channel-axis", type=int, metavar="N", help="The axis of the channels, if not the usual."
)
@click.option(
    "--journal",
    type=click.Path(),
    metavar="FILE",
    help="Keep each file's result here, to go on after a stop.",
)
@cluster_option
@reporting
def command(shared: Shared, paths: tuple[str, ...], **options: Any) -> trainvet.ScanResult:
    """Merge the statistics of saved batches or shards, and name the files that are damaged,
    differ from the rest in keys, shape or dtype, or stand out in their values.

    PATHS are folders, files, globs or URLs.

    \b
    Examples:
      trainvet scan data/batches
      trainvet scan 'data/**/train_*.pt' --per-channel --json
      trainvet scan s3://bucket/batches --journal scan.jsonl --cluster tcp://head:8786
    """
    from trainvet.parallel.executor import thread_count

    return trainvet.scan(
        paths, processes=thread_count(), ignore=shared.ignore, progress=shared.progress, **options
    )
