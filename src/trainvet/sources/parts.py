"""Documents that are made of several files."""

from __future__ import annotations

import ntpath
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from trainvet.core.errors import DamagedFileError, NotFoundError, TrainvetError
from trainvet.core.tensor import Absent
from trainvet.core.tree import Document, Missing, PickleFacts
from trainvet.sources.io.local import LocalFile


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
