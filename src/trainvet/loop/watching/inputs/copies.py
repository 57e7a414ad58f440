"""Keeping a step's inputs as they were. They are copied only if the script changes them."""

import weakref
from itertools import islice
from typing import Any

from torch import Tensor, nn

from trainvet.loop.frames import users_frames, variables_of
from trainvet.loop.tensors import version_of
from trainvet.setups.model_copy import Copier

_TRIAL_STEPS = 3  # that are copied anyway, until it is known whether the script changes them
_SMALL_BYTES = 32 << 20
_TENSOR = frozenset([Tensor])
_MAX_FRAMES = 3
_MAX_ITEMS = 16  # a longer dict or list holds more than a batch


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class Kept(Copier):
    """A value in containers of its own, since a script may pop from a batch or move its items."""

    def __init__(self, value: Any, max_copied_bytes: float) -> None:
        self.size = 0
        self.originals: list[tuple[Tensor, int]] = []
        self._max_copied_bytes = max_copied_bytes
        if type(value) is list and _TENSOR.issuperset(map(type, value)):  # the usual batch
            self.value: Any = list(map(self._tensor, value))
            return
        self.copies = {}
        self.value = self.copy(value)
        self.copies = {}

    def copy(self, value: Any, depth: int = 0) -> Any:
        return value if isinstance(value, nn.Module | str) else super().copy(value, depth)

    def _tensor(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        self.size += size_of(tensor)
        self.originals.append((tensor, version_of(tensor)))
        return tensor.clone() if self.size <= self._max_copied_bytes else tensor

    @property
    def was_changed(self) -> bool:
        return any(version_of(tensor) != version for tensor, version in self.originals)


class Keeper:
    """Keeps the values of one source, such as a loader, and learns whether they need copying."""

    def __init__(self) -> None:
        self._unchanged = 0
        self._is_changed_in_place = False

    def keep(self, value: Any, is_trained_on: bool = True) -> Kept:
        if self._is_changed_in_place:
            return Kept(value, float("inf"))
        is_trial = self._unchanged < _TRIAL_STEPS and is_trained_on
        return Kept(value, _SMALL_BYTES if is_trial else -1)

    def learn_from(self, used: Kept) -> None:
        self._is_changed_in_place |= used.was_changed
        self._unchanged += 1


class NewVariables:
    """Finds the tensors that the script has made for this step: its batch, if it has no loader."""

    def __init__(self) -> None:
        self._seen: dict[str, list[weakref.ref[Tensor]]] = {}

    def find(self, max_bytes: int) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for frame in islice(users_frames(), _MAX_FRAMES):
            variables = variables_of(frame) | variables
        found, before, self._seen = {}, self._seen, {}
        for name, value in variables.items():
            if tensors := _data_tensors(value):
                self._seen[name] = list(map(weakref.ref, tensors))
                is_new = [id(ref()) for ref in before.get(name, ())] != list(map(id, tensors))
                if is_new and sum(map(size_of, tensors)) <= max_bytes:
                    found[name] = value
        return found


def _data_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in a variable, or none if any of them requires a gradient."""
    if issubclass(kind := type(value), Tensor):
        items = [value]
    elif kind in (dict, list, tuple) and len(value) <= _MAX_ITEMS:
        members = value.values() if kind is dict else value
        items = [item for item in members if issubclass(type(item), Tensor)]
    else:
        return []
    return [] if any(tensor.requires_grad for tensor in items) else items
