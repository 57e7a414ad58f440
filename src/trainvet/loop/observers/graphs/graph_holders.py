"""The variable that keeps old graphs alive, and the line that puts them there."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage, nn

from trainvet.loop.events import Pass
from trainvet.loop.frames import (
    Site,
    is_users_class,
    is_users_function,
    users_frames,
)
from trainvet.loop.graph import node_of, nodes_behind
from trainvet.loop.recording.names import variables_in
from trainvet.loop.source.containers import distance, line_that_fills
from trainvet.loop.tensors import tensors_in

_MAX_VARIABLES = 20_000


@dataclass(eq=False)
class Graph:
    """Stands for the graph of one step or batch, and lives as long as any of its nodes."""

    step: int
    pass_: Pass | None
    outputs: weakref.WeakSet[UntypedStorage] = field(default_factory=weakref.WeakSet)  # of modules

    @property
    def size(self) -> int:
        """The bytes of the modules' outputs that are still held."""
        return sum(storage.nbytes() for storage in self.outputs)


class Holder(NamedTuple):
    name: str
    site: Site | None
    is_sum: bool  # one tensor, and no collection
    limit: int | None  # of a deque
    nodes: int  # for each graph


def graphs_in(nodes: Iterable[Any]) -> set[Graph]:
    return {graph for node in nodes if (graph := node.metadata.get(Graph))}


def users_variables(
    frames: list[FrameType], models: Iterable[nn.Module]
) -> tuple[list[tuple[str, Any]], list[str]]:
    """Return what these frames and models hold, by name, and the files whose code may fill it."""
    selves = [("self", model) for model in models]
    # `variables_in` leaves out classes, functions and private names.
    named = [item for f in frames for item in (*f.f_locals.items(), *f.f_globals.items())]
    variables = list(_variables_from([*variables_in(frames), *selves, *named]))
    files = [frame.f_code.co_filename for frame in frames]
    files += [value.__code__.co_filename for _, value in variables if is_users_function(value)]
    return variables, files


def find_holder(models: Iterable[nn.Module], near: Site, graphs: list[Graph]) -> Holder | None:
    """Search the user's variables for one that leads to most of these graphs."""
    variables, files = users_variables(list(users_frames()), models)
    holders = []
    for name, value in variables:
        nodes = list(nodes_behind(map(node_of, _tensors_held_by(value))))
        if (held := len(graphs_in(nodes).intersection(graphs))) >= max(len(graphs) - 1, 2):
            site = line_that_fills(name, near, files)
            limit = value.maxlen if type(value) is deque else None
            is_sum = issubclass(type(value), Tensor)
            holders.append(Holder(name, site, is_sum, limit, len(nodes) // held))
    return min(holders, key=lambda h: (distance(h.site, near), -len(h.name)), default=None)


def _variables_from(roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield these, and what the user's objects, classes and functions among them hold."""
    # A library's module, such as a metric, has a state that the user does not manage.
    libraries = tuple(f"{n}." for n, value in roots if n != "self" and _is_library_module(value))
    waiting, seen = deque(root for root in roots if not root[0].startswith(libraries)), set[int]()
    while waiting and len(seen) < _MAX_VARIABLES:
        name, value = waiting.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
            waiting += _members(name, value)


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, nn.Module):
        hooks = (*value._forward_pre_hooks.values(), *value._forward_hooks.values())
        yield from (("self", part) for part in (*value.children(), *hooks))
    if kind is MethodType:
        yield "self", value.__self__
    elif is_users_function(value):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                yield variable, cell.cell_contents
        yield from ((n, value.__globals__.get(n)) for n in value.__code__.co_names)
    elif is_users_class(owner := value if issubclass(kind, type) else kind):
        yield owner.__name__, owner
        attributes = dict(vars(value)) if kind.__dictoffset__ else {}
        attributes |= attributes.pop("_buffers", {})
        yield from ((f"{name}.{key}", item) for key, item in attributes.items())


def _is_library_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module) and not is_users_class(type(value))


def _tensors_held_by(value: Any) -> Iterator[Tensor]:
    kind = type(value)  # not isinstance, for which a lazy proxy would build its object
    if issubclass(kind, Tensor | list | tuple | dict | deque):
        yield from tensors_in(list(value)[-1024:] if issubclass(kind, deque) else value, 3)
