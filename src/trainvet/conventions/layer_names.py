"""Patterns of layer names, and shortening lists of names, as in `blocks.{0..11}.bias`."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import compress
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
        passed = set(filter(test, self.distinct))
        return list(compress(self.names, map(passed.__contains__, self.patterns))) if passed else []

    def map(self, judge: Callable[[str], _T]) -> list[_T]:
        """Return, for each name, what `judge` says of its pattern."""
        verdicts = {pattern: judge(pattern) for pattern in self.distinct}
        return list(map(verdicts.__getitem__, self.patterns))

    def groups(self) -> dict[str, list[str]]:
        """Return the names of each pattern."""
        groups: dict[str, list[str]] = {pattern: [] for pattern in self.distinct}
        for pattern, name in zip(self.patterns, self.names, strict=True):
            groups[pattern].append(name)
        return groups


def split_numbers(name: str) -> list[str]:
    """Split into text and numbers in turn. In `h.3.ln_1.weight` only the 3 is a layer number."""
    parts = LAYER_NUMBER.split(name)
    return parts if len(parts) > 1 else _ANY_NUMBER.split(name)


def pattern_of(name: str) -> tuple[str, ...]:
    """Return the name without its numbers, which is equal for one layer of different blocks."""
    return tuple(split_numbers(name)[::2])


def merge_names(names: Sequence[str], *, brief: bool) -> str:
    """Write names of one pattern as one. With `brief`, scattered numbers are elided."""
    slots = enumerate(zip(*map(split_numbers, names), strict=True))
    return "".join(_ranges(slot, brief) if index % 2 else slot[0] for index, slot in slots)


def _ranges(numbers: Sequence[str], brief: bool) -> str:
    ordered = sorted(set(numbers), key=lambda text: (int(text), text))
    runs: list[list[str]] = []
    for text in ordered:
        if runs and int(text) == int(runs[-1][-1]) + 1:
            runs[-1].append(text)
        else:
            runs.append([text])
    spans = [f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs]
    if brief and len(ordered) > 2 and len(ordered[-1]) > 8:  # such as an old optimizer's addresses
        spans = [ordered[0], "…"]
    elif brief and len(spans) > 3:
        spans[2:-1] = ["…"]
    return ordered[0] if len(ordered) == 1 else "{" + ",".join(spans) + "}"


def fold_names(names: Sequence[str], *, brief: bool = False) -> list[str]:
    """Merge names that differ only in their numbers. With `brief`, each gets its count, as ×12."""
    folded: list[str] = []
    for alike in _grouped(names, pattern_of):
        for group in _split_unless_full(alike):
            if len(set(group)) < MIN_REPEATS:
                folded += group
            else:
                repeats = f" ×{len(group):,}" if brief else ""
                folded.append(merge_names(group, brief=brief) + repeats)
    return folded


def exact_groups(alike: Sequence[str]) -> list[list[str]]:
    """Split names of one pattern into groups whose merged name stands for no other name."""
    blocks: dict[frozenset[tuple[str, ...]], list[str]] = {}
    for names in _grouped(alike, lambda name: (*split_numbers(name)[:2],)):
        # First numbers that are followed by the same other numbers belong together.
        blocks.setdefault(frozenset(map(_after_first_number, names)), []).extend(names)
    return [group for block in blocks.values() for group in _split_unless_full(block)]


def _split_unless_full(names: list[str]) -> list[list[str]]:
    slots = zip(*(split_numbers(name)[1::2] for name in names), strict=True)
    # `h.{0,1}.e.{0,1}` stands for four names, so with fewer only the first number is merged.
    is_full = math.prod(len(set(slot)) for slot in slots) == len(set(names))
    return [names] if is_full else _grouped(names, _after_first_number)


def _after_first_number(name: str) -> tuple[str, ...]:
    return tuple(split_numbers(name)[2:])


def _grouped(names: Sequence[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return list(groups.values())


def summarize_names(names: Sequence[str], limit: int = 4) -> str:
    """List the names if they are few, and else at most `limit` prefixes that cover them."""
    if len(names) <= limit:
        return ", ".join(names)
    if len(folded := fold_names(names)) <= limit:
        return ", ".join(folded)
    groups: list[str] = []
    for depth in range(max(name.count(".") for name in names), 0, -1):
        starts: dict[str, list[str]] = {}
        for name in names:
            parts = name.split(".")
            start = ".".join([*parts[: min(depth, len(parts) - 1)], "*"])
            starts.setdefault(start, []).append(name)
        groups = fold_names([s if len(group) > 1 else group[0] for s, group in starts.items()])
        if len(groups) <= limit:
            break
    return listing(groups if groups and groups != ["*"] else folded, limit)
