"""Paths as text, as JSON and as globs."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Iterable, Sequence

from trainvet.core.errors import NoMatchError
from trainvet.core.text import listing
from trainvet.core.tree import Key, Path


def key_text(key: Key) -> str:
    return key if isinstance(key, str) else str(key)


def path_text(path: Path) -> str:
    return "/".join([(k if isinstance(k, str) else str(k)).replace("/", "\\/") for k in path])


def path_json(path: Path) -> list[str | int | float | None]:
    return [key_json(key) for key in path]


def key_json(key: Key) -> str | int | float | None:
    if key is None or isinstance(key, str | int) or (isinstance(key, float) and math.isfinite(key)):
        return key
    return key_text(key)


def is_within(path: Path, parent: Path) -> bool:
    return path[: len(parent)] == parent


def glob_for(path: Path) -> str:
    """Return a glob that matches this path and everything below it."""
    return re.sub(r"([*?[])", r"[\1]", path_text(path))


def no_match(patterns: Sequence[str], paths: Iterable[Path], noun: str = "path") -> NoMatchError:
    """Return the error for patterns that select none of `paths`."""
    examples = [path_text(path) for path in paths]
    hint = f"Paths here look like {listing(examples, 3)}."
    message = f"no {noun} matches {listing(patterns)}"
    return NoMatchError(message, hint if any(examples) else "It holds one value.")


class Globs:
    """Shell patterns for paths. `*` crosses `/`, and a match selects everything below it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(patterns)
        # A key with brackets in it, typed as it is shown, matches too.
        forms = [f for p in self.patterns for f in (fnmatch.translate(p), re.escape(p) + r"\Z")]
        self._regex = re.compile("|".join(forms) or "(?!)")

    @classmethod
    def of(cls, patterns: str | Iterable[str]) -> Globs | None:
        """Parse a user's argument. Return None if it is empty, which selects everything."""
        listed = [patterns] if isinstance(patterns, str) else list(patterns)
        return cls(listed) if listed else None

    def matches(self, text: str) -> bool:
        return self._regex.match(text) is not None

    def covers(self, path: Path) -> bool:
        return any(self.matches(path_text(path[:end])) for end in range(len(path), -1, -1))
