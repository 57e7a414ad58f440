"""The script's models, optimizers and schedulers, in the format of `training.save`.

Nothing here copies a weight, changes a live object or starts a collective.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainvet.core.errors import UsageError
from trainvet.core.paths import path_text
from trainvet.core.tree import Path
from trainvet.core.urls import without_secrets
from trainvet.loop.incidents.batches import compact
from trainvet.loop.incidents.incident import StoredPart
from trainvet.loop.incidents.secrets import Secrets
from trainvet.loop.recording.parts import Parts
from trainvet.setups.saved_state import header_of, name_parameters, state_of
from trainvet.setups.setup import Setup
from trainvet.setups.storable_values import to_storable
from trainvet.setups.wrappers import name_unwrapper

Buffers = Mapping[tuple[nn.Module, str], Tensor]
SCALER = "scaler"  # its key in `extra`
_MAX_DEPTH = 8


def named_parts(parts: Parts) -> dict[str, Any]:
    """Return the models, optimizers, schedulers and loose parameters, by the script's names."""
    owned = {id(p) for model in parts.models for p in model.parameters()}
    schedulers = [s for optimizer in parts.optimizers for s in parts.schedulers_of(optimizer)]
    pairs = [(parts.name_of(p), p) for p in (*parts.models, *parts.optimizers, *schedulers)]
    pairs += [(parts.parameter_name(p), p) for p in parts.parameters if id(p) not in owned]
    seen = Counter([SCALER])
    named = {}
    for name, part in pairs:
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = part
    return named


def buffers_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield each buffer's name in the model, its module, and its name there."""
    plain = name_unwrapper(model)
    for path, module in model.named_modules(remove_duplicate=False):
        for name, _ in module.named_buffers(recurse=False, remove_duplicate=False):
            yield plain(f"{path}.{name}".lstrip(".")), module, name


class StoredState:
    """What state.pt holds.

    Attributes:
        contents: For torch.save. Under "replay" it describes each part, by the script's name.
        parts: What is stored, and where.
        left_out: What could not be stored, and why.
        size: The bytes of its tensors.
    """

    def __init__(self, parts: Parts, step: int, buffers: Buffers, scaler: Any) -> None:
        self.left_out: list[str] = []
        self._secrets, self._buffers = Secrets(), buffers
        self._sizes: dict[int, int] = {}  # by address, since tied weights are stored once
        self._described: dict[str, dict[str, Any]] = {}
        named = named_parts(parts) | ({} if scaler is None else {SCALER: scaler})
        main = _main_parts(parts)
        keys = {name: key for name, part in named.items() for key in main if main[key] is part}
        others = {name: part for name, part in named.items() if name not in keys}
        self._names = Setup(main["model"], others=others).names
        header = header_of(main["optimizer"], main["scheduler"])
        self.contents: dict[str, Any] = {"trainvet": header, "step": step, "model": {}}
        for name, part in named.items():
            if hasattr(part, "consolidate_state_dict"):  # ZeRO
                self.left_out.append(f"{name}, whose state is sharded over the ranks")
                continue
            try:
                self._add(name, part, keys.get(name))
            except Exception as error:  # from the user's own state_dict, whose text may be private
                self.left_out.append(f"{name}, whose state_dict raised {type(error).__name__}")
        self.contents["replay"] = self._described
        self.parts = tuple(
            StoredPart(p["key"] if p["key"] and name == p["class"] else name, p["key"])
            for name, p in self._described.items()
        )
        roles = {part["role"] for part in self._described.values()}
        self.has_weights = not roles.isdisjoint(("model", "parameter"))
        self.size = sum(self._sizes.values())

    def _add(self, name: str, part: Any, key: str | None) -> None:
        facts: dict[str, Any] = {"key": key, "role": "other", "class": type(part).__name__}
        if isinstance(part, Tensor):
            facts["role"], state = "parameter", self._convert(part, (name,))
        else:
            state = state_of(part, name, convert=self._convert)
        if isinstance(part, nn.Module):
            plain = name_unwrapper(part)
            in_eval = [plain(path) for path, module in part.named_modules() if not module.training]
            buffers = dict(self._earlier_buffers(part))
            state.update({key: buffers.pop(key) for key in state.keys() & buffers.keys()})
            # The rest are not persistent, and a strict load_state_dict would refuse them.
            facts |= {"role": "model", "in_eval": in_eval, "buffers": buffers}
        elif hasattr(part, "param_groups"):
            facts["role"] = "optimizer"
            name_parameters(state, part, self._names)
        holder = self.contents if key else self.contents.setdefault("extra", {})
        holder[key or name], self._described[name] = state, facts

    def _earlier_buffers(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        for key, module, own in buffers_of(model):
            before = self._buffers.get((module, own))
            if type(before) is Tensor and before.layout == torch.strided:
                yield key, compact(before.detach())

    def _convert(self, value: Any, path: Path) -> Any:
        """Like `to_storable`, but leave out an entry that is private or cannot be stored."""
        name = next(key for key in reversed(path) if isinstance(key, str))
        is_signed = isinstance(value, str) and without_secrets(value) != value
        if is_signed or self._secrets.include(name, value) or len(path) > _MAX_DEPTH:
            raise UsageError("it is private, or holds itself")
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return kind(self._convert(item, (*path, n)) for n, item in enumerate(value))
        if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
            self._sizes[value.data_ptr()] = value.nbytes
        if not isinstance(value, Mapping):
            return to_storable(value, path)
        kept = {}
        for key, item in value.items():
            try:
                kept[self._convert(key, path)] = self._convert(item, (*path, key))
            except UsageError:
                if isinstance(item, Tensor):  # other entries are settings, which the script has
                    self.left_out.append(f"{path_text((*path, key))}, a {type(item).__name__}")
        return Counter(kept) if isinstance(value, Counter) else kept


def _main_parts(parts: Parts) -> dict[str, Any]:
    """Return the parts that `training.resume` has arguments for. The others go under `extra`."""
    optimizer = next(iter(parts.optimizers), None)
    model = next((setup.model for setup in parts.setups()), next(iter(parts.models), nn.Module()))
    scheduler = next(iter(parts.schedulers_of(optimizer)), None)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}
