"""Results as web pages. The module named after a command builds that command's page.

Text from files and from the user's code reaches a page only through the template's escaping, or
as JSON that the script puts into `textContent`.
"""

from __future__ import annotations

import base64
import hashlib
import html
import importlib
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import trainvet
from trainvet.core.atomic import write_atomically
from trainvet.core.errors import ExternalError, UsageError
from trainvet.findings.result import Result
from trainvet.report.findings import by_kind
from trainvet.report.html.blocks import Page, visible

if TYPE_CHECKING:
    import jinja2

_HERE = Path(__file__).parent
_FINDINGS_UNFOLDED = 8  # of one kind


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
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    script = (_HERE / "page.js").read_text("utf-8")
    environment.globals.update(
        style=Markup((_HERE / "page.css").read_text("utf-8")),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
        version=trainvet.__version__,
        unfolded=_FINDINGS_UNFOLDED,
    )
    return environment.get_template("page.html")


def to_html(result: Result) -> str:
    page: Page = importlib.import_module(f"trainvet.commands.{result.command}.page").page(result)
    kinds = {
        kind: [(finding, page.place_of(finding)) for finding in findings]
        for kind, findings in by_kind(result).items()
    }
    return _template().render(
        page=page,
        command=result.command,
        kinds=kinds,
        verdict=result._verdict(),
        ignored=result.ignored,
        summary=[
            *page.facts,
            *(
                ("not checked" * (not n), text)
                for n, text in enumerate(result.coverage.not_checked)
            ),
        ],
    )


def for_notebook(result: Result) -> str:
    """In a frame, so that the page and the notebook keep their styles and their keys apart."""
    return (
        f'<iframe title="trainvet {result.command}" srcdoc="{html.escape(to_html(result))}" '
        'style="width:100%;height:36rem;border:0"></iframe>'
    )


def check_destination(path: str) -> None:
    """A slip of the hand must not put a page in the place of a checkpoint."""
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise ExternalError("its folder does not exist", "Make it first.", path)
    if (
        os.path.isfile(path)
        and os.path.getsize(path)
        and not path.lower().endswith((".html", ".htm"))
    ):
        hint = "Name a new file, or one that ends in .html."
        raise UsageError("it exists, and a page would replace it", hint, path)


def save(result: Result, path: str) -> None:
    check_destination(path)
    write_atomically(path, to_html(result).encode())
