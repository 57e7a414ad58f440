"""Pictures in the terminal: two pixels per character in colour, and text shades without colour."""

import os
import textwrap
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, zip_longest
from typing import Any

import numpy as np
from PIL import Image

from trainvet.pictures.colouring import heat_colours
from trainvet.pictures.outputs import Output
from trainvet.pictures.sheets import INF_COLOUR, NAN_COLOUR, Colour, Grid, Panel, Sheet
from trainvet.report.blocks import Pictures
from trainvet.report.terminal import Line, Terminal

_MIN_FRAME_WIDTH, _MIN_IMAGE_WIDTH, _MAX_TILE_WIDTH = 10, 22, 64  # characters
_MAX_CAPTION_LINES = 3
_SHADES = " .:-=+*#%@"
_LUMA_WEIGHTS = (0.3, 0.59, 0.11)
_MARKS = {NAN_COLOUR: "N", INF_COLOUR: "I"}
_CUBE = (0, 95, 135, 175, 215, 255)  # the levels of a 256-colour terminal


class TerminalOutput(Output):
    """Prints each batch as it comes, until the pipe is closed."""

    def __init__(self, write: Callable[[Callable[[Terminal], Iterable[Line]]], bool]) -> None:
        self._write = write

    def add(self, sheet: Sheet) -> bool:
        block = Pictures(sheet.panels, heading=sheet.title)
        gap: list[Line] = [[]] if sheet.panels[0].batch else []
        return self._write(lambda terminal: chain(gap, draw_pictures(block, terminal)))


def draw_pictures(block: Pictures, terminal: Terminal) -> Iterator[Line]:
    if block.heading:
        yield from terminal.wrap(block.heading, 2, "bold")
    for panel in block.panels:
        yield []
        name = terminal.cut(panel.name, terminal.width // 2)
        yield from terminal.wrap(panel.caption, 2, "dim", (f"{name}  ", "bold"))
        yield from _legend(panel, terminal)
        for grid in panel.grids:
            if grid.title:
                yield terminal.fit([(grid.title, "")])
            yield from _grid(grid, panel, terminal)


def _legend(panel: Panel, terminal: Terminal) -> Iterator[Line]:
    line: Line = []
    if panel.colour_bar:
        bar = _rows(heat_colours(np.tile(np.linspace(0, 1, 20), (2, 1))), terminal)[0]
        line += [(f"{panel.colour_bar[0]} ", "dim"), *bar, (f" {panel.colour_bar[1]}  ", "dim")]
    for text, colour in panel.legend:
        if terminal.measure_line(line) + len(text) + 5 > terminal.width:
            yield line
            line = []
        line += [*_rows(np.full((2, 2, 3), colour, np.uint8), terminal)[0], (f" {text}  ", "dim")]
    if line:
        yield line


def _grid(grid: Grid, panel: Panel, terminal: Terminal) -> Iterator[Line]:
    is_narrow = "T" in panel.layout or grid.has_given_columns
    min_width = _MIN_FRAME_WIDTH if is_narrow else _MIN_IMAGE_WIDTH
    columns = max(1, min(grid.columns, len(grid.tiles), (terminal.width + 1) // (min_width + 1)))
    cell = min((terminal.width + 1) // columns - 1, _MAX_TILE_WIDTH)
    for start in range(0, len(grid.tiles), columns):
        tiles = grid.tiles[start : start + columns]
        blocks = [_rows(_resized(tile.pixels, cell, panel), terminal) for tile in tiles]
        for parts in zip_longest(*blocks, fillvalue=[]):
            line: Line = []
            for part in parts:
                line += [*part, (" " * (cell + 1 - terminal.measure_line(part)), "")]
            yield line
        captions = [_caption(tile.caption, cell, terminal) for tile in tiles]
        for texts in zip_longest(*captions, fillvalue=""):
            yield [(terminal.left(text, cell + 1), "dim") for text in texts]


def _caption(text: str, cell: int, terminal: Terminal) -> list[str]:
    """Wrap a caption, which may be a long prompt, to at most three lines."""
    lines = textwrap.wrap(terminal.safe(text), cell)
    if len(lines) > _MAX_CAPTION_LINES:
        lines[_MAX_CAPTION_LINES - 1 :] = [" ".join(lines[_MAX_CAPTION_LINES - 1 :])]
    return [terminal.cut(line, cell) for line in lines]


def _resized(pixels: Any, cell: int, panel: Panel) -> Any:
    height, width = pixels.shape[:2]
    zoom = cell / max(height, width)
    size = max(1, round(width * zoom)), 2 * max(1, round(height * zoom / 2))
    is_sharp = zoom >= 1 or panel.kind == "mask"
    method = Image.Resampling.NEAREST if is_sharp else Image.Resampling.BOX
    resized = np.array(Image.fromarray(pixels).resize(size, method))
    if zoom < 1 and (panel.nan or panel.inf):  # a few NaN or Inf must not be averaged away
        is_nan = (pixels == panel.nan_colour).all(-1)
        is_rare = ~is_nan if panel.nan_colour != NAN_COLOUR else is_nan
        rows, columns = (is_rare | (pixels == INF_COLOUR).all(-1)).nonzero()
        resized[rows * size[1] // height, columns * size[0] // width] = pixels[rows, columns]
    return resized


def _rows(pixels: Any, terminal: Terminal) -> list[Line]:
    """Return a line for every two rows of pixels, whose number must be even."""
    pairs = [
        list(zip(map(tuple, top), map(tuple, bottom), strict=True))
        for top, bottom in zip(pixels[::2].tolist(), pixels[1::2].tolist(), strict=True)
    ]
    if not terminal.color:
        return [[("".join(_shade(*pair) for pair in row), "")] for row in pairs]
    has_true_colour = os.environ.get("COLORTERM") in ("truecolor", "24bit")
    code = _true_colour if has_true_colour else _nearest_of_256
    character = "▀" if terminal.unicode else " "
    styles = ((f"38;{code(top)};48;{code(bottom)}" for top, bottom in row) for row in pairs)
    return [[(character * len(list(run)), style) for style, run in groupby(row)] for row in styles]


def _shade(top: Any, bottom: Any) -> str:
    brightness = sum(w * (a + b) for w, a, b in zip(_LUMA_WEIGHTS, top, bottom, strict=True))
    return _MARKS.get(top) or _MARKS.get(bottom) or _SHADES[int(brightness / 511 * len(_SHADES))]


def _true_colour(colour: Colour) -> str:
    return "2;{};{};{}".format(*colour)


def _nearest_of_256(colour: Colour) -> str:
    steps = [0 if level < 48 else max(1, (level - 35) // 40) for level in colour]
    grey = min(23, max(0, (sum(colour) // 3 - 3) // 10))
    cube_error = sum((_CUBE[step] - level) ** 2 for step, level in zip(steps, colour, strict=True))
    if sum((8 + 10 * grey - level) ** 2 for level in colour) < cube_error:
        return f"5;{232 + grey}"
    return f"5;{16 + 36 * steps[0] + 6 * steps[1] + steps[2]}"
