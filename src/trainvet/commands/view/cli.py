"""trainvet view"""

from __future__ import annotations

from typing import Any

import click

import trainvet
from trainvet.cli.common import Shared, only_option, print_drawn, reporting
from trainvet.cli.targets import CountOrAll, names_option, target_options

_POSITIVE = click.IntRange(1)


@click.command(short_help="Draw the images, videos and masks of a batch.")
@click.argument("source")
@click.option("-o", "--output", metavar="FILE", help="Write a .png, an animated .gif or a .html.")
@click.option("--window", is_flag=True, help="Step through the batches in a window.")
@click.option(
    "--batches", type=CountOrAll(), metavar="N|all", help="How many to draw.  [default: 1]"
)
@click.option("--items", type=_POSITIVE, metavar="N", help="How many items of a batch to draw.")
@only_option
@click.option("--layout", metavar="BTCHW", help="The axes: B item, T frame, C channel, H and W.")
@click.option(
    "--context", type=_POSITIVE, default=1, metavar="X", help="Keep the last of each X frames."
)
@click.option("--columns", type=_POSITIVE, metavar="N", help="Tiles a row: 5 frames, or 8 images.")
@click.option("--range", metavar="LOW,HIGH", help="The values that are black and white.")
@click.option("--mean", metavar="R,G,B", help="The mean that it was normalised with.")
@click.option("--std", metavar="R,G,B", help="The std that it was normalised with.")
@click.option("--raw", is_flag=True, help="Correct nothing: floats as 0..1, integers as 0..255.")
@names_option
@target_options
@reporting
def command(shared: Shared, source: str, **options: Any) -> trainvet.ViewResult:
    """Find what can be drawn in a batch and draw it, by default in the terminal.

    SOURCE is a saved file, or your own code as file.py:name or module:name: a dataset, a loader,
    or what makes one.

    \b
    Examples:
      trainvet view batch.pt
      trainvet view batch.pt --only depth -o depth.png
      trainvet view data.py:get_loaders --config config.py --debug --batches all
    """
    from trainvet.commands.view.layout import TerminalOutput
    from trainvet.pictures.outputs import Output

    is_preview = shared.prints_text and not (options["output"] or options["window"])
    if is_preview:
        options["output"] = TerminalOutput(print_drawn)
    elif not (options["output"] or shared.writes_html):
        options["output"] = Output()  # JSON has room for any number of batches
    return trainvet.view(
        source,
        all=shared.shows_all,
        ignore=shared.ignore,
        progress=None if is_preview or options["window"] else shared.progress,
        **options,
    )
