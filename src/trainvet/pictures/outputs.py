"""Where sheets go: PNG files, an animated GIF, or a window."""

import os
from typing import Any

import numpy as np
from PIL import Image

from trainvet.core.atomic import open_atomically
from trainvet.core.errors import NoDisplayError, UsageError
from trainvet.pictures.canvas import BACKGROUND, animation_frames, compose
from trainvet.pictures.sheets import INF_COLOUR, NAN_COLOUR, Sheet

_MAX_GIF_PIXELS = 200_000_000  # a byte each, all held until the file is written
_MAX_GIF_SIDE = 65_535
_FRAME_MS, _STILL_MS = 160, 1200


class Output:
    """Receives a sheet for each batch. The base class discards them."""

    written: tuple[str, ...] = ()  # file names
    is_full = False

    def add(self, sheet: Sheet) -> bool:
        """Take a sheet, and return whether to go on with the next batch."""
        return True

    def close(self) -> None:
        pass


class PngOutput(Output):
    def __init__(self, path: str, is_numbered: bool) -> None:
        self._path, self._is_numbered = path, is_numbered

    def add(self, sheet: Sheet) -> bool:
        stem, suffix = os.path.splitext(self._path)
        path = f"{stem}-{len(self.written):04d}{suffix}" if self._is_numbered else self._path
        with open_atomically(path) as file:
            compose(sheet).save(file, "PNG", compress_level=3)
        self.written += (path,)
        return True


def _with_palette(picture: Image.Image) -> Image.Image:
    """Quantize to 256 colours, reserving those of NaN and Inf so that single pixels survive."""
    if max(picture.size) > _MAX_GIF_SIDE:
        raise UsageError("the picture is too large for a GIF", "Give fewer --items.")
    markers, pixels = (NAN_COLOUR, INF_COLOUR, BACKGROUND), np.array(picture)
    masks = [np.logical_and.reduce(np.moveaxis(pixels == colour, 2, 0)) for colour in markers]
    pixels[masks[0] | masks[1]] = BACKGROUND  # so that no other colour is rounded to a marker
    first = 256 - len(markers)
    reduced = Image.fromarray(pixels).quantize(first, dither=Image.Dither.NONE)
    entries = np.array(reduced)
    for number, mask in enumerate(masks, first):
        entries[mask] = number
    palette = bytes(reduced.getpalette() or []).ljust(3 * first, b"\0")[: 3 * first]
    frame = Image.fromarray(entries)
    frame.putpalette(palette + b"".join(map(bytes, markers)))
    return frame


class GifOutput(Output):
    def __init__(self, path: str) -> None:
        self._path = path
        self._frames: list[Image.Image] = []
        self._ms: list[int] = []  # the duration of each frame

    def add(self, sheet: Sheet) -> bool:
        steps = animation_frames(sheet)
        for step in steps:
            self._frames.append(_with_palette(compose(step)))
            self._ms.append(_FRAME_MS if len(steps) > 1 else _STILL_MS)
        self.is_full = sum(frame.width * frame.height for frame in self._frames) > _MAX_GIF_PIXELS
        return True

    def close(self) -> None:
        if not self._frames:
            return
        size = max(f.width for f in self._frames), max(f.height for f in self._frames)
        for number, frame in enumerate(self._frames):
            if frame.size != size:
                page = Image.new("P", size, frame.getpixel((0, 0)))
                page.putpalette(frame.getpalette() or [])
                page.paste(frame)
                self._frames[number] = page
        first, *rest = self._frames
        with open_atomically(self._path) as file:
            first.save(file, "GIF", save_all=True, append_images=rest, duration=self._ms, loop=0)
        self.written = (self._path,)


class WindowOutput(Output):
    """Shows a batch until a key asks for the next."""

    def __init__(self) -> None:
        from matplotlib import pyplot

        hint = "Leave out --window for a preview in the terminal, or write a file with -o."
        try:
            self._figure: Any = pyplot.figure("trainvet: space for the next batch, q to stop")
        except (ImportError, RuntimeError) as error:
            raise NoDisplayError(f"no window can be opened: {error}", hint) from None
        self._pyplot = pyplot
        if not self._figure.canvas.required_interactive_framework:
            self.close()
            raise NoDisplayError("no window can be opened here", hint)
        self._axes = self._figure.add_axes((0, 0, 1, 1))
        self._wants_next = self._is_sized = False
        canvas = self._figure.canvas
        canvas.mpl_connect("key_press_event", self._on_key)
        canvas.mpl_connect("close_event", lambda _: canvas.stop_event_loop())

    def _on_key(self, event: Any) -> None:
        if event.key in (" ", "enter", "right", "n", "q", "escape"):
            self._wants_next = event.key not in ("q", "escape")
            self._figure.canvas.stop_event_loop()

    def add(self, sheet: Sheet) -> bool:
        picture, figure = compose(sheet), self._figure
        if not self._is_sized:
            fit = min(1, 1400 / picture.width, 900 / picture.height) / figure.dpi
            figure.set_size_inches(picture.width * fit, picture.height * fit)
            self._is_sized = True
        self._axes.clear()
        self._axes.set_axis_off()
        self._axes.imshow(picture)
        figure.show()
        figure.canvas.draw_idle()
        self._wants_next = False
        figure.canvas.start_event_loop(0)
        return self._wants_next

    def close(self) -> None:
        self._pyplot.close(self._figure)
