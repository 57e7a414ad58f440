"""The options of `trainvet view`."""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli import options as shared
from trainvet.cli.command import Command, Settings
from trainvet.cli.output import print_lines


@click.command(
    cls=Command,
    short_help="Draw a batch: images, boxes, masks, videos, sound and text.",
    progress_unit="batches",
    runs_user_code=True,
    command_line="source",
)
@click.argument("source")
@click.option("-o", "--output", metavar="FILE", help="Write a .png, an animated .gif or a .html.")
@click.option("--window", is_flag=True, help="Step through the batches in a window.")
@shared.count_or_all_option("--batches", "How many to draw.  [default: 1]")
@shared.count_option("--items", "How many items of a batch to draw.")
@shared.only_option
@click.option("--layout", metavar="BTCHW", help="The axes: B item, T frame, C channel, H and W.")
@shared.count_option("--context", "Keep the last of each X frames.", default=1, metavar="X")
@shared.count_option("--columns", "Tiles per row.  [default: 5 frames or 8 images]")
@click.option("--range", metavar="LOW,HIGH", help="The values to draw as black and as white.")
@click.option("--mean", metavar="R,G,B", help="The mean used to normalise the images.")
@click.option("--std", metavar="R,G,B", help="The std used to normalise the images.")
@click.option("--raw", is_flag=True, help="Do not rescale: floats are 0..1, integers 0..255.")
@shared.names_option
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    metavar="GLOB=KIND",
    help="What a field is, such as bbox=boxes:xywh or x=audio.",
)
@click.option("--class-names", default="", metavar="A,B", help="The classes' names, from number 0.")
@shared.count_option("--sample-rate", "The audio's rate, if the batch has none.", metavar="HZ")
@shared.tokenizer_option
@shared.target_options
def command(settings: Settings, **options: Any) -> trainvet.ViewResult:
    """Find what can be drawn in a batch and draw it, by default in the terminal.

    SOURCE is a saved file, or your own code as file.py:name or module:name: a dataset, a loader,
    or a class or function that makes one.
    Or it is `--` and then the command line that you train with.

    \b
    Examples:
      trainvet view batch.pt
      trainvet view batch.pt --only depth -o depth.png
      trainvet view batch.pt --tokenizer runs/tokenizer
      trainvet view data.py:get_loaders --config config.py --debug --batches all
      trainvet view -o batch.png -- python train.py
    """
    from trainvet.pictures.outputs import Output
    from trainvet.report.text.pictures import TerminalOutput

    is_preview = settings.prints_text and not (options["output"] or options["window"])
    if is_preview:
        options["output"] = TerminalOutput(print_lines)
    elif not (options["output"] or settings.writes_html):
        options["output"] = Output()  # keeps no pixels, so any number of batches fits
    return trainvet.view(
        all=settings.shows_all,
        progress=None if is_preview or options["window"] else settings.progress,
        **options,
    )
