"""The options of `trainvet scan`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.command import Command, Settings
from trainvet.cli.options import cluster_option, only_option


@click.command(cls=Command, short_help="Check thousands of files, and name the outliers.")
@click.argument("paths", nargs=-1, required=True)
@only_option
@click.option("--per-channel", is_flag=True, help="Also give each channel's statistics.")
@click.option(
    "--channel-axis", type=int, metavar="N", help="The channel axis.  [default: inferred]"
)
@click.option(
    "--journal", metavar="FILE", help="Keep each file's result here, to resume after a stop."
)
@cluster_option
def command(settings: Settings, paths: tuple[str, ...], **options: Any) -> trainvet.ScanResult:
    """Merge the statistics of saved batches or shards, and name the files that stand out.

    Those are damaged, copied, flipped or partly zero, or differ from the rest in their keys,
    shapes, dtypes or values.

    PATHS are folders, files, globs or URLs.

    \b
    Examples:
      trainvet scan data/batches
      trainvet scan 'data/**/train_*.pt' --per-channel --json
      trainvet scan s3://bucket/batches --journal scan.jsonl --cluster tcp://head:8786
    """
    from trainvet.parallel.tasks import thread_count

    return trainvet.scan(paths, processes=thread_count(), progress=settings.progress, **options)
