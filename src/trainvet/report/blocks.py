"""The blocks that a report is made of. Both writers can draw each of them.

A report is built for one writer, which reads it once. So any `Iterable` field may be a generator,
and what that writer does not show is never computed. A `limit` is how many entries the terminal
shows without --all. A style is "bold", "dim", "good" or a severity.
"""

import importlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Flag, auto
from typing import TYPE_CHECKING, Literal, NamedTuple

from trainvet.core.text import rounded
from trainvet.core.tree import Path
from trainvet.findings import Finding, Result

if TYPE_CHECKING:
    from trainvet.contents.outline import Outline
    from trainvet.pictures.sheets import Panel
    from trainvet.tokens.passages import Run

Span = tuple[str, str]  # text and style


class Medium(Flag):
    SHORT_TEXT = auto()
    FULL_TEXT = auto()  # with --all
    PAGE = auto()
    TEXT = SHORT_TEXT | FULL_TEXT
    ANY = TEXT | PAGE


class Report(NamedTuple):
    """What a command's `layout(result)` returns."""

    title: str
    summary: Iterable["Block"]  # follows the title directly
    sections: Iterable["Section"] = ()
    has_text_title: bool = True
    headline: Span | None = None  # the answer in a few words, for the top of the page
    folder: str = ""  # a prefix to leave out of the findings' file names
    has_findings_first: bool = False  # in the text too, since the sections are their evidence
    # The findings are many, and its sections show where they are. So a few examples are listed.
    sums_up_findings: bool = False


class Section(NamedTuple):
    """Left out if its blocks are empty. Without a title, it joins the page's summary."""

    title: str
    blocks: Iterable["Block"]
    note: str = ""  # after the title
    media: Medium = Medium.ANY
    has_text_title: bool = True
    title_is_name: bool = False  # otherwise the page capitalises it
    key: Hashable = None  # see links.py


class Only(NamedTuple):
    """Blocks that only some media show."""

    media: Medium
    blocks: Iterable["Block"]


class Paragraph(NamedTuple):
    """Text after an optional `lead`, with which only the later lines are indented."""

    text: str
    style: str = ""
    indent: int = 0
    lead: Span | None = None
    overflow: Literal["wrap", "break", "cut"] = "wrap"  # at a word, at any character, or with …
    limit: tuple[int, str] | None = None  # lines, and its size in words, such as "9 fields"


class Names(NamedTuple):
    """A list. The terminal gives each name a line, unless it is inline. The page has a table."""

    names: Sequence[str]
    limit: int | None = None
    folds: bool = False  # whether names that differ only in their numbers are merged
    is_inline: bool = False
    prefix: str = ""  # before an inline list
    indent: int = 2  # of an inline list
    paths: Sequence[Path] = ()  # of the names, for links from findings


class Omitted(NamedTuple):
    """Says that only some of the batches, or the like, are shown."""

    shown: int
    total: int
    noun: str


class Number(NamedTuple):
    text: str
    value: float  # by which the page sorts
    style: str = ""
    share: float | None = None  # from 0 to 1, which the page draws as a bar


class Histogram(NamedTuple):
    counts: Callable[[int], Sequence[float] | None]  # given the number of bins that is wanted
    is_sampled: bool


class Pair(NamedTuple):
    """Two values. If they are long, they are shown from where they differ."""

    before: str
    after: str


Cell = str | Number | Histogram


def number(value: float | None, text: str | None = None, digits: int = 4) -> str | Number:
    """Return a cell for a number, or an empty one for None."""
    if value is None:
        return ""
    if text is None:
        text = f"{value:,}" if isinstance(value, int) else rounded(value, digits)
    return Number(text, value)


class Row(NamedTuple):
    """A row of `Facts` or of a `Table`. Only the page uses the fields from `depth` on."""

    label: str
    cells: Iterable[Cell] = ()
    text: str | Pair = ""  # the value in words, where no cells are shown
    note: str = ""  # a remark after either; a table in the terminal has no room for it
    style: str = ""
    details: Iterable["Block"] = ()  # under the row
    depth: int = 0
    full_name: str = ""  # the label, once sorting has undone the nesting
    hidden_cells: Iterable[Cell] = ()  # for sorting by the columns that the text or note covers
    key: Hashable = None  # see links.py


class Column(NamedTuple):
    """A column is left out if all its cells are empty."""

    title: str
    is_number: bool = False
    is_minor: bool = False  # a narrow page hides it at first
    drop_order: int = 0  # a narrow terminal drops 1 first, then 2, ..., and never 0
    style: str = ""
    media: Medium = Medium.ANY


class Facts(NamedTuple):
    """Labels and their texts. The terminal aligns them."""

    rows: Sequence[Row]
    limit: int | None = None
    noun: str = ""  # what a row is, as in "… 3 more groups"
    indent: int = 2
    label_style: str = ""
    wraps: bool = False  # otherwise a long line is cut
    columns: Sequence[Column] = ()  # with these, the page shows the rows as a table


class Table(NamedTuple):
    """The first column holds the rows' labels. On the page, rows fold, filter and sort.

    If no column has a title, there is no header, and the page shows the rows as plain facts.
    """

    columns: Sequence[Column]
    rows: Sequence[Row]
    limit: int | None = None
    keeps_flagged: bool = False  # whether as many errors and warnings are shown beyond the limit
    has_markers: bool = False  # whether the indent holds ! for an error and * for a good row
    long_labels: Literal["own line", "cut", "overflow"] = "own line"


class Marker(NamedTuple):
    x: float
    label: str  # without one, it is only a tick on the axis
    style: str
    is_event: bool = False  # and not a checkpoint


class Curve(NamedTuple):
    title: str
    x_title: str
    ys: Sequence[float]
    xs: Sequence[float | None] | None = None  # by default 0, 1, ...; None for an unknown one
    tips: Sequence[str] = ()  # for each point, under the pointer
    markers: Sequence[Marker] = ()
    heading: Paragraph | None = None  # in place of the title, above a large chart in the terminal
    caption: str = ""
    media: Medium = Medium.ANY
    is_by_step: bool = False  # in the terminal too it shows every peak, and the markers
    label: str = ""  # with `others`, what tells it from them
    others: Sequence["Curve"] = ()  # drawn on the same axes


class Bars(NamedTuple):
    """Bars of equal width from `low` to `high`. Only the page draws them.

    A height of NaN is drawn as a cross, and one of Inf as a pale bar up to the top.
    """

    title: str
    x_title: str
    low: float
    high: float
    heights: Sequence[float]
    tips: Sequence[str]
    is_integer: bool = False
    caption: str = ""


class Charts(NamedTuple):
    """In the terminal, a curve is a sparkline. A large one starts from 0, and takes a few rows."""

    charts: Sequence[Curve | Bars]
    limit: int | None = None
    is_large: bool = False


class Tree(NamedTuple):
    """The contents of a file or of a batch."""

    outline: "Outline"
    findings: Sequence[Finding]
    batch: int | None = None
    stage: str | None = None


class Pictures(NamedTuple):
    panels: Sequence["Panel"]
    keys: Sequence[Hashable] = ()  # for each panel; see links.py
    titles: Sequence[str] = ()  # on the page, in place of the panels' names
    heading: str = ""  # in the terminal
    files: Sequence[str | None] = ()  # on the page, under the titles
    cards: Sequence[Sequence[int]] = ()  # for a gallery: the panels that share each small frame


class TokenRow(NamedTuple):
    title: str
    note: str
    runs: Sequence["Run"]


class Tokens(NamedTuple):
    """Decoded rows, with the tokens that are trained on, masked, padding or special told apart."""

    rows: Sequence[TokenRow]
    total: int  # of rows, including those that were not decoded
    limit: int | None = None


Block = Only | Paragraph | Names | Omitted | Facts | Table | Charts | Tree | Pictures | Tokens


def report_of(result: Result) -> Report:
    module = importlib.import_module(f"trainvet.commands.{result.command}.layout")
    report: Report = module.layout(result)
    return report


def blocks_for(medium: Medium, blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield the blocks that this medium shows, without the empty ones."""
    for block in blocks:
        match block:
            case Only():
                if medium in block.media:
                    yield from blocks_for(medium, block.blocks)
            case Names([]) | Facts([]) | Table(rows=[]) | Charts([]) | Pictures([]) | Tokens([]):
                pass
            case Omitted(shown, total) if shown >= total:
                pass
            case _:
                yield block
