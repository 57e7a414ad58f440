"""Parsing the kinds that the user states."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from trainvet.conventions.box_formats import LAYOUTS
from trainvet.conventions.field_facts import KINDS, Kind, Reading
from trainvet.core.errors import UsageError
from trainvet.core.paths import Globs
from trainvet.core.text import listing

_SPELLINGS: dict[str, Kind | None] = {
    **{kind: kind for kind in KINDS},
    "mask": "class-mask",
    "tokens": "token-ids",
    "edges": "graph-edges",
    "none": None,
}


class StatedKind(NamedTuple):
    globs: Globs
    reading: Reading


def parse_kinds(kinds: Mapping[str, str] | Iterable[str] | str | None) -> tuple[StatedKind, ...]:
    """Parse `--kind GLOB=KIND`, or `kinds={glob: kind}`. Boxes may be `boxes:FORMAT`."""
    if isinstance(kinds, Mapping):
        kinds = [f"{glob}={kind}" for glob, kind in kinds.items()]
    return tuple(map(_parse_kind, [kinds] if isinstance(kinds, str) else kinds or ()))


def _parse_kind(text: str) -> StatedKind:
    glob, _, value = str(text).rpartition("=")
    name, _, box_format = value.strip().lower().replace("_", "-").replace(" ", "-").partition(":")
    if not glob or name not in _SPELLINGS:
        hint = f"Write GLOB=KIND, where KIND is {', '.join(KINDS)} or none."
        raise UsageError(f"--kind {text} does not name a field and its kind", hint)
    if box_format and (name != "boxes" or box_format not in LAYOUTS):
        hint = f"Only boxes have a format, as in boxes:xywh. They are {listing(LAYOUTS, 20)}."
        raise UsageError(f"--kind {text} has an unknown format", hint)
    return StatedKind(Globs([glob]), Reading(_SPELLINGS[name], "option", box_format or None))
