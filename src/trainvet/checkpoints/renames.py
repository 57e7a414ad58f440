"""Matching two state dicts whose keys differ by a prefix, or by renamed layers."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, chain, product
from typing import Any

from trainvet.conventions.frameworks import FRAMEWORKS
from trainvet.conventions.layer_names import LAYER_NUMBER, NamePatterns
from trainvet.conventions.name_words import path_words, vocabulary
from trainvet.core.text import natural_sorted

_INNER_WRAPPERS = [prefix for framework in FRAMEWORKS for prefix in framework.inner_prefixes]
_WRAPPERS = {*_INNER_WRAPPERS, *(prefix for f in FRAMEWORKS for prefix in f.prefixes)}
# Heads of pretraining or another task. One may have the shape of a new head, and is not that head.
_PRETRAINING_WORDS = vocabulary(
    "pretrain pretraining pretext lm mlm mim nsp sop vocab predictions relationship "
    "projector projection predictor contrastive reconstruction rotation recon pred itm dino ibot qa"
)
_PREFIX = re.compile(r"(?:(?!\d+\.)[^.]*\.){1,4}")  # a layer number is not a wrapper
_MAX_CANDIDATES = 12


@dataclass(frozen=True, slots=True)
class Rename:
    """Removing the prefix `strip` from A's keys and adding the prefix `add` gives B's keys."""

    strip: str = ""
    add: str = ""
    inner: tuple[str, ...] = ()  # wrappers inside keys, which are ignored on both sides

    def common_name(self, name: str, *, is_a: bool) -> str:
        name = name.removeprefix(self.strip if is_a else self.add)
        for wrapper in self.inner:
            name = name.replace("." + wrapper, ".")
        return name

    def common_names(self, names: Iterable[str], *, is_a: bool) -> list[str]:
        """Return the `common_name` of each."""
        prefix = self.strip if is_a else self.add
        common = [name.removeprefix(prefix) for name in names]
        for inner in (f".{wrapper}" for wrapper in self.inner):
            common = [name.replace(inner, ".") for name in common]
        return common

    def to_dict(self) -> dict[str, Any]:
        return {"strip": self.strip, "add": self.add, "inner": list(self.inner)}


def find_rename(a: Collection[str], b: Collection[str]) -> Rename | None:
    """Return the simplest rename that matches the most keys, or None if none helps."""
    same_names = len(set(a).intersection(b))
    if same_names == min(len(a), len(b)):
        return None
    joined = "\n".join(chain(a, b))
    within = tuple(wrapper for wrapper in _INNER_WRAPPERS if "." + wrapper in joined)
    best, best_matches = None, max(same_names, (min(len(a), len(b)) - 1) // 2)
    prefixes = list(product(_prefixes(a).items(), _prefixes(b).items()))
    for inner in dict.fromkeys([(), within]):
        unstripped = _count_matches(Rename(inner=inner), a, b) if inner else same_names
        for (strip, in_a), (add, in_b) in prefixes:
            # encoder.* and decoder.* may have the same layers, and are still not one model.
            if strip and add and not (_is_wrapper(strip) and _is_wrapper(add)):
                continue
            rename, matches = Rename(strip, add, inner), unstripped
            if strip or add:
                # Only the names that have a prefix can gain a match.
                most = min(len(a), len(b), unstripped + in_a + in_b if unstripped >= 0 else len(a))
                matches = _count_matches(rename, a, b) if most > best_matches else -1
            if matches > best_matches or (best and matches == best_matches and not (strip or add)):
                best, best_matches = rename, matches
    return best


def _count_matches(rename: Rename, a: Collection[str], b: Collection[str]) -> int:
    """Return -1 if two names of one side would become the same."""
    left, right = set(rename.common_names(a, is_a=True)), set(rename.common_names(b, is_a=False))
    return len(left & right) if (len(left), len(right)) == (len(a), len(b)) else -1


def _prefixes(names: Collection[str]) -> dict[str, int]:
    """Return the most common prefixes, the shortest first, with the number of names under each."""
    counts: Counter[str] = Counter()
    for longest, number in Counter(
        found[0] for found in map(_PREFIX.match, names) if found
    ).items():
        for prefix in accumulate(part + "." for part in longest.split(".")[:-1]):
            counts[prefix] += number
    return {"": 0} | dict(sorted(counts.most_common(_MAX_CANDIDATES), key=lambda p: len(p[0])))


def _is_wrapper(prefix: str) -> bool:
    return all(part + "." in _WRAPPERS for part in prefix[:-1].split("."))


def find_moved_layers(a: Mapping[str, object], b: Mapping[str, object]) -> dict[str, str]:
    """Map A's layers to B's layers with the same shapes and another name, given shapes by key."""
    left, right = _layers(a), _layers(b)
    moved: dict[str, str] = {}
    # A layer without weights shifts the numbers after it, perhaps onto those of other layers.
    patterns_a, patterns_b = _group_by_pattern(left), _group_by_pattern(right)
    for pattern, old in patterns_a.items():
        new = patterns_b.get(pattern, [])
        if [left[name] for name in old] == [right[name] for name in new]:
            moved |= zip(old, new, strict=True)
    taken = set(moved.values())
    unmatched: dict[str, tuple[list[str], list[str]]] = {}
    for name, shapes in left.items():
        if name not in right and name not in moved:
            unmatched.setdefault(shapes, ([], []))[0].append(name)
    for name, shapes in right.items():
        if name not in left and name not in taken:
            unmatched.setdefault(shapes, ([], []))[1].append(name)
    for old, new in unmatched.values():
        if len(old) == len(new) == 1 and _is_for_pretraining(old[0]) == _is_for_pretraining(new[0]):
            moved[old[0]] = new[0]
    return {old: new for old, new in moved.items() if old != new}


def is_renumbered(old: str, new: str) -> bool:
    return _pattern(old) == _pattern(new)


def _is_for_pretraining(layer: str) -> bool:
    return bool(path_words((layer,)) & _PRETRAINING_WORDS)


def _pattern(layer: str) -> str:
    return LAYER_NUMBER.sub("0", layer)


def _layers(shapes: Mapping[str, object]) -> dict[str, str]:
    leaves_of: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        layer, _, leaf = name.rpartition(".")
        if layer and leaf != "num_batches_tracked":
            leaves_of.setdefault(layer, []).append(f"{leaf}{shape}")
    return {layer: str(sorted(leaves)) for layer, leaves in leaves_of.items()}


def _group_by_pattern(layers: Collection[str]) -> dict[str, list[str]]:
    return NamePatterns(natural_sorted(layers)).groups()
