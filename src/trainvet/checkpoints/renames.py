"""Matching two state dicts whose keys differ by a prefix, or by renamed layers."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from trainvet.conventions.frameworks import FRAMEWORKS
from trainvet.conventions.layer_names import LAYER_NUMBER
from trainvet.conventions.name_words import path_words, vocabulary
from trainvet.core.text import natural_key

_INNER_WRAPPERS = [prefix for framework in FRAMEWORKS for prefix in framework.inner_prefixes]
_WRAPPERS = {*_INNER_WRAPPERS, *(prefix for f in FRAMEWORKS for prefix in f.prefixes)}
# Heads of pretraining or another task. One may have the shape of a new head, and is not that head.
_PRETRAINING_WORDS = vocabulary(
    "pretrain pretraining pretext lm mlm mim nsp sop vocab predictions relationship "
    "projector projection predictor contrastive reconstruction rotation recon pred itm dino ibot qa"
)
_MAX_PREFIX_PARTS = 4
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

    def to_dict(self) -> dict[str, Any]:
        return {"strip": self.strip, "add": self.add, "inner": list(self.inner)}


def find_rename(a: Collection[str], b: Collection[str]) -> Rename | None:
    """Return the simplest rename that matches the most keys, or None if none helps."""
    same_names = len(set(a) & set(b))
    if same_names == min(len(a), len(b)):
        return None
    within = tuple(w for w in _INNER_WRAPPERS if any("." + w in name for name in (*a, *b)))
    best, best_matches = None, max(same_names, (min(len(a), len(b)) - 1) // 2)
    for inner in dict.fromkeys([(), within]):
        for (strip, left), (add, right) in product(_stripped(a, inner), _stripped(b, inner)):
            # encoder.* and decoder.* may have the same layers, and are still not one model.
            is_plausible = not (strip and add) or (_is_wrapper(strip) and _is_wrapper(add))
            if not is_plausible or (len(left), len(right)) != (len(a), len(b)):
                continue
            matches = len(left & right)
            if matches > best_matches or (best and matches == best_matches and not (strip or add)):
                best, best_matches = Rename(strip, add, inner), matches
    return best


def _stripped(names: Collection[str], inner: tuple[str, ...]) -> Iterator[tuple[str, set[str]]]:
    """Yield each common prefix, the shortest first, with the names that it leaves."""
    counts: Counter[str] = Counter()
    for name in names:
        parts = name.split(".", _MAX_PREFIX_PARTS)[:-1]
        for end, part in enumerate(parts, 1):
            if part.isdecimal():  # a layer number is not a wrapper
                break
            counts[".".join(parts[:end]) + "."] += 1
    for prefix in ["", *sorted(dict(counts.most_common(_MAX_CANDIDATES)), key=len)]:
        yield prefix, {Rename(prefix, "", inner).common_name(name, is_a=True) for name in names}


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
    return "*".join(LAYER_NUMBER.split(layer)[::2])


def _layers(shapes: Mapping[str, object]) -> dict[str, str]:
    leaves_of: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        layer, _, leaf = name.rpartition(".")
        if layer and leaf != "num_batches_tracked":
            leaves_of.setdefault(layer, []).append(f"{leaf}{shape}")
    return {layer: str(sorted(leaves)) for layer, leaves in leaves_of.items()}


def _group_by_pattern(layers: Collection[str]) -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for name in sorted(layers, key=natural_key):
        families.setdefault(_pattern(name), []).append(name)
    return families
