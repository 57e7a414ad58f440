"""The names that the script has given to its objects."""

from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from trainvet.loaders.wrappers import loader_in
from trainvet.loop.frames import is_users_class, users_frames
from trainvet.setups.wrappers import unwrap

_MAX_ITEMS = 200  # of a container or an object
_MAX_KEYS = 16  # a larger dict or list holds data
_PLAIN = (int, float, str, bytes, type, ModuleType, FunctionType, type(None))


class Names:
    def __init__(self, frames: list[FrameType] | None = None) -> None:
        """Give the frames of a script that has ended. Otherwise it searches the stack."""
        self._frames = frames
        self._found: dict[int, dict[str, None]] = {}

    def of(self, value: object) -> list[str]:
        """Return its names, the best first: variables before attributes, outer frames first."""
        return sorted(self._found.get(id(value), ()), key=lambda n: n.count(".") + n.count("["))

    def look_for(self, values: Iterable[object], frames: Iterable[FrameType] | None = None) -> None:
        """Search the user's frames. The caller keeps the values alive, so their ids hold."""
        wanted = set(map(id, values))
        for name, value in variables_in(list(users_frames(frames or self._frames))[::-1]):
            for key in wanted.intersection(map(id, (value, *_wrapped_by(value)))):
                self._found.setdefault(key, {})[name.removeprefix("self.")] = None


def variables_in(frames: list[FrameType]) -> Iterator[tuple[str, Any]]:
    """Yield the variables, and their items and attributes down to two levels."""
    scopes = {id(s): s for frame in frames for s in (frame.f_globals, frame.f_locals)}
    level = [(name, value) for scope in scopes.values() for name, value in list(scope.items())]
    for _ in range(3):
        level = [(n, v) for n, v in level if not (issubclass(type(v), _PLAIN) or n[:1] == "_")]
        yield from level
        # The parts of a library's parts, as `trainer.callback_handler.model`, are not the script's.
        own = ((n, v) for n, v in level if "." not in n or _is_the_scripts(type(v)))
        level = [member for name, value in own for member in _members(name, value)]


def _is_the_scripts(kind: type) -> bool:
    return issubclass(kind, dict | list | tuple) or is_users_class(kind)


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    # By its type, since a lazy proxy would build its object for `isinstance`.
    if issubclass(type(value), dict):
        if len(value) <= _MAX_KEYS:
            keys = ((k, v) for k, v in dict.items(value) if isinstance(k, str | int))
            yield from ((f"{name}[{key!r}]", item) for key, item in keys)
    elif type(value) in (list, tuple):
        if len(value) <= _MAX_KEYS:
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif not issubclass(type(value), Tensor):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        public = ((k, v) for k, v in list(attributes.items()) if str(k)[:1] != "_")
        yield from ((f"{name}.{key}", item) for key, item in islice(public, _MAX_ITEMS))


def _wrapped_by(value: Any) -> Iterator[Any]:
    """Yield the objects inside a wrapper, which get the script's name for the wrapper."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        yield unwrap(value)
    elif hasattr(kind, "step"):
        inner = ("optimizer", "_optimizer") if hasattr(kind, "zero_grad") else ("scheduler",)
        yield from map(getattr(value, "__dict__", {}).get, inner)
    elif hasattr(kind, "__iter__") and hasattr(kind, "__len__") and hasattr(value, "__dict__"):
        yield getattr(value, "__dict__", {}).get("base_dataloader")  # accelerate's
        yield loader_in(value)
