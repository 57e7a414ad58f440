"""Where sheets go: PNG files, an animated GIF, or a window."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from trainvet.core.atomic import replacing
from trainvet.core.errors import TrainvetError
from trainvet.pictures.canvas import compose, moments
from trainvet.pictures.sheets import Sheet

if TYPE_CHECKING:
    from PIL import Image

_MOST_GIF_PIXELS = 200_000_000  # a byte each, all held until the file is written
_FRAME_MS, _STILL_MS = 160, 1200


class Output:
    """Takes a sheet for each batch."""

    def __init__(self) -> None:
        self.written: list[str] = []

    def add(self, sheet: Sheet) -> bool:
        """Whether it wants more."""
        return True

    def close(self) -> None:
        pass


class Pngs(Output):
    def __init__(self, path: str, is_numbered: bool) -> None:
        super().__init__()
        self._path, self._is_numbered = path, is_numbered

    def add(self, sheet: Sheet) -> bool:
        stem, suffix = os.path.splitext(self._path)
        path = f"{stem}-{len(self.written):04d}{suffix}" if self._is_numbered else self._path
        with replacing(path) as file:
            compose(sheet).save(file, "PNG", compress_level=3)
        self.written.append(path)
        return True


class Gif(Output):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._frames: list[Image.Image] = []
        self._durations: list[int] = []

    def add(self, sheet: Sheet) -> bool:
        from PIL import Image

        steps = moments(sheet)
        for step in steps:
            self._frames.append(
                compose(step).quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
            )
            self._durations.append(_FRAME_MS if len(steps) > 1 else _STILL_MS)
        return sum(frame.width * frame.height for frame in self._frames) < _MOST_GIF_PIXELS

    def close(self) -> None:
        if not self._frames:
            return
        from PIL import Image

        size = max(f.width for f in self._frames), max(f.height for f in self._frames)
        for number, frame in enumerate(self._frames):
            if frame.size != size:
                page = Image.new("P", size, frame.getpixel((0, 0)))
                page.putpalette(frame.getpalette() or [])
                page.paste(frame)
                self._frames[number] = page
        first, *rest = self._frames
        with replacing(self._path) as file:
            first.save(
                file, "GIF", save_all=True, append_images=rest, duration=self._durations, loop=0
            )
        self.written.append(self._path)


class Window(Output):
    """Shows a batch until a key asks for the next."""

    def __init__(self) -> None:
        super().__init__()
        from matplotlib import pyplot

        hint = "Leave out --window for a preview in the terminal, or write a file with -o."
        try:
            self._figure: Any = pyplot.figure("trainvet: space for the next batch, q to stop")
        except (ImportError, RuntimeError) as error:
            raise TrainvetError("no-display", f"no window can be opened: {error}", hint) from None
        self._pyplot = pyplot
        if not self._figure.canvas.required_interactive_framework:
            self.close()
            raise TrainvetError("no-display", "no window can be opened here", hint)
        self._axes, self._goes_on = self._figure.add_axes((0, 0, 1, 1)), False
        self._is_sized = False
        self._figure.canvas.mpl_connect("key_press_event", self._on_key)
        self._figure.canvas.mpl_connect(
            "close_event", lambda _: self._figure.canvas.stop_event_loop()
        )

    def _on_key(self, event: Any) -> None:
        if event.key in (" ", "enter", "right", "n", "q", "escape"):
            self._goes_on = event.key not in ("q", "escape")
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
        self._goes_on = False
        figure.canvas.start_event_loop(0)
        return self._goes_on

    def close(self) -> None:
        self._pyplot.close(self._figure)
