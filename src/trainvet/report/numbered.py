"""Names that differ only by a number as one, such as `h.{0..11}.bias`."""

from __future__ import annotations

import re
from collections.abc import Sequence

LEAST_REPEATS = 3
_LAYER_NUMBER = re.compile(r"(?<![^./])([0-9]{1,18})(?![^./])")
_ANY_NUMBER = re.compile(r"([0-9]{1,18})")


def folded_names(names: Sequence[str]) -> list[str]:
    """A list of paths, with those that differ only by a number as one."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        alike.setdefault(tuple(name_parts(name)[::2]), []).append(name)
    return [
        line
        for group in alike.values()
        for line in ([f"{joined(group)} ×{len(group):,}"] if len(group) >= LEAST_REPEATS else group)
    ]


def name_parts(label: str) -> list[str]:
    """Text and numbers in turn. In `h.3.ln_1.weight` only the 3 counts layers."""
    parts = _LAYER_NUMBER.split(label)
    return parts if len(parts) > 1 else _ANY_NUMBER.split(label)


def joined(labels: list[str]) -> str:
    slots = zip(*map(name_parts, labels), strict=True)
    return "".join(_numbers(slot) if place % 2 else slot[0] for place, slot in enumerate(slots))


def _numbers(texts: Sequence[str]) -> str:
    ordered = sorted(set(texts), key=lambda text: (int(text), text))
    runs: list[list[str]] = []
    for text in ordered:
        if runs and int(text) == int(runs[-1][-1]) + 1:
            runs[-1].append(text)
        else:
            runs.append([text])
    spans = [f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs]
    if len(ordered) > 2 and len(ordered[-1]) > 8:  # such as the memory addresses of old optimizers
        spans = [ordered[0], "…"]
    elif len(spans) > 3:
        spans[2:-1] = ["…"]
    return ordered[0] if len(ordered) == 1 else "{" + ",".join(spans) + "}"
