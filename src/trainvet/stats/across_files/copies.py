"""Finding the files that hold the same data as an earlier one, with one small key per file.

A file's data is its large tensors that differ from file to file. Its metadata, the names of its
keys and what all files share are left out. Without such tensors, everything in it must be equal.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from trainvet.core.tree import Path
from trainvet.stats.across_files.file_leaf import FileLeaf
from trainvet.stats.across_files.path_stats import PathStats
from trainvet.stats.sketches.thumbnails import is_sorted
from trainvet.stats.summary import Summary

_MIN_VALUES = 16
_METADATA_RATIO = 16  # a tensor may be metadata if another has this many times its values


class Copy(NamedTuple):
    original: str
    paths: list[Path] | None  # of the tensors that were compared, if not everything was


class Copies:
    def __init__(self, paths: dict[str, PathStats]) -> None:
        self._paths = paths
        self._first: dict[int, str] = {}

    def add(self, file: str, leaves: dict[str, FileLeaf], plain_digest: int) -> Copy | None:
        """`plain_digest` stands for all that the file holds besides tensors."""
        tensors = [(leaf, self._paths.get(key)) for key, leaf in leaves.items() if leaf.dtype]
        if data := _own_data(tensors):
            key, paths = _key(data), [leaf.path for leaf in data]
        elif _is_comparable_as_a_whole(tensors):
            key, paths = _key((leaf for leaf, _ in tensors), plain_digest), None
        else:
            return None
        if key in self._first:
            return Copy(self._first[key], paths)
        self._first[key] = file
        return None


_Tensors = list[tuple[FileLeaf, PathStats | None]]


def _own_data(tensors: _Tensors) -> list[FileLeaf]:
    varying = [(t, usual) for t, usual in tensors if t.sketch and not (usual and usual.is_shared)]
    varying.sort(key=lambda pair: -math.prod(pair[0].shape))
    for leaf, usual in varying:
        if (usual is None or usual.is_unique) and _is_distinctive(leaf.summary):
            smallest = math.prod(leaf.shape) / _METADATA_RATIO
            return [t for t, _ in varying if math.prod(t.shape) > smallest or _is_content(t)]
    return []


def _is_content(leaf: FileLeaf) -> bool:
    """Whether a small tensor says more than a label or time stamps do, as a question may."""
    return _is_distinctive(leaf.summary) and not is_sorted(leaf.thumbnail())


def _is_comparable_as_a_whole(tensors: _Tensors) -> bool:
    """Files that have only their coordinates and an empty raster are equal by nature."""
    if not all(leaf.sketch or 0 in leaf.shape for leaf, _ in tensors):
        return False
    distinctive = [usual for leaf, usual in tensors if _is_distinctive(leaf.summary)]
    nothing_varies = all(usual and usual.is_fixed for _, usual in tensors)
    return any(nothing_varies or not (usual and usual.is_shared) for usual in distinctive)


def _is_distinctive(summary: Summary | None) -> bool:
    """Whether no other tensor would equal it by chance, as a constant, a mask or a flag may."""
    if not summary or summary.finite - summary.zeros < _MIN_VALUES or summary.min == summary.max:
        return False
    # The variance reaches this bound (Bhatia and Davis) only if every value is the min or the max.
    bound = math.sqrt(summary.mean - summary.min) * math.sqrt(summary.max - summary.mean)
    return summary.std * math.sqrt(1 - 1 / summary.finite) < (1 - 1e-6) * bound


def _key(leaves: Iterable[FileLeaf], plain_digest: int | None = None) -> int:
    return hash((*sorted(leaf.fingerprint() for leaf in leaves if leaf.sketch), plain_digest))
