"""Documents that are made of several files."""

from __future__ import annotations

import json
import ntpath
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from trainvet.core import limits
from trainvet.core.errors import DamagedFileError, NotFoundError, TrainvetError
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.tree import Document, Missing, PickleFacts
from trainvet.sources.io.local import LocalFile
from trainvet.sources.scope import Scope


def json_text(file: ByteSource, scope: Scope) -> bytearray:
    """JSON that is within the limits, as far as counting its brackets and commas can tell."""
    limits.HEADER.check(file.size)
    scope.hold(file.size)
    text = file.read(0, file.size)
    scope.spend_nodes(text.count(b"[") + text.count(b"{"))
    scope.spend_opcodes(text.count(b","))
    return text


def read_json(file: ByteSource, scope: Scope) -> dict[str, Any]:
    try:
        value = json.loads(json_text(file, scope))
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"it is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise DamagedFileError("it is not a JSON object")
    return value


def json_document(file: ByteSource, scope: Scope) -> Document:
    from trainvet.sources.live.objects import open_live

    return Document(open_live(read_json(file, scope)).root, "JSON")


@lru_cache(maxsize=4096)
def shard_name(name: str) -> str:
    """In one spelling. Symbolic links are followed: the Hugging Face cache is made of them."""
    if (
        name.startswith(("/", "\\"))
        or ntpath.splitdrive(name)[0]
        or ".." in re.split(r"[/\\]", name)
    ):
        message = f"it names the shard {name!r}, which is outside its folder"
        raise DamagedFileError(message, "Do not trust this checkpoint.")
    return os.path.normpath(name)


def add_part(
    whole: Document, name: str, open_part: Callable[[], Document], holding: str = ""
) -> Document | None:
    """Open one file and add all but its tree to `whole`. If it does not open, that is damage."""
    try:
        part = open_part()
    except TrainvetError as error:
        what = f"{name} ({error.message}){holding}"
        is_missing = isinstance(error, NotFoundError)
        whole.unreadable.append(Absent(what, "truncated") if is_missing else Absent.of(error, what))
        with suppress(TrainvetError):  # it is still part of the input, which is never written over
            whole.files += [LocalFile(error.file)] if error.file else []
        return None
    merge(whole, name, part)
    return part


def merge(whole: Document, name: str, part: Document) -> None:
    whole.size = (whole.size or 0) + (part.size or 0)
    whole.unread += [f"in {name}, {what}" for what in part.unread]
    whole.files += part.files
    whole.metadata |= part.metadata
    whole.records += [(f"{record} of {name}", storage) for record, storage in part.records]
    whole.unreadable += [replace(u, reason=f"in {name}, {u.reason}") for u in part.unreadable]
    whole.missing += [Missing(lost.problem, lost.file or name) for lost in part.missing]
    whole.no_checksums = whole.no_checksums or part.no_checksums
    if part.pickle:
        whole.pickle = whole.pickle or PickleFacts(part.pickle.is_torch_file)
        whole.pickle.add(part.pickle)
