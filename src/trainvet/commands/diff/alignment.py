"""Pairing the leaves of two trees."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, cast

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.plain_values import unwrap
from trainvet.checkpoints.renames import Rename, find_rename
from trainvet.commands.diff.entries import Entries, exact_key, match
from trainvet.commands.extract.tensor_names import named_tensors
from trainvet.conventions.checkpoint_structure import Weights, is_pickled_module
from trainvet.core import collector, limits
from trainvet.core.paths import Globs, is_within, key_text, path_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import listing
from trainvet.core.tree import Fields, Group, Node, Path, Symbol
from trainvet.core.walk import is_flat
from trainvet.findings import Skipped

Item = tuple[Path, Node]
_MAX_CANDIDATES = 16


@dataclass(slots=True)
class Alignment:
    # The paired leaves, as four parallel lists.
    paths_a: list[Path] = field(default_factory=list)
    a: list[Node] = field(default_factory=list)
    paths_b: list[Path] = field(default_factory=list)
    b: list[Node] = field(default_factory=list)
    only_a: list[Path] = field(default_factory=list)
    only_b: list[Path] = field(default_factory=list)
    renames: list[Rename] = field(default_factory=list)
    weights: tuple[Path, Path] | None = None  # the weights' two paths, if they differ
    skipped: list[Skipped] = field(default_factory=list)
    has_paths_of_b: bool = False  # otherwise a pair is known by its path in A

    def add(self, path_a: Path, a: Node, path_b: Path, b: Node) -> None:
        self.paths_a.append(path_a)
        self.a.append(a)
        self.paths_b.append(path_b)
        self.b.append(b)

    def tensors(self) -> tuple[list[Path], list[Tensor], list[Path], list[Tensor]]:
        """Return the four lists, of the pairs of two tensors."""
        both = zip(self.a, self.b, strict=True)
        chosen = [isinstance(x, Tensor) and isinstance(y, Tensor) for x, y in both]
        paths_a, a, paths_b, b = self._where(chosen)
        return paths_a, a, paths_b, b

    def keep(self, test: Callable[[Path, Path], bool]) -> None:
        """Keep the pairs whose two paths pass."""
        kept = self._where(list(map(test, self.paths_a, self.paths_b)))
        self.paths_a, self.a, self.paths_b, self.b = kept

    def _where(self, chosen: list[bool]) -> tuple[list[Any], ...]:
        columns = self.paths_a, self.a, self.paths_b, self.b
        return columns if all(chosen) else tuple(list(compress(c, chosen)) for c in columns)

    def swapped(self) -> "Alignment":
        columns = self.paths_b, self.b, self.paths_a, self.a
        return Alignment(
            *columns, self.only_b, self.only_a, skipped=self.skipped, has_paths_of_b=True
        )

    def remove(self, in_a: set[str], in_b: set[str]) -> None:
        """Leave out what was compared in another way, given by `repr(path)`."""
        self.keep(lambda a, b: repr(a) not in in_a and repr(b) not in in_b)
        self.only_a = [path for path in self.only_a if repr(path) not in in_a]
        self.only_b = [path for path in self.only_b if repr(path) not in in_b]


class _Side:
    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        self.name = name
        self.root = checkpoint.root
        self.has_model = bool(checkpoint.structure.weights)
        self.is_weights_only = checkpoint.is_weights_only
        self.weights = {repr(weights.path): weights for weights in checkpoint.structure.weights}
        self.paired: set[str] = set()  # paths that are already paired
        # A mapping of nothing but tensors may be weights, whatever their names.
        if not self.has_model and isinstance(self.root, Fields) and _holds_only_tensors(checkpoint):
            self.weights["()"] = Weights((), self.root, _by_name(self.root), None, set())
            self.is_weights_only = True
        self._containers = {id(weights.node) for weights in self.weights.values()}

    def weights_at(self, path: Path, node: Node) -> Weights | None:
        return self.weights.get(repr(path)) if id(node) in self._containers else None

    def candidates(self, globs: Globs | None) -> list[Weights]:
        """Return the sets of weights that `--only` selects, or else all, the model first."""
        every = list(self.weights.values())[:_MAX_CANDIDATES]
        if not globs:
            return every
        return [w for w in every if any(map(globs.covers, _paths_of(w)))] or every

    def children(self, path: Path, group: Group) -> Entries:
        names = group.names if isinstance(group, Fields) else range(len(group))
        nodes = [unwrap(node) if isinstance(node, Fields) else node for node in group.nodes]
        entries = Entries(list(map(exact_key, names)), [(*path, name) for name in names], nodes)
        if not self.paired:
            return entries
        return entries.take([k for k, p in enumerate(entries.paths) if repr(p) not in self.paired])

    def weights_entries(self, weights: Weights, *, with_extras: bool) -> tuple[list[str], Entries]:
        """Return its names and its entries: the tensors, and then what is stored beside them."""
        names, paths = list(weights.tensors), list(_paths_of(weights))
        nodes: list[Node] = list(weights.tensors.values())
        if with_extras and weights.node.kind != "object" and len(nodes) < len(weights.node):
            _, inner, children = self.children(weights.path, weights.node)
            for path, node in zip(inner, children, strict=True):
                if not (isinstance(key := path[-1], str) and weights.tensors.get(key) is node):
                    names.append(key_text(key))
                    paths.append(path)
                    nodes.append(node)
        return names, Entries(names, paths, nodes)

    def leaf_paths(self, entries: Entries) -> Iterator[Path]:
        for top, top_node in zip(entries.paths, entries.nodes, strict=True):
            if not isinstance(top_node, Group):
                yield top
                continue
            stack: list[Item] = [(top, top_node)]
            seen = set()
            while stack:
                path, node = stack.pop()
                is_new = isinstance(node, Group) and len(node) and id(node) not in seen
                if isinstance(node, Group) and is_new and not is_flat(node):
                    seen.add(id(node))
                    _, paths, nodes = self.children(path, node)
                    stack += zip(paths[::-1], nodes[::-1], strict=True)
                else:
                    yield path


def _paths_of(weights: Weights) -> Iterable[Path]:
    """Unlike `weights.paths`, this keeps nothing."""
    if weights.stated_paths:
        return weights.stated_paths.values()
    return ((*weights.path, name) for name in weights.tensors)


@collector.paused()
def align(a: Checkpoint, b: Checkpoint, globs: Globs | None) -> Alignment:
    if result := _align_extract(a, b, "A", "B"):
        return result
    if result := _align_extract(b, a, "B", "A"):
        return result.swapped()
    return _Aligner(_Side("A", a), _Side("B", b)).run(globs)


def _align_extract(
    source: Checkpoint, flat: Checkpoint, source_name: str, flat_name: str
) -> Alignment | None:
    """Pair tensors by the names that `extract` gives them, if `flat` has such names."""
    if not (source.bare_tensors and _holds_only_tensors(flat)) or _holds_only_tensors(source):
        return None
    extracted = _by_name(flat.root)
    paths, names, tensors = named_tensors(source.root, None, None)
    is_kept = [name in extracted for name in names]
    kept = list(compress(paths, is_kept))
    is_whole_copy = len(kept) == len(extracted) and flat.document.format == "safetensors"
    if not (is_whole_copy or any(len(path) > 1 for path in kept)):
        return None
    copies: list[Node] = [extracted.pop(name) for name in compress(names, is_kept)]
    result = Alignment(kept, list(compress(tensors, is_kept)), kept, copies)
    result.only_b = [(name,) for name in extracted]
    # A part such as the optimizer may be left out whole. A part with gaps is a difference.
    absent = [path for path, is_there in zip(paths, is_kept, strict=True) if not is_there]
    parts = {repr(path[:1]) for path in kept} if absent else set()
    result.only_a = [path for path in absent if len(path) < 2 or repr(path[:1]) in parts]
    left_out = [path_text(p[:1]) for p in absent if len(p) > 1 and repr(p[:1]) not in parts]
    reason = f"{flat_name} is only tensors, so the other values of {source_name} were not compared"
    if left_out:
        reason += f", nor was {listing(list(dict.fromkeys(left_out)))}"
    result.skipped.append(Skipped("values", reason))
    return result


def _holds_only_tensors(side: Checkpoint) -> bool:
    root = side.root
    return (
        isinstance(root, Fields)
        and {*map(type, root.nodes)} == {Tensor}
        and all(issubclass(kind, str) for kind in {*map(type, root.names)})
    )


def _by_name(root: Node) -> dict[str, Tensor]:
    """For a root that holds only tensors."""
    return cast(dict[str, Tensor], dict(cast(Fields, root).entries()))


class _Aligner:
    def __init__(self, a: _Side, b: _Side) -> None:
        self.a, self.b = a, b
        self.result = Alignment()
        self.stack: list[tuple[Path, Node, Path, Node]] = []
        self._renames: dict[tuple[int, int], Rename | None] = {}

    def run(self, globs: Globs | None) -> Alignment:
        moved = self._relocated_weights(globs)
        if not (moved and (self.a.is_weights_only or self.b.is_weights_only)):
            self.stack.append(((), unwrap(self.a.root), (), unwrap(self.b.root)))
        if moved:
            self._pair_relocated(*moved)
        seen: dict[tuple[int, int], Path] = {}
        containers = 0
        max_pairs, max_depth = limits.NODES.value, limits.DEPTH.value
        while self.stack:
            path, x, other_path, y = pair = self.stack.pop()
            if not (isinstance(x, Group) and isinstance(y, Group)) or (is_flat(x) and is_flat(y)):
                self.result.add(*pair)
                continue
            # A container under two keys is compared once, unless a glob may select only the later.
            key = id(x), id(y)
            if key not in seen or (globs and not is_within(path, seen[key])):
                seen[key] = path
                containers += 1
                if containers + len(self.result.a) > max_pairs:
                    raise limits.NODES.exceeded()
                if len(path) > max_depth:
                    raise limits.DEPTH.exceeded()
                self._pair_children(path, x, other_path, y)
        return self.result

    def _relocated_weights(self, globs: Globs | None) -> tuple[Weights, Weights] | None:
        """Return the matching sets of weights of A and B, if they are under different paths."""
        in_a, in_b = self.a.candidates(globs), self.b.candidates(globs)
        if not (in_a and in_b):
            return None
        if repr(in_a[0].path) in self.b.weights or repr(in_b[0].path) in self.a.weights:
            return None
        pairs = [(w, in_b[0]) for w in in_a] if in_a[0].path else [(in_a[0], w) for w in in_b]
        best = max(pairs, key=self._overlap) if len(pairs) > 1 else pairs[0]
        return best if (self.a.has_model and self.b.has_model) or self._overlap(best) else None

    def _rename(self, a: Weights, b: Weights) -> Rename | None:
        if (key := (id(a), id(b))) not in self._renames:
            self._renames[key] = find_rename(a.tensors, b.tensors)
        return self._renames[key]

    def _overlap(self, pair: tuple[Weights, Weights]) -> int:
        common = (self._rename(*pair) or Rename()).common_names
        in_a = set(common(pair[0].tensors, is_a=True))
        return sum(map(in_a.__contains__, common(pair[1].tensors, is_a=False)))

    def _pair_relocated(self, a: Weights, b: Weights) -> None:
        self.result.weights = (a.path, b.path)
        self._pair_weights(a, b, with_extras=bool(a.path and b.path))
        for side, other, weights in ((self.a, self.b, a), (self.b, self.a, b)):
            if not (side.is_weights_only or other.is_weights_only):  # or else nothing is left
                side.paired = set(map(repr, [weights.path] if weights.path else _paths_of(weights)))
            if other.is_weights_only:
                where = f"{path_text(weights.path)} of {side.name}"
                reason = f"{other.name} is only weights, so only {where} was compared"
                others = [path_text(w.path) for w in side.weights.values() if w is not weights]
                if others:
                    reason += f"; --only can choose {listing(others)}"
                self.result.skipped.append(Skipped("values", reason))

    def _pair_children(self, path: Path, x: Group, other_path: Path, y: Group) -> None:
        a, b = self.a.weights_at(path, x), self.b.weights_at(other_path, y)
        are_modules = is_pickled_module(x) and is_pickled_module(y)
        if a and b and not (are_modules and self._rename(a, b) is None):
            self._pair_weights(a, b, with_extras=True)
            return
        if are_modules:  # a ReLU is not a Tanh
            self.result.add(path, Symbol(x.type_name), other_path, Symbol(y.type_name))
        self._match(self.a.children(path, x), self.b.children(other_path, y))

    def _pair_weights(self, a: Weights, b: Weights, *, with_extras: bool) -> None:
        rename = self._rename(a, b)
        if rename and rename not in self.result.renames:
            self.result.renames.append(rename)
        sides = []
        for side, weights in ((self.a, a), (self.b, b)):
            if weights.node.kind == "object":
                reason = f"only parameters and buffers of the module in {side.name} were compared"
                self.result.skipped.append(Skipped("values", reason))
            names, entries = side.weights_entries(weights, with_extras=with_extras)
            if rename:
                entries = entries._replace(keys=rename.common_names(names, is_a=side is self.a))
            sides.append(entries)
        self._match(*sides)

    def _match(self, *sides: Entries) -> None:
        left, right, only_left, only_right = match(*sides)
        result = self.result
        if any(issubclass(kind, Group) for kind in {*map(type, left.nodes)}):
            columns = left.paths, left.nodes, right.paths, right.nodes
            self.stack += zip(*(column[::-1] for column in columns), strict=True)
        else:
            result.paths_a += left.paths
            result.a += left.nodes
            result.paths_b += right.paths
            result.b += right.nodes
        if only_left.paths or only_right.paths:
            result.only_a += self.a.leaf_paths(only_left)
            result.only_b += self.b.leaf_paths(only_right)
