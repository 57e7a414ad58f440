"""Which tensors `extract` takes, and under which names."""

from itertools import compress, pairwise, starmap
from operator import eq
from typing import NamedTuple

from trainvet.conventions.checkpoint_structure import state_dict_name
from trainvet.core import collector, limits
from trainvet.core.errors import NoMatchError, NoTensorsError
from trainvet.core.paths import Globs, key_text, no_match, path_text
from trainvet.core.tensor import Tensor
from trainvet.core.text import listing
from trainvet.core.tree import Group, Node, Path
from trainvet.core.walk import walk
from trainvet.sources import RESERVED_NAME

SEE_SHOW = "`trainvet show` lists what it holds."
_HEADER_BYTES_PER_TENSOR = 64  # besides its name


class Named(NamedTuple):
    """Parallel lists: each tensor's whole path, its name, and itself."""

    paths: list[Path]
    names: list[str]
    tensors: list[Tensor]


@collector.paused()
def named_tensors(tree: Node, root: str | None, globs: Globs | None) -> Named:
    """A tensor's name is its path below `root`."""
    start, node = _descend(tree, (root or "").strip("/"))
    inner, tensors = _tensors(node)
    if not tensors:
        where = f" below {path_text(start)}" if start else ""
        raise NoTensorsError(f"it has no tensors{where}", SEE_SHOW)
    paths = [start + path for path in inner] if start else inner
    if globs:
        for pattern in globs.patterns:
            if not any(map(Globs([pattern]).covers, paths)):
                raise no_match([pattern], paths, "tensor's path")
        chosen = list(map(globs.covers, paths))
        paths, inner = list(compress(paths, chosen)), list(compress(inner, chosen))
        tensors = list(compress(tensors, chosen))
    names = [_name(path, root is not None) for path in inner]
    if RESERVED_NAME in names or any(starmap(eq, pairwise(sorted(names)))):  # a set is far larger
        taken = {RESERVED_NAME: 1}
        names = [_unique(name, taken) for name in names]
    return Named(paths, names, tensors)


def _descend(node: Node, wanted: str) -> tuple[Path, Node]:
    path: Path = ()
    rest = wanted and f"{wanted}/"
    while rest:
        entries = list(node.entries()) if isinstance(node, Group) else []
        for key, child in entries:
            if rest.startswith(step := f"{path_text((key,))}/"):
                path, node, rest = (*path, key), child, rest[len(step) :]
                break
        else:
            known = listing([path_text((*path, key)) for key, _ in entries])
            hint = f"It has {known}." if known else SEE_SHOW
            raise NoMatchError(f"it has no path {wanted}", hint)
    return path, node


def _tensors(root: Node) -> tuple[list[Path], list[Tensor]]:
    """List the tensors. Those of a shared container repeat under each path, except in a cycle."""
    paths: list[Path] = []
    tensors: list[Tensor] = []
    spans: dict[int, range] = {}  # of each finished container's tensors in both lists
    unfinished: list[tuple[int, Group, int]] = []  # depth, container, its first tensor
    text_left = limits.HEADER.value  # a few shared containers can give any number of names
    for path, node, same_as in walk(root):
        while unfinished and unfinished[-1][0] >= len(path):
            _, group, first = unfinished.pop()
            spans[id(group)] = range(first, len(paths))
        if isinstance(node, Tensor):
            paths.append(path)
            tensors.append(node)
        elif same_as is not None:
            for index in spans.get(id(node), ()):
                paths.append(path + paths[index][len(same_as) :])
                tensors.append(tensors[index])
                text_left -= _HEADER_BYTES_PER_TENSOR + len(path_text(paths[-1]))
                if text_left < 0:
                    raise limits.HEADER.exceeded()
        elif isinstance(node, Group):
            unfinished.append((len(path), node, len(paths)))
    return paths, tensors


def _name(path: Path, as_state_dict: bool) -> str:
    """Return a tensor's name. A state dict's keys stay as they are, so that it loads."""
    if len(path) < 2:
        name = key_text(path[0]) if path else "tensor"
    elif not as_state_dict or (key := state_dict_name(path)) is None:
        name = path_text(path)
    else:
        name = key
    return name if name.isascii() else name.encode("utf-8", "backslashreplace").decode()


def _unique(name: str, taken: dict[str, int]) -> str:
    """Add a suffix if the name is taken, as it is when a dict has the keys 1 and "1"."""
    unique = name
    while unique in taken:
        taken[name] += 1
        unique = f"{name}#{taken[name]}"
    taken[unique] = 1
    return unique
