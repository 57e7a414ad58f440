"""Which paths a file must have and which it must not, going by the other files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from trainvet.commands.scan.fields import Merged
from trainvet.core.tree import Path

_MOST_ODD_FILES = 3  # that bring new keys to one mapping; with more, its keys may be data
_LEAST_ALIKE_ITEMS = 3


class Keys:
    def __init__(self, fields: dict[str, Merged], files: int) -> None:
        self._files = files
        self.usual = [merged for merged in fields.values() if 2 * merged.count > files]
        start = 0 if _is_a_list_of_samples(self.usual) else 1  # the slots of a tuple count
        # A list may have any length, as a tensor's first axis may, and may be empty.
        fixed = [
            merged
            for merged in fields.values()
            if not any(type(key) is int for key in merged.path[start:])
            and repr((*merged.path, 0)) not in fields
        ]
        self._required = {repr(m.path): m for m in fixed if 2 * m.count > files}
        rare = [merged for merged in fixed if 2 * merged.count < files] if self.usual else []
        for depth in (1, 0):
            rare = list(self._without_data_keys(rare, depth))
        self._rare = {repr(merged.path): merged for merged in rare}

    def _without_data_keys(self, rare: list[Merged], depth: int) -> Iterator[Merged]:
        """Leaves out mappings by sample id or the like, found `depth` below the shared paths."""
        shared = {m.path[:end] for m in self.usual for end in range(len(m.path) + 1)}
        mappings = defaultdict(list)
        for merged in rare:
            end = max(n for n in range(len(merged.path) + 1) if merged.path[:n] in shared)
            mappings[merged.path[: end + depth]].append(merged)
        for members in mappings.values():
            is_varied = len({merged.first_file for merged in members}) > _MOST_ODD_FILES
            if not (is_varied and 2 * sum(merged.count for merged in members) > self._files):
                yield from members

    def differences(self, present: Collection[str]) -> Iterator[tuple[Path, str]]:
        for key, merged in self._required.items():
            if key not in present:
                yield merged.path, f"is missing, and {self._share(merged)} have it"
        for key in present:
            if rare := self._rare.get(key):
                yield rare.path, f"is in only {self._share(rare)}"

    def _share(self, merged: Merged) -> str:
        return f"{merged.count:,} of {self._files:,} files"


def _is_a_list_of_samples(usual: list[Merged]) -> bool:
    """Whether the files hold a list at the top whose items are all laid out alike."""
    items = defaultdict(set)
    for merged in usual:
        items[merged.path[:1]].add((merged.path[1:], merged.dtype, len(merged.shape)))
    return len(items) >= _LEAST_ALIKE_ITEMS and len(set(map(frozenset, items.values()))) == 1
