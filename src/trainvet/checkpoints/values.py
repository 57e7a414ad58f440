"""Comparing the leaves that are not tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from trainvet.checkpoints.alignment import Place
from trainvet.checkpoints.flatten import leaf_value
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Blob, Group, Items, Node, Path
from trainvet.core.words import count
from trainvet.stats.distance import Tolerance

_CHUNK = 1 << 20
_MOST_LIST_SHOWN_WHOLE = 16


def differing_values(
    pairs: Iterable[tuple[Place, Place]], tolerance: Tolerance
) -> Iterator[tuple[Path, Any, Any]]:
    for (path, a), (_, b) in pairs:
        if isinstance(a, Items) and isinstance(b, Items):
            places = (
                n
                for n, both in enumerate(zip(a.nodes, b.nodes, strict=False))
                if not _equal(*both, tolerance)
            )
            first = next(places, None)
            if first is not None and len(a) == len(b) > _MOST_LIST_SHOWN_WHOLE:
                yield (*path, first), _shown(a.nodes[first]), _shown(b.nodes[first])
            elif first is not None or len(a) != len(b):
                yield path, _shown(a), _shown(b)
        elif not (isinstance(a, Tensor) and isinstance(b, Tensor)) and not _equal(a, b, tolerance):
            yield path, _shown(a), _shown(b)


def _shown(node: Node) -> Any:
    if isinstance(node, Tensor):
        return f"{node.dtype} tensor of shape {node.shape}"
    value = leaf_value(node)
    return (
        f"{node.type_name} with {count(len(node), 'entry', 'entries')}"
        if value is ... and isinstance(node, Group)
        else value
    )


def _equal(a: Node, b: Node, tolerance: Tolerance) -> bool:
    if isinstance(a, Blob) and isinstance(b, Blob):
        return a.is_text == b.is_text and _same_bytes(a.source, b.source)
    if isinstance(a, Blob) or isinstance(b, Blob):
        return bool(
            (a.read() if isinstance(a, Blob) else a) == (b.read() if isinstance(b, Blob) else b)
        )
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
