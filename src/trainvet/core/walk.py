"""Pre-order traversal of a tree that is safe on cycles and shared containers."""

from collections.abc import Iterator
from typing import NamedTuple

from trainvet.core import limits
from trainvet.core.paths import Globs, key_text, path_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Group, Items, Key, Node, Path

_MAX_REVISITS = 200_000


class Visit(NamedTuple):
    path: Path
    node: Node
    same_as: Path | None = None  # for a container met again: its first path


_make = tuple.__new__  # takes half the time of calling Visit


def is_flat(node: Node) -> bool:
    return isinstance(node, Items) and node.is_flat


def walk(root: Node, only: Globs | None = None) -> Iterator[Visit]:
    """Yield every node, parents first. A list of plain values counts as a leaf.

    With `only`, yield the nodes that match, their descendants and their ancestors.
    """
    return _Walk().below((), root, 0) if only is None else _Walk().search(root, only)


def set_tensors_apart(root: Node) -> tuple[list[Visit], list[Tensor]]:
    """Return the visits of the root and of all but tensors, and the tensors without their paths."""
    tensors = [root] if type(root) is Tensor else []
    return list(_Walk().below((), root, 0, tensors)), tensors


class _Walk:
    """What one traversal has met, and what is left of its limits."""

    __slots__ = ("first_paths", "max_depth", "text_left")

    def __init__(self) -> None:
        self.text_left = limits.PATH_TEXT.value
        self.max_depth = 1  # looked up when it is needed, which for a flat sample is never
        self.first_paths: dict[int, Path] = {}

    def below(
        self, path: Path, top: Node, length: int, tensors: list[Tensor] | None = None
    ) -> Iterator[Visit]:
        """Yield a node and its descendants. `length` is that of its path as text."""
        visit, enters = (
            self._meet(path, top) if isinstance(top, Group) else (Visit(path, top), None)
        )
        yield visit
        stack = [(path, enters, length)] if enters else []
        text_left = self.text_left
        while stack:
            parent, entries, parent_length = stack[-1]
            for key, node in entries:
                length = parent_length + len(key if type(key) is str else key_text(key)) + 1
                text_left -= length
                if text_left < 0:
                    raise limits.PATH_TEXT.exceeded()
                if tensors is not None and type(node) is Tensor:
                    tensors.append(node)
                elif isinstance(node, Group):
                    visit, enters = self._meet(parent + (key,), node)  # noqa: RUF005
                    yield visit
                    if enters:
                        stack.append((visit.path, enters, length))
                        break
                else:
                    yield _make(Visit, (parent + (key,), node, None))  # noqa: RUF005
            else:
                stack.pop()
        self.text_left = text_left

    def _meet(self, path: Path, group: Group) -> tuple[Visit, Iterator[tuple[Key, Node]] | None]:
        """Return a container's visit, and its entries if they are to be visited."""
        same_as = self.first_paths.get(id(group))
        visit = _make(Visit, (path, group, same_as))
        if same_as is not None or not group.nodes:
            return visit, None
        self.first_paths[id(group)] = path
        if group.kind == "sequence" and is_flat(group):
            return visit, None
        return visit, self._enter(path, group)

    def _enter(self, path: Path, group: Group) -> Iterator[tuple[Key, Node]]:
        if len(path) >= self.max_depth:
            self.max_depth = limits.DEPTH.value
            if len(path) >= self.max_depth:
                raise limits.DEPTH.exceeded()
        return group.entries()

    def search(self, root: Node, only: Globs) -> Iterator[Visit]:
        searched: set[int] = set()
        revisits_left = _MAX_REVISITS
        # Per open container: its visit, its entries and its path's length.
        stack: list[tuple[Visit, Iterator[tuple[Key, Node]], int]] = []
        shown = 0  # how many of them were yielded, since something below them matches
        path: Path = ()
        node, length = root, 0
        while True:
            if only.matches(path_text(path)):
                yield from (visit for visit, _, _ in stack[shown:])
                shown = len(stack)
                yield from self.below(path, node, length)
            elif isinstance(node, Group):
                # A glob may name a shared container by any of its paths, so each is searched.
                if id(node) in searched:
                    revisits_left -= len(node)
                enters = (id(node) not in searched or revisits_left > 0) and not is_flat(node)
                searched.add(id(node))
                if enters and all(node is not visit.node for visit, _, _ in stack):
                    stack.append((Visit(path, node), self._enter(path, node), length))
            while stack and (entry := next(stack[-1][1], None)) is None:
                stack.pop()
            if not stack or entry is None:
                return
            shown = min(shown, len(stack))
            (parent, _, length), (key, node) = stack[-1], entry
            path = (*parent.path, key)
            length += len(key_text(key)) + 1
            self.text_left -= length
            if self.text_left < 0:
                raise limits.PATH_TEXT.exceeded()
