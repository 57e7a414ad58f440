"""The entries of one container, and matching those of two by their keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from trainvet.core.tree import Key, Node, Path


class Entries(NamedTuple):
    """Parallel lists."""

    keys: Sequence[Hashable]  # equal for entries that are to be paired
    paths: Sequence[Path]
    nodes: Sequence[Node]

    def take(self, positions: Sequence[int]) -> Entries:
        return Entries._make([column[k] for k in positions] for column in self)


class Matched(NamedTuple):
    left: Entries
    right: Entries  # in the order of `left`
    only_left: Entries
    only_right: Entries


_NONE = Entries((), (), ())


def exact_key(key: Key) -> Hashable:
    """Return a key under which 1, 1.0, True and "1" all differ. It hashes no number."""
    return key if isinstance(key, str) else (repr(key),)


def match(left: Entries, right: Entries) -> Matched:
    """Every entry is in the result once, even if its key is not unique."""
    if left.keys == right.keys and left.paths == right.paths:
        return Matched(left, right._replace(paths=left.paths), _NONE, _NONE)  # which saves memory
    keys, others = left.keys, right.keys
    if repeated := {*_repeated(keys), *_repeated(others)}:
        keys, others = _told_apart(left, repeated), _told_apart(right, repeated)
    unmatched = dict(zip(others, range(len(others)), strict=True))
    partners = [unmatched.pop(key, None) for key in keys]
    return Matched(
        left.take([k for k, partner in enumerate(partners) if partner is not None]),
        right.take([partner for partner in partners if partner is not None]),
        left.take([k for k, partner in enumerate(partners) if partner is None]),
        right.take(list(unmatched.values())),
    )


def _repeated(keys: Sequence[Hashable]) -> list[Hashable]:
    counts = Counter(keys)
    return [key for key, n in counts.items() if n > 1] if len(counts) < len(keys) else []


def _told_apart(entries: Entries, repeated: set[Hashable]) -> list[Hashable]:
    """Add to each repeated key the entry's own, and how often that came before."""
    keys, seen = list(entries.keys), Counter[Hashable]()
    for position, (key, path) in enumerate(zip(entries.keys, entries.paths, strict=True)):
        if key in repeated:
            seen[own := (key, exact_key(path[-1]))] += 1
            keys[position] = own, seen[own]
    return keys
