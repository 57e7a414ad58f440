"""Documents that are made of several files."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from trainvet.core import limits
from trainvet.core.errors import TrainvetError, damaged
from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document, PickleFacts


def read_json(file: ByteSource) -> dict[str, Any]:
    limits.HEADER.check(file.size)
    try:
        value = json.loads(file.read(0, file.size))
    except (ValueError, RecursionError) as error:
        raise damaged(f"it is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged("it is not a JSON object")
    return value


def add_part(
    whole: Document, name: str, open_part: Callable[[], Document], holding: str = ""
) -> Document | None:
    """Open one file and add all but its tree to `whole`. If it does not open, that is damage."""
    try:
        part = open_part()
    except TrainvetError as error:
        if error.spoils_everything:
            raise
        code = "truncated" if error.code in ("not-found", "truncated") else "unreadable"
        whole.damage.append((code, f"{name} ({error.message}){holding}"))
        return None
    whole.size = (whole.size or 0) + (part.size or 0)
    whole.unread += [f"in {name}, {what}" for what in part.unread]
    whole.files += part.files
    whole.metadata |= part.metadata
    whole.records += [(f"{record} of {name}", storage) for record, storage in part.records]
    whole.damage += [(code, f"in {name}, {what}") for code, what in part.damage]
    whole.no_checksums = whole.no_checksums or part.no_checksums
    if part.pickle:
        facts = whole.pickle = whole.pickle or PickleFacts(part.pickle.is_torch_file)
        facts.refused += part.pickle.refused
        facts.dangerous += part.pickle.dangerous
        facts.obstacle = facts.obstacle or part.pickle.obstacle
    return part
