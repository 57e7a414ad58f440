"""Many dotted names in a few."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trainvet.core.text import listing

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,18}(?![^.])")
_LEAST_REPEATS = 3


def by_layer_number(names: Sequence[str]) -> list[str]:
    """`blocks.0.bias` to `blocks.11.bias` become `blocks.{0..11}.bias`. No name is lost."""
    alike: dict[tuple[str, str], list[str]] = {}
    for name in names:
        match = _NUMBER.search(name)
        start, end = match.span() if match else (len(name), len(name))
        alike.setdefault((name[:start], name[end:]), []).append(name[start:end])
    folded = []
    for (before, after), numbers in alike.items():
        if len(numbers) < _LEAST_REPEATS or "" in numbers:
            folded += [before + number + after for number in numbers]
            continue
        ordered = sorted(map(int, numbers))
        is_run = ordered == list(range(ordered[0], ordered[0] + len(ordered)))
        span = f"{ordered[0]}..{ordered[-1]}" if is_run else ",".join(map(str, ordered))
        folded.append(f"{before}{{{span}}}{after}")
    return folded


def summary(names: Sequence[str], most: int = 4) -> str:
    """The names if they are few, and else the longest beginnings that cover them in `most`."""
    if len(names) <= most:
        return ", ".join(names)
    if len(folded := by_layer_number(names)) <= most:
        return ", ".join(folded)
    groups: list[str] = []
    for depth in range(max(name.count(".") for name in names), 0, -1):
        starts: dict[str, list[str]] = {}
        for name in names:
            parts = name.split(".")
            start = ".".join([*parts[: min(depth, len(parts) - 1)], "*"])
            starts.setdefault(start, []).append(name)
        groups = by_layer_number([s if len(held) > 1 else held[0] for s, held in starts.items()])
        if len(groups) <= most:
            break
    return listing(groups if groups and groups != ["*"] else folded, most)
