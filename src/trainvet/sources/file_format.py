"""A row of the table of file formats, and the lookups in it. The rows are in `registry`."""

import re
from collections.abc import Callable, Set
from typing import Literal, NamedTuple

from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document
from trainvet.sources.bounds import read_up_to

RESERVED_NAME = "__metadata__"  # safetensors lets no tensor have this name
_HEAD_BYTES = 520


class Format(NamedTuple):
    name: str
    head: bytes | None  # a regular expression for its first bytes
    read: Callable[..., Document]  # takes a ByteSource (an Archive for a zip format) and a Scope
    # For a zip format: tests all member names, and the names below torch's top folder.
    has_members: Callable[[Set[str], Set[str]], bool] | None = None
    suffixes: tuple[str, ...] = ()
    shared_suffixes: tuple[str, ...] = ()  # ambiguous ones, such as .bin
    # What a file is in a run's folder. A "fallback" counts only if there is no "checkpoint".
    role: Literal["checkpoint", "fallback", "data", "compression", "index"] = "data"
    looks_like_text: bool = False  # so a zip member also needs the suffix to be read as this


class FormatTable:
    """Formats in order: the first row that matches is chosen."""

    def __init__(self, *rows: Format) -> None:
        self.rows = rows
        names = ", ".join(dict.fromkeys(row.name for row in rows))
        self.hint = f"trainvet reads checkpoint folders and these formats: {names}."

    def identify(self, file: ByteSource) -> Format | None:
        """Return the file's format, or None if trainvet does not read it."""
        head = read_up_to(file, 0, _HEAD_BYTES)
        return next((r for r in self.rows if r.head and re.match(r.head, head, re.DOTALL)), None)

    def suffixes(self, *roles: str) -> tuple[str, ...]:
        return tuple(suffix for row in self.rows if row.role in roles for suffix in row.suffixes)

    def is_named_like(self, name: str, *roles: str) -> bool:
        """Return whether the name has the suffix of a format in these roles, compressed or not."""
        name = name.lower()
        if name.endswith(self.suffixes("compression")):
            name = name.rpartition(".")[0]
        return name.endswith(self.suffixes(*roles))
