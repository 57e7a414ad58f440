"""Comparing the leaves that are not tensors."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainvet.checkpoints.plain_values import describe_container, leaf_value
from trainvet.commands.diff.alignment import Alignment
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.tree import Blob, Group, Items, Node, Path, read_blob
from trainvet.stats.pairs.difference import Tolerance

_CHUNK = 1 << 20
_MAX_ITEMS_SHOWN = 16


def differing_values(aligned: Alignment, tolerance: Tolerance) -> Iterator[tuple[Path, Any, Any]]:
    for path, a, b in zip(aligned.paths_a, aligned.a, aligned.b, strict=True):
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            if _has_no_values(a) != _has_no_values(b):
                yield path, _shown(a), _shown(b)
        elif isinstance(a, Items) and isinstance(b, Items):
            yield from _differing_items(path, a, b, tolerance)
        elif not _equal(a, b, tolerance):
            yield path, _shown(a), _shown(b)


def _differing_items(
    path: Path, a: Items, b: Items, tolerance: Tolerance
) -> Iterator[tuple[Path, Any, Any]]:
    """Yield each change in a long list by its index if they are few, and else the whole list."""
    items = enumerate(zip(a.nodes, b.nodes, strict=False))
    differing = (n for n, (x, y) in items if not _equal(x, y, tolerance))
    indices = list(islice(differing, _MAX_ITEMS_SHOWN + 1))
    if len(a) == len(b) > _MAX_ITEMS_SHOWN >= len(indices):
        yield from (((*path, n), _shown(a.nodes[n]), _shown(b.nodes[n])) for n in indices)
    elif indices or len(a) != len(b):
        yield path, _shown(a), _shown(b)


def _has_no_values(tensor: Tensor) -> bool:
    """Whether it never had values, like a meta tensor. Damage is reported as a finding."""
    return isinstance(tensor.data, Absent) and tensor.data.code is None


def _shown(node: Node) -> Any:
    if isinstance(node, Tensor):
        what = "no values" if _has_no_values(node) else f"{node.dtype} tensor"
        return f"{what} of shape {node.shape}"
    value = leaf_value(node)
    return describe_container(node) if value is ... and isinstance(node, Group) else value


def _equal(a: Node, b: Node, tolerance: Tolerance) -> bool:
    if isinstance(a, Blob) and isinstance(b, Blob):
        return a.is_text == b.is_text and _same_bytes(a.source, b.source)
    if isinstance(a, Blob) or isinstance(b, Blob):
        return bool(read_blob(a) == read_blob(b))
    if isinstance(a, Tensor | Group) or isinstance(b, Tensor | Group):
        return False
    if a == b:
        return True
    # Tolerances are for measurements. An epoch or a seed that is off by one has changed.
    if isinstance(a, float) and isinstance(b, float):
        is_close = abs(a - b) <= tolerance.absolute + tolerance.relative * abs(b) < math.inf
        return is_close or (math.isnan(a) and math.isnan(b))
    return False


def _same_bytes(a: ByteSource, b: ByteSource) -> bool:
    parts = ((start, min(_CHUNK, a.size - start)) for start in range(0, a.size, _CHUNK))
    return a.size == b.size and all(a.read(*part) == b.read(*part) for part in parts)
