"""How far the findings reach, in a file that has too many to read one by one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from trainvet.contents.outline import Outline
from trainvet.conventions.layer_names import group_by_pattern, merge_names
from trainvet.conventions.name_words import path_words, vocabulary
from trainvet.core.paths import key_text, path_text
from trainvet.core.tree import Path
from trainvet.findings import Finding
from trainvet.report.tree.folding import FEW_FINDINGS, few_exact_groups

_MAX_PLACES = 3
_MAX_PARTS = 6
_HEAD_WORDS = vocabulary("head classifier")


class Places(NamedTuple):
    """Where most of some tensors are, as in `model/layers.{3..59}.*`."""

    names: list[tuple[str, bool]]  # each with whether it covers no other tensor
    rest: int  # tensors that are elsewhere
    # If they are spread too widely for that: each top-level key, their number in it, and its size.
    parts: Sequence[tuple[str, int, int]] = ()


class Fault(NamedTuple):
    """The tensors with an error or a warning of one code."""

    code: str
    is_error: bool
    positions: list[int]
    places: Places
    values: int  # that are NaN or Inf, for those codes
    filled: int  # tensors with no other value


class Extent(NamedTuple):
    faults: list[Fault]
    first: int  # the position of the first tensor with a fault
    values: int  # that were read
    healthy: int  # tensors that were read, and have no fault and only finite values
    all_zero: int  # of those
    healthy_places: Places


def has_many(findings: Sequence[Finding]) -> bool:
    """Whether there are too many errors and warnings in the tree to read each of them."""
    return sum(f.severity != "note" and f.path is not None for f in findings) > FEW_FINDINGS


def extent_of(outline: Outline, findings: Sequence[Finding]) -> Extent | None:
    """Return None if few tensors have an error or a warning."""
    if not has_many(findings):
        return None
    serious = [finding for finding in findings if finding.severity != "note"]
    table, measured = outline.tensors, outline.tensors.measured
    by_code: dict[str, dict[int, str]] = defaultdict(dict)
    for number, finding in zip(outline.numbers_of(serious), serious, strict=True):
        if number is not None and number < len(table):
            by_code[finding.code].setdefault(number, finding.severity)
    if len(faulty := set[int]().union(*by_code.values())) <= FEW_FINDINGS:
        return None
    names = _Names(table.paths)
    counts = {name: measured.column(name) for name in ("nan", "inf")}
    finite, zeros = measured.column("finite"), measured.column("zeros")
    sizes = list(map(sum, zip(finite, *counts.values(), strict=True)))
    faults = []
    for code, severities in by_code.items():
        positions = sorted(severities)
        bad = [(counts[code][n], sizes[n]) for n in positions] if code in counts else []
        values, filled = sum(part for part, _ in bad), sum(part == whole for part, whole in bad)
        is_error = "error" in severities.values()
        faults.append(Fault(code, is_error, positions, names.places(positions), values, filled))
    others = faulty.union(measured.absent, measured.non_finite())
    healthy = [position for position in range(len(table)) if position not in others]
    all_zero = sum(0 < zeros[position] == finite[position] for position in healthy)
    # Sorted by name, as in safetensors, a model's last layer may come before its first.
    in_order = sorted(faulty)
    inner = (n for n in in_order[:FEW_FINDINGS] if not path_words(table.paths[n]) & _HEAD_WORDS)
    first = next(inner, in_order[0])
    return Extent(faults, first, sum(sizes), len(healthy), all_zero, names.places(healthy))


class _Names:
    """The paths of all tensors as a tree that branches at each `/` and `.`."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._names = names = list(map(path_text, paths))
        self._parents: dict[str, str] = {}  # `a.b.` has `a.`, which has the empty prefix
        level = set(names)
        while level := level.difference(self._parents, [""]):
            ends = (max(name.rfind(".", 0, -1), name.rfind("/", 0, -1)) + 1 for name in level)
            parents = {name: name[:end] for name, end in zip(level, ends, strict=True)}
            self._parents |= parents
            level = set(parents.values())

    def places(self, positions: Sequence[int]) -> Places:
        """Name the few places that hold most of these tensors, in the file's order."""
        sizes = self._covering_prefixes([self._names[position] for position in positions])
        prefixes, groups = list(sizes), list[tuple[list[str], bool]]()
        for indices in group_by_pattern(prefixes):
            alike = [prefixes[index] for index in indices]
            exact = few_exact_groups(alike)
            groups += [(group, True) for group in exact] if exact else [(alike, False)]
        amounts = [sum(map(sizes.__getitem__, group)) for group, _ in groups]
        largest = sorted(range(len(groups)), key=amounts.__getitem__, reverse=True)[:_MAX_PLACES]
        names = [(merge_names(groups[n][0], brief=True), groups[n][1]) for n in sorted(largest)]
        rest = len(positions) - sum(amounts[n] for n in largest)
        if 10 * rest > len(positions) and (parts := self._parts(positions)):
            return Places([], 0, parts)
        return Places(names, rest)

    def _parts(self, positions: Sequence[int]) -> list[tuple[str, int, int]]:
        keys = [key_text(path[0]) for path in self._paths]
        if not 1 < len(sizes := Counter(keys)) <= _MAX_PARTS:
            return []
        amounts = Counter(map(keys.__getitem__, positions))
        return [(key, amounts[key], size) for key, size in sizes.items() if amounts[key]]

    def _covering_prefixes(self, chosen: list[str]) -> dict[str, int]:
        """Return the shortest prefixes with only chosen tensors below them, and how many each."""
        parents, mixed = self._parents, {""}
        level = set(self._names).difference(chosen)
        while level := {parents.get(name, "") for name in level} - mixed:
            mixed |= level
        below: dict[str, list[str]] = defaultdict(list)
        for name in chosen:
            prefix = name
            while (parent := parents.get(prefix, "")) not in mixed:
                prefix = parent
            below[prefix].append(name)
        return {f"{at}*" if names[1:] else names[0]: len(names) for at, names in below.items()}
