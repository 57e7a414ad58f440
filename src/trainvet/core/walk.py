"""Pre-order traversal of a tree that is safe on cycles and shared containers."""

from collections.abc import Iterator
from typing import NamedTuple

from trainvet.core import limits
from trainvet.core.paths import Globs, key_text, path_text
from trainvet.core.tree import Group, Items, Key, Node, Path

_MAX_REVISITS = 200_000


class Visit(NamedTuple):
    path: Path
    node: Node
    same_as: Path | None = None  # for a container met again: its first path


def is_flat(node: Node) -> bool:
    return isinstance(node, Items) and node.is_flat


def walk(root: Node, only: Globs | None = None) -> Iterator[Visit]:
    """Yield every node, parents first. A list of plain values counts as a leaf.

    With `only`, yield the nodes that match, their descendants and their ancestors.
    """
    max_depth, text_left = limits.DEPTH.value, limits.PATH_TEXT.value
    first_paths: dict[int, Path] = {}
    searched: set[int] = set()
    revisits_left = _MAX_REVISITS
    pending: list[Visit] = []  # containers that are yielded only if something below them matches
    # Per open container: itself, its path, its entries, whether it matched, its path's length.
    stack: list[tuple[Group, Path, Iterator[tuple[Key, Node]], bool, int]] = []
    path: Path = ()
    node, is_chosen, length = root, only is None, 0
    while True:
        if only is not None and not is_chosen:
            is_chosen = only.matches(path_text(path))
            del pending[len(pending) - sum(len(v.path) >= len(path) for v in pending) :]
        enters = False
        if is_chosen:
            yield from pending
            pending.clear()
            same_as = None
            if isinstance(node, Group) and len(node):
                same_as = first_paths.get(id(node))
                first_paths.setdefault(id(node), path)
                enters = same_as is None and not is_flat(node)
            yield Visit(path, node, same_as)
        elif only is not None and isinstance(node, Group):
            # A glob may name a shared container by any of its paths, so it is searched under each.
            if id(node) in searched:
                revisits_left -= len(node)
            enters = id(node) not in searched or revisits_left > 0
            enters = enters and not is_flat(node) and all(node is not frame[0] for frame in stack)
            searched.add(id(node))
            pending.append(Visit(path, node))
        if enters and isinstance(node, Group):
            if len(stack) >= max_depth:
                raise limits.DEPTH.exceeded()
            stack.append((node, path, node.entries(), is_chosen, length))
        while stack and (entry := next(stack[-1][2], None)) is None:
            stack.pop()
        if not stack or entry is None:
            return
        _, parent, _, is_chosen, length = stack[-1]
        key, node = entry
        path = (*parent, key)
        length += len(key_text(key)) + 1
        text_left -= length
        if text_left < 0:
            raise limits.PATH_TEXT.exceeded()
