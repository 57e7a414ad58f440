"""Patterns of layer names, and shortening lists of names, as in `blocks.{0..11}.bias`."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, filterfalse, groupby, islice
from operator import sub
from typing import TypeVar

from trainvet.core.text import SEPARATOR, edit_each, listing

MIN_REPEATS = 3  # fewer names are shown one by one
# A whole part of a name. The pattern starts with a digit, which `re` finds fast.
LAYER_NUMBER = re.compile(rf"([0-9](?<![^./{SEPARATOR}][0-9])[0-9]{{0,17}})(?![^./{SEPARATOR}])")
_ANY_NUMBER = re.compile(r"([0-9][0-9]{0,17})")
_T = TypeVar("_T")


class NamePatterns:
    """Many names, to be judged once for each pattern.

    A name's pattern is that name with 0 for each layer number. So whatever does not depend on those
    numbers can be asked of the pattern: a model of 90,000 tensors has a few dozen.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self.distinct: dict[str, str] = {}
        patterns = edit_each(partial(LAYER_NUMBER.sub, "0"), self.names)
        self.patterns = list(map(self.distinct.setdefault, patterns, patterns))  # one for each name

    def where(self, test: Callable[[str], object]) -> list[str]:
        """Return the names whose pattern passes the test, in their order."""
        passed = list(filter(test, self.distinct))
        positions = chain.from_iterable(self._positions[pattern] for pattern in passed)
        return [self.names[position] for position in sorted(positions)]

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        return dict(
            zip(self.distinct, _grouped(range(len(self.names)), self.patterns), strict=True)
        )

    def map(self, judge: Callable[[str], _T]) -> list[_T]:
        """Return, for each name, what `judge` says of its pattern."""
        verdicts = {pattern: judge(pattern) for pattern in self.distinct}
        return list(map(verdicts.__getitem__, self.patterns))

    def groups(self) -> dict[str, list[str]]:
        """Return the names of each pattern."""
        return dict(zip(self.distinct, _grouped(self.names, self.patterns), strict=True))


def split_numbers(name: str) -> list[str]:
    """Split into text and numbers in turn. In `h.3.ln_1.weight` only the 3 is a layer number."""
    parts = LAYER_NUMBER.split(name)
    return parts if len(parts) > 1 else _ANY_NUMBER.split(name)


def pattern_of(name: str) -> str:
    """Return the name with 0 for its numbers, which is equal for one layer of different blocks."""
    return "0".join(split_numbers(name)[::2])


def patterns_of(names: Iterable[str]) -> list[str]:
    """Return the `pattern_of` each name."""
    found = NamePatterns(names)
    others = list(filterfalse(LAYER_NUMBER.search, found.distinct))
    if not others:
        return found.patterns
    merged = dict(zip(others, edit_each(partial(_ANY_NUMBER.sub, "0"), others), strict=True))
    return list(map(merged.get, found.patterns, found.patterns))


def group_by_pattern(names: Sequence[str]) -> list[list[int]]:
    """Return the positions of the names of each `pattern_of`."""
    return _grouped(range(len(names)), patterns_of(names))


def _slots(alike: Sequence[str]) -> list[list[str]]:
    """For names of one pattern: the first number of each, the second of each, and so on."""
    number = LAYER_NUMBER if LAYER_NUMBER.search(alike[0]) else _ANY_NUMBER
    found = number.findall(SEPARATOR.join(alike))
    per_name = len(found) // len(alike)
    return [found[slot::per_name] for slot in range(per_name)]


def merge_names(names: Sequence[str], *, brief: bool) -> str:
    """Write names of one pattern as one. With `brief`, scattered numbers are elided."""
    parts = split_numbers(names[0])
    parts[1::2] = (_ranges(slot, brief) for slot in _slots(names))
    return "".join(parts)


def _ranges(numbers: Sequence[str], brief: bool) -> str:
    ordered = sorted(sorted(dict.fromkeys(numbers)), key=int)  # stable, for 07 beside 7
    # Within a run, a number minus its place is constant.
    offsets, remaining = map(sub, map(int, ordered), range(len(ordered))), iter(ordered)
    runs = [list(islice(remaining, len(list(run)))) for _, run in groupby(offsets)]
    spans = [f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs]
    if brief and len(ordered) > 2 and len(ordered[-1]) > 8:  # such as an old optimizer's addresses
        spans = [ordered[0], "…"]
    elif brief and len(spans) > 3:
        spans[2:-1] = ["…"]
    return ordered[0] if len(ordered) == 1 else "{" + ",".join(spans) + "}"


def fold_names(names: Sequence[str], *, brief: bool = False) -> list[str]:
    """Merge names that differ only in their numbers. With `brief`, each gets its count, as ×12."""
    folded: list[str] = []
    for alike in _grouped(names, patterns_of(names)):
        for group in _split_unless_full(alike):
            if len(set(group)) < MIN_REPEATS:
                folded += group
            else:
                repeats = f" ×{len(group):,}" if brief else ""
                folded.append(merge_names(group, brief=brief) + repeats)
    return folded


def exact_groups(alike: Sequence[str]) -> list[list[str]]:
    """Split names of one pattern into groups whose merged name stands for no other name."""
    if len(alike) < 2 or len(slots := _slots(alike)) < 2:
        return [list(alike)] if alike else []
    rests = list(zip(*slots[1:], strict=True))
    blocks: dict[frozenset[tuple[str, ...]], list[str]] = {}
    for positions in _grouped(range(len(alike)), slots[0]):
        # First numbers that are followed by the same other numbers belong together.
        block = blocks.setdefault(frozenset(map(rests.__getitem__, positions)), [])
        block += map(alike.__getitem__, positions)
    return [group for block in blocks.values() for group in _split_unless_full(block)]


def _split_unless_full(names: list[str]) -> list[list[str]]:
    slots = _slots(names) if names[1:] else []
    # `h.{0,1}.e.{0,1}` stands for four names, so with fewer only the first number is merged.
    is_full = math.prod(len(set(slot)) for slot in slots) == len(set(names))
    return [names] if is_full else _grouped(names, zip(*slots[1:], strict=True))


def _grouped(items: Iterable[_T], keys: Iterable[Hashable]) -> list[list[_T]]:
    groups: defaultdict[Hashable, list[_T]] = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        groups[key].append(item)
    return list(groups.values())


def summarize_names(names: Sequence[str], limit: int = 4) -> str:
    """List the names if they are few, and else at most `limit` prefixes that cover them."""
    if len(names) <= limit:
        return ", ".join(names)
    if len(folded := fold_names(names)) <= limit:
        return _without_long_ranges(", ".join(folded))
    groups: list[str] = []
    # Each prefix, with the only name below it or else None. They are shortened a part at a time.
    starts = _joined((name[: name.rfind(".") + 1], name) for name in names)
    for depth in range(max(start.count(".") for start in starts), 0, -1):
        starts = _joined((_shortened(start, depth), only) for start, only in starts.items())
        groups = fold_names([f"{s}*" if only is None else only for s, only in starts.items()])
        if len(groups) <= limit:
            break
    return _without_long_ranges(listing(groups if groups and groups != ["*"] else folded, limit))


def _without_long_ranges(text: str) -> str:
    """Of over 16 scattered numbers, keep the first eight and the last."""
    return re.sub(r"(\{(?:[0-9.]+,){8})(?:[0-9.]+,){8,}([0-9.]+\})", r"\1…,\2", text)


def _joined(entries: Iterable[tuple[str, str | None]]) -> dict[str, str | None]:
    joined: dict[str, str | None] = {}
    for start, only in entries:
        joined[start] = None if start in joined else only
    return joined


def _shortened(start: str, depth: int) -> str:
    return start[: start.rfind(".", 0, -1) + 1] if start.count(".") > depth else start
