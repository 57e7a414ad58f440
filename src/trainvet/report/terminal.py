"""What the terminal can show. All text is escaped, measured and fitted to it here.

A line is a list of (text, style) spans, and is escaped as it is measured and as it is painted.
"""

from __future__ import annotations

import os
import re
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TextIO, TypeVar

from trainvet.core.text import count, printable
from trainvet.report.blocks import Medium, Pair, Span

_T = TypeVar("_T")
Line = list[Span]

_PIPE_WIDTH = 160
_MIN_WIDTH = 40
_MAX_PROSE_WIDTH = 100
_TEXTS_CACHED = 4096
_STYLES = {
    "bold": "1",
    "dim": "2",
    "error": "1;31",
    "warning": "1;33",
    "note": "36",
    "good": "32",
    "chart": "34",
    "special": "35",
}
_INDEX = re.compile(r"\[[0-9, ]{1,40}\]")  # kept on one line
BARS = "▁▂▃▄▅▆▇█"
_BARS_AND_TOP = BARS + BARS[-1]
_TO_ASCII = str.maketrans(
    {"×": "x", "…": "...", "·": "|", "→": "->", **dict(zip(BARS, "_.:-=+*#", strict=True))}
    | {"«": "{", "»": "}", "⟦": "[[", "⟧": "]]"}
)


@dataclass(frozen=True, slots=True)
class Terminal:
    width: int = 80
    color: bool = False
    unicode: bool = True
    shows_all: bool = False

    @classmethod
    def of(cls, stream: TextIO | None, *, shows_all: bool = False) -> Terminal:
        is_tty = bool(stream and stream.isatty())
        width = _PIPE_WIDTH
        if os.environ.get("COLUMNS", "").isdecimal():
            width = int(os.environ["COLUMNS"])
        elif stream and is_tty:
            width = 80
            with suppress(OSError):
                width = os.get_terminal_size(stream.fileno()).columns or width
        wants_color = (is_tty and os.environ.get("TERM") != "dumb") or os.environ.get("FORCE_COLOR")
        color = bool(wants_color) and not os.environ.get("NO_COLOR")
        return cls(max(width, _MIN_WIDTH), color, _supports_unicode(stream), shows_all)

    @property
    def medium(self) -> Medium:
        return Medium.FULL_TEXT if self.shows_all else Medium.SHORT_TEXT

    def first(self, items: Sequence[_T], limit: int | None) -> Sequence[_T]:
        """Return the items to show. One over the limit is kept, since "1 more" saves no line."""
        is_short = limit is None or len(items) <= limit + 1
        return items if self.shows_all or is_short else items[:limit]

    def safe(self, text: str) -> str:
        """Escape control characters, and those that the encoding lacks."""
        return _safe(text, self.unicode)

    def measure(self, text: str) -> int:
        return _width(text, self.unicode)

    def measure_line(self, line: Line) -> int:
        return sum([_width(text, self.unicode) for text, _ in line])

    def left(self, text: str, width: int) -> str:
        return text + " " * (width - self.measure(text))

    def right(self, text: str, width: int) -> str:
        return " " * (width - self.measure(text)) + text

    def cut(self, text: str, width: int) -> str:
        if self.measure(text) <= width:
            return text
        text = self.safe(text)[: max(width, 0)]  # a key that is cut first is not recognised
        while text and self.measure(text + "…") > width:
            text = text[:-1]
        return text + "…"

    def cut_pair(self, pair: Pair, width: int) -> str:
        """Return "before → after". Long values are cut to `width`, around where they differ."""
        texts = list(pair)
        shared = len(os.path.commonprefix(texts))  # noqa: RUF071 (they are not paths)
        if max(map(len, pair)) > width and shared > width // 2:
            texts = ["…" + text[shared - width // 3 :] for text in pair]
        return " → ".join(self.cut(text, width) for text in texts)

    def fit(self, line: Line) -> Line:
        room = self.width
        for index, (text, style) in enumerate(line):
            width = _width(text, self.unicode)
            if width > room:
                return [*line[:index], (self.cut(text.rstrip(), room) if room > 3 else "", style)]
            room -= width
        return line

    def break_lines(self, text: str, style: str = "") -> Iterator[Line]:
        """Spread text that must not be cut, such as a path, over as many lines as it takes."""
        text = self.safe(text)
        while self.measure(text[: self.width + 1]) > self.width:
            end = self.width
            while self.measure(text[:end]) > self.width:
                end -= 1
            yield [(text[:end], style)]
            text = text[end:]
        yield [(text, style)]

    def wrap(
        self, text: str, indent: int = 0, style: str = "", *leads: Span | None
    ) -> Iterator[Line]:
        """Wrap a paragraph. If it follows leading spans, only its later lines are indented."""
        lead = [span for span in leads if span]
        width = min(self.width, _MAX_PROSE_WIDTH)
        taken = self.measure_line(lead) if lead else indent
        text = self.safe(text)
        if 0 < len(text) <= width - taken and not text.endswith(" "):  # textwrap is slow
            yield [*lead, (text, style)] if lead else [(" " * taken + text, style)]
            return
        parts = textwrap.wrap(
            _INDEX.sub(lambda index: index[0].replace(" ", "\0"), text),
            width,
            initial_indent=" " * taken,
            subsequent_indent=" " * indent,
            break_on_hyphens=False,
        )
        for number, part in enumerate(part.replace("\0", " ") for part in parts or [""]):
            yield [*lead, (part[taken:], style)] if lead and number == 0 else [(part, style)]

    def align(self, rows: Sequence[Sequence[Span]], right: Sequence[int] = ()) -> Iterator[Line]:
        """Align the rows in columns. Those in `right` are right-aligned."""
        columns = zip(*rows, strict=True)
        widths = [max(self.measure(text) for text, _ in column) for column in columns]
        pads = [self.right if column in right else self.left for column in range(len(widths))]
        for row in rows:
            cells = zip(row, pads, widths, strict=True)
            yield [(pad(text, n) + "  ", style) for (text, style), pad, n in cells]

    def paint(self, line: Line) -> str:
        spans = [(_safe(text, self.unicode), style) for text, style in line]
        while spans and not (spans[-1][0].strip() or _is_pixels(spans[-1][1])):
            spans.pop()
        if spans and not _is_pixels(spans[-1][1]):
            spans[-1] = (spans[-1][0].rstrip(), spans[-1][1])
        return "".join(
            f"\x1b[{_STYLES.get(style, style)}m{text}\x1b[0m" if style and self.color else text
            for text, style in spans
        )


def with_all_hint(text: str) -> str:
    """Add to a remark on what was left out the option that shows it."""
    return f"{text} (--all)"


def more(number: int, noun: str = "", indent: int = 0, *, has_no_findings: bool = False) -> Line:
    """Return the line that ends a shortened list."""
    text = count(number, f"more {noun}") if noun else f"{number:,} more"
    if has_no_findings:
        text += ", with no findings"
    return [(" " * indent + with_all_hint(f"… {text}"), "dim")]


# A text is measured several times before it is painted, and most cells repeat.
@lru_cache(_TEXTS_CACHED)
def _safe(text: str, has_unicode: bool) -> str:
    text = printable(text)
    if has_unicode or text.isascii():
        return text
    return text.translate(_TO_ASCII).encode("ascii", "backslashreplace").decode()


@lru_cache(_TEXTS_CACHED)
def _width(text: str, has_unicode: bool) -> int:
    text = _safe(text, has_unicode)
    return len(text) if text.isascii() else sum(map(_character_width, text))


def _is_pixels(style: str) -> bool:
    """Return whether a style is a raw code for two colours, which shows on a space too."""
    return style[:1].isdecimal()


@lru_cache(_TEXTS_CACHED)
def _character_width(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _supports_unicode(stream: TextIO | None) -> bool:
    if not (getattr(stream, "encoding", None) or "utf-8").lower().startswith("utf"):
        return False
    # In the C locale Python switches itself to UTF-8, whatever the terminal can show.
    is_requested = os.environ.get("PYTHONUTF8") or os.environ.get("PYTHONIOENCODING")
    locale = os.environ.get("LC_ALL") or os.environ.get("LANG")
    return bool(is_requested) or not (sys.flags.utf8_mode and locale in ("C", "POSIX"))


def bars(heights: Iterable[float]) -> str:
    """Return counts as a row of bars. Only an empty bin is blank."""
    counts = list(heights)
    top, steps = max(counts), len(BARS)
    return "".join([_BARS_AND_TOP[int(n / top * steps)] if n else " " for n in counts])
