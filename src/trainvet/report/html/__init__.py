"""The HTML writer: a report as one web page, which needs no other file and no network.

Text from files and from the user's code reaches a page only through the template's escaping, or
as JSON that the script puts into `textContent`.
"""

from __future__ import annotations

import base64
import hashlib
import html
import io
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import trainvet
from trainvet.core.atomic import check_folder_exists, open_atomically
from trainvet.core.errors import UsageError
from trainvet.core.text import printable
from trainvet.findings import Result
from trainvet.findings.stories import Story, examples, stories_by_kind
from trainvet.pictures.sheets import HEAT, Tile
from trainvet.report.blocks import Report, report_of
from trainvet.report.html.parts import Page

if TYPE_CHECKING:
    import jinja2

_HERE = Path(__file__).parent
_FINDINGS_UNFOLDED = 8  # of one kind
_MAX_FINDINGS_FOLDED = 200  # of one kind, where they are many and a table marks them
_CODE = re.compile(r"(?<![\w`])`([^`]+)`(?![\w`])")  # backticks within a name are not markup


@cache
def _template() -> jinja2.Template:
    import jinja2
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    script = (_HERE / "page.js").read_text("utf-8")
    environment.globals.update(
        style=Markup((_HERE / "page.css").read_text("utf-8")),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
        version=trainvet.__version__,
        divide=_shown_and_folded,
        heat_stops=",".join(f"#{colour}" for colour in HEAT),
        data_url=_data_url,
        split_code=_CODE.split,
        dedent=textwrap.dedent,
    )
    return environment.get_template("page.html")


def _shown_and_folded(told: list[Story], is_summed_up: bool) -> tuple[Sequence[Story], list[Story]]:
    if not is_summed_up:
        return told[:_FINDINGS_UNFOLDED], told[_FINDINGS_UNFOLDED:]
    shown = examples(told)[:_FINDINGS_UNFOLDED]
    others = (story for story in told if not any(story is other for other in shown))
    return shown, list(islice(others, _MAX_FINDINGS_FOLDED))


def _data_url(tile: Tile) -> str:
    from PIL import Image

    data = io.BytesIO()
    Image.fromarray(tile.pixels).save(data, "PNG", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


def to_html(result: Result) -> str:
    return render(report_of(result), result)


def render(report: Report, result: Result) -> str:
    return "".join(_pieces(report, result))


def _pieces(report: Report, result: Result) -> Iterator[str]:
    return _template().generate(
        report=report,
        page=Page(report),
        result=result,
        kinds=stories_by_kind(result.findings),
        verdict=result._verdict(),
    )


def for_notebook(result: Result) -> str:
    """Return the page in a frame, so that its styles and shortcuts stay out of the notebook."""
    return (
        f'<iframe title="trainvet {result.command}" srcdoc="{html.escape(to_html(result))}" '
        'style="width:100%;height:36rem;border:0"></iframe>'
    )


def check_destination(path: str) -> None:
    """Raise if the page cannot be saved there, or if it would overwrite, say, a checkpoint."""
    check_folder_exists(path)
    is_page = path.lower().endswith((".html", ".htm"))
    if os.path.isfile(path) and os.path.getsize(path) and not is_page:
        hint = "Name a new file, or one that ends in .html."
        raise UsageError("it exists, and the page would replace it", hint, path)


def save(result: Result, path: str) -> None:
    check_destination(path)
    pieces = _pieces(report_of(result), result)  # This reads all that the page needs.
    with open_atomically(path) as file:
        file.writelines(map(str.encode, pieces))
