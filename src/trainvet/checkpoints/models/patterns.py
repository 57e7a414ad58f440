"""How a config names layers: by their ends, or by regular expressions, which must not hang."""

import math
import re
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

_MAX_PATTERN = 2000
_MAX_STEPS = 10**8


class Endings:
    """Names such as `q_proj` or `0.mlp.fc`, each of which stands for the layers that end in it."""

    def __init__(self, names: Iterable[object]) -> None:
        self.names = set(map(str, names))
        self._depths = sorted({name.count(".") + 1 for name in self.names})

    def of(self, layer: str) -> list[str]:
        """Return those that this layer ends in."""
        found = []
        for depth in self._depths:
            parts = layer.rsplit(".", depth)
            if len(parts) < depth:
                break
            if (ending := ".".join(parts[-depth:])) in self.names:
                found.append(ending)
        return found


class LayerNames:
    """In PEFT, a list has the ends of layers' names, and a string is a regular expression."""

    def __init__(self, stated: object) -> None:
        self._pattern = stated if isinstance(stated, str) else None
        self.endings = Endings(stated) if isinstance(stated, list) else None

    def has(self, layer: str) -> bool | None:
        """Return None if that cannot be told."""
        if self.endings:
            return bool(self.endings.of(layer))
        return None if self._pattern is None else full_match(self._pattern, layer)


class ByLayer:
    """An option such as the rank, which a mapping such as `rank_pattern` sets for some layers."""

    def __init__(self, default: Any, patterns: object) -> None:
        self._default = default
        self._values = patterns if isinstance(patterns, dict) else {}
        self._positions = {pattern: index for index, pattern in enumerate(self._values)}
        # The usual case, of which there may be hundreds.
        self._plain = Endings(p for p in self._values if re.fullmatch(r"[\w.]+", p))
        self._expressions = [p for p in self._values if p not in self._plain.names]

    def of(self, layer: str) -> Any:
        """Return the value of the first pattern that fits, or None if one cannot be evaluated."""
        if not self._values:
            return self._default
        plain = min(self._plain.of(layer), key=self._positions.__getitem__, default=None)
        for pattern in self._expressions:
            if plain is not None and self._positions[plain] < self._positions[pattern]:
                break
            if (matches := full_match(rf"(.*\.)?({pattern})", layer)) is not False:
                return self._values[pattern] if matches else None
        return self._default if plain is None else self._values[plain]


def full_match(pattern: str, name: str) -> bool | None:
    """Return whether the name matches, or None if the pattern is invalid or could take too long."""
    compiled = _compiled(pattern, len(name)) if len(pattern) <= _MAX_PATTERN else None
    return compiled and compiled.fullmatch(name) is not None


@lru_cache(maxsize=4096)
def _compiled(pattern: str, name_length: int) -> re.Pattern[str] | None:
    plain = re.sub(r"\\.|\(\?:|\[[^\]]*\]", "x", pattern)
    repeats = len(re.findall(r"[*+{]", plain))
    choices = len(re.findall(r"\||(?<![*+}])\?", plain))
    # Backtracking tries each way to share the name among the repeats, with each choice.
    steps = math.comb(name_length + repeats, repeats) << choices
    if steps > _MAX_STEPS or re.search(r"\)[*+{]", plain):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(pattern)
    except (re.error, RecursionError, OverflowError):
        return None
