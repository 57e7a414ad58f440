"""Pairing the leaves of two trees."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.renames import Rename, find_rename
from trainvet.core import limits
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Fields, Group, Items, Node, Path
from trainvet.core.walk import is_flat, walk
from trainvet.meaning.anatomy import Weights

Place = tuple[Path, Node]
_MOST_CANDIDATES = 16


@dataclass(slots=True)
class Alignment:
    pairs: list[tuple[Place, Place]] = field(default_factory=list)
    only: tuple[list[Path], list[Path]] = field(default_factory=lambda: ([], []))
    rename: Rename | None = None
    weights: tuple[Path, Path] | None = None  # where each side's are, if not in the same place
    is_weights_only: bool = False


def align(a: Checkpoint, b: Checkpoint) -> Alignment:
    return _Aligner(a, b).run()


def _weights_of(side: Checkpoint) -> list[Weights]:
    """A mapping of nothing but tensors may be weights, whatever their names."""
    root = side.root
    if side.anatomy.weights or not (isinstance(root, Fields) and len(root)):
        return side.anatomy.weights
    tensors = {k: v for k, v in root.entries() if isinstance(k, str) and isinstance(v, Tensor)}
    return [Weights((), tensors, {name: (name,) for name in tensors}, set())] * (
        len(tensors) == len(root)
    )


def _overlap(a: Weights, b: Weights) -> int:
    rename = find_rename(a.tensors, b.tensors) or Rename()
    return len(
        {rename.common_name(n, is_a=True) for n in a.tensors}
        & {rename.common_name(n, is_a=False) for n in b.tensors}
    )


class _Aligner:
    def __init__(self, a: Checkpoint, b: Checkpoint) -> None:
        self.sides = (a, b)
        self.weights = [{repr(w.path): w for w in _weights_of(side)} for side in self.sides]
        self.result = Alignment()
        self.stack: list[tuple[Place, Place]] = []
        self.moved: list[Path | None] = [None, None]  # paired already, wherever they stand

    def run(self) -> Alignment:
        a, b = self.sides
        moved = self._moved_weights()
        if moved:
            self.moved = [weights.path for weights in moved]
            self.result.weights = (moved[0].path, moved[1].path)
            self.result.is_weights_only = () in self.moved
        if not self.result.is_weights_only:
            self.stack.append((((), a.root), ((), b.root)))
        if moved:
            self._pair_weights(*moved)
        seen: set[tuple[int, int]] = set()
        most_pairs, most_depth = limits.NODES.value, limits.DEPTH.value
        while self.stack:
            left, right = pair = self.stack.pop()
            if not _are_containers(left[1], right[1]):
                self.result.pairs.append(pair)
            elif (id(left[1]), id(right[1])) not in seen:
                seen.add((id(left[1]), id(right[1])))
                if len(seen) + len(self.result.pairs) > most_pairs:
                    raise limits.NODES.exceeded()
                if len(left[0]) > most_depth:
                    raise limits.DEPTH.exceeded()
                self._pair_children(left, right)
        return self.result

    def _moved_weights(self) -> tuple[Weights, Weights] | None:
        """The two sets of weights that answer to each other, if they stand in different places."""
        ours, theirs = (list(side.values())[:_MOST_CANDIDATES] for side in self.weights)
        if not (ours and theirs) or self.weights[0].keys() & self.weights[1].keys() & {
            repr(ours[0].path),
            repr(theirs[0].path),
        }:
            return None
        candidates = (
            [(ours[0], w) for w in theirs] if ours[0].path == () else [(w, theirs[0]) for w in ours]
        )
        best = max(candidates, key=lambda pair: _overlap(*pair))
        return best if _overlap(*best) or all(side.anatomy.weights for side in self.sides) else None

    def _pair_children(self, left: Place, right: Place) -> None:
        weights = [
            side.get(repr(place[0]))
            for side, place in zip(self.weights, (left, right), strict=True)
        ]
        if weights[0] and weights[1]:
            self._pair_weights(weights[0], weights[1], (left[1], right[1]))
        else:
            self._match(
                *(
                    {
                        repr(path[-1]): (path, node)
                        for path, node in _children(place)
                        if path != moved
                    }
                    for place, moved in zip((left, right), self.moved, strict=True)
                )
            )

    def _pair_weights(
        self, a: Weights, b: Weights, nodes: tuple[Node, Node] = (None, None)
    ) -> None:
        rename = find_rename(a.tensors, b.tensors)
        self.result.rename = self.result.rename or rename
        sides = []
        for weights, node in zip((a, b), nodes, strict=True):
            named: dict[str, Place] = {
                name: (weights.paths[name], t) for name, t in weights.tensors.items()
            }
            if isinstance(node, Fields) and node.kind == "mapping":  # a state dict's extra state
                named |= {
                    key_text(path[-1]): (path, child)
                    for path, child in _children((weights.path, node))
                }
            sides.append(
                {
                    (rename or Rename()).common_name(name, is_a=weights is a): place
                    for name, place in named.items()
                }
            )
        self._match(*sides)

    def _match(self, left: dict[str, Place], right: dict[str, Place]) -> None:
        self.stack += [(place, right[name]) for name, place in left.items() if name in right][::-1]
        for ours, theirs, only, moved in zip(
            (left, right), (right, left), self.result.only, self.moved, strict=True
        ):
            for name, place in ours.items():
                if name not in theirs:
                    only += (
                        p for p in _leaf_paths(place) if not (moved and p[: len(moved)] == moved)
                    )


def _are_containers(a: Node, b: Node) -> bool:
    """Whether two nodes are compared entry by entry, and not as two values."""
    if isinstance(a, Items) and isinstance(b, Items):
        return not (a.is_flat and b.is_flat)
    return isinstance(a, Group) and isinstance(b, Group)


def _children(place: Place) -> Iterator[Place]:
    path, node = place
    return (
        ((*path, key), child) for key, child in (node.entries() if isinstance(node, Group) else ())
    )


def _leaf_paths(place: Place) -> Iterator[Path]:
    for path, node, same_as in walk(place[1]):
        if not (isinstance(node, Group) and len(node)) or same_as is not None or is_flat(node):
            yield place[0] + path
