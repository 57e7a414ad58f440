"""Case-insensitive lookup of paths such as `meta/epoch` in a tree."""

from collections.abc import Iterator

from trainvet.core.tree import Fields, Items, Key, Node, Path


def find_paths(root: Node, paths: str) -> Iterator[tuple[Path, Node]]:
    """Yield what is at each of these space-separated paths. `-1` is a list's last item."""
    return _follow((), root, [path.split("/") for path in paths.split()])


def _follow(path: Path, node: Node, wanted: list[list[str]]) -> Iterator[tuple[Path, Node]]:
    children: dict[str, tuple[Key, Node]] = {}
    if isinstance(node, Fields):
        children = {str(key).lower(): (key, child) for key, child in node.entries()}
    elif isinstance(node, Items) and len(node):
        children["-1"] = (len(node) - 1, node.nodes[-1])
    for step, *rest in wanted:
        if step in children:
            key, child = children[step]
            yield from _follow((*path, key), child, [rest]) if rest else [((*path, key), child)]
