"""Which tensors `extract` takes, and under which names."""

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


@collector.paused()
def named_tensors(
    tree: Node, root: str | None, globs: Globs | None
) -> list[tuple[Path, str, Tensor]]:
    """Return each tensor with its whole path and its name, which is its path below `root`."""
    start, node = _descend(tree, (root or "").strip("/"))
    tensors = [(start + path, tensor) for path, tensor in _tensors(node)]
    if not tensors:
        where = f" below {path_text(start)}" if start else ""
        raise NoTensorsError(f"it has no tensors{where}", SEE_SHOW)
    if globs:
        for pattern in globs.patterns:
            one = Globs([pattern])
            if not any(one.covers(path) for path, _ in tensors):
                raise no_match([pattern], (path for path, _ in tensors), "tensor's path")
        tensors = [(path, tensor) for path, tensor in tensors if globs.covers(path)]
    taken = {RESERVED_NAME: 1}
    names = (_name(path[len(start) :], root is not None) for path, _ in tensors)
    return [(path, _unique(name, taken), t) for name, (path, t) in zip(names, tensors, strict=True)]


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


def _tensors(root: Node) -> list[tuple[Path, Tensor]]:
    """List the tensors. Those of a shared container repeat under each path, except in a cycle."""
    found: list[tuple[Path, Tensor]] = []
    spans: dict[int, range] = {}  # of each finished container's tensors in `found`
    unfinished: list[tuple[int, Group, int]] = []  # depth, container, its first tensor
    text_left = limits.HEADER.value  # a few shared containers can give any number of names
    for path, node, same_as in walk(root):
        while unfinished and unfinished[-1][0] >= len(path):
            _, group, first = unfinished.pop()
            spans[id(group)] = range(first, len(found))
        if isinstance(node, Tensor):
            found.append((path, node))
        elif same_as is not None:
            for earlier, tensor in (found[index] for index in spans.get(id(node), ())):
                found.append(((*path, *earlier[len(same_as) :]), tensor))
                text_left -= _HEADER_BYTES_PER_TENSOR + len(path_text(found[-1][0]))
                if text_left < 0:
                    raise limits.HEADER.exceeded()
        elif isinstance(node, Group):
            unfinished.append((len(path), node, len(found)))
    return found


def _name(path: Path, as_state_dict: bool) -> str:
    """Return a tensor's name. A state dict's keys stay as they are, so that it loads."""
    if as_state_dict and (key := state_dict_name(path)) is not None:
        path = (key,)
    name = path_text(path) if len(path) > 1 else key_text(path[0]) if path else "tensor"
    return name if name.isascii() else name.encode("utf-8", "backslashreplace").decode()


def _unique(name: str, taken: dict[str, int]) -> str:
    """Add a suffix if the name is taken, as it is when a dict has the keys 1 and "1"."""
    unique = name
    while unique in taken:
        taken[name] += 1
        unique = f"{name}#{taken[name]}"
    taken[unique] = 1
    return unique
