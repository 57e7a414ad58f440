"""Fitting an incident's state to a script's live objects, which may have been edited since."""

import copy
import gc
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainvet.core.errors import MismatchError
from trainvet.core.text import listing
from trainvet.loop.incidents.state import SCALER, buffers_of, named_parts
from trainvet.loop.recording.parts import Parts
from trainvet.setups.groups import parameters_of, shape_of
from trainvet.setups.weight_match import EXTRA_STATE
from trainvet.setups.wrappers import layer_named, name_unwrapper

_MIN_SHARE = 0.5  # of a stored model's values that must fit a live one


class LoadedState:
    """The stored state, which stays in memory so that `restore` can put it back between trials.

    Attributes:
        misfits: The weights and optimizers that only one side has, or of another shape or class.
        absent: The stored models that the script has not shown, or not yet.
        groups: The stored parameter groups of each live optimizer, by its id.
        modes: Whether each live module was in training mode. `restore` sets neither this nor
            `groups`, since the script's own may be the fix.
    """

    def __init__(self, saved: dict[str, Any], parts: Parts, *, is_spoilt: bool) -> None:
        self.misfits: list[str] = []
        self.groups: dict[int, list[dict[str, Any]]] = {}
        self.modes: dict[nn.Module, bool] = {}
        self._is_spoilt = is_spoilt
        self._actions: list[Callable[[], object]] = []
        self._tensors: dict[str, Tensor] = {}  # the live ones, by their names in `param_names`
        listed, live = saved["replay"], named_parts(parts)
        states = {n: saved[p["key"]] if p["key"] else saved["extra"][n] for n, p in listed.items()}
        stored = {name: states[name] for name in listed if listed[name]["role"] == "model"}
        models = {name: part for name, part in live.items() if isinstance(part, nn.Module)}
        for name, own, keys in _paired_models(stored, models):
            prefix = "" if listed[name]["key"] else f"{name}."
            model, state = models.pop(own), stored.pop(name)
            self._add_model(model, state, keys, prefix)
            self._add_buffers(model, listed[name]["buffers"])
            plain, in_eval = name_unwrapper(model), set(listed[name]["in_eval"])
            self.modes |= {layer: plain(n) not in in_eval for n, layer in model.named_modules()}
        self.absent = [name for name, state in stored.items() if _size(state, state)]
        self._unknown = [name for name, model in models.items() if list(model.parameters())]
        self.misfits += self._unknown
        for name in (name for name in listed if listed[name]["role"] == "parameter"):
            self._add_tensor(name, states[name], live.get(name))
        optimizers = {n: o for n, o in live.items() if any(o is own for own in parts.optimizers)}
        for name, state in states.items():
            if listed[name]["role"] == "optimizer":
                self._add_optimizer(name, listed[name]["class"], state, optimizers)
        if states.get(SCALER):
            scalers = (o for o in gc.get_objects() if issubclass(type(o), torch.amp.GradScaler))
            self._actions += [partial(s.load_state_dict, states[SCALER]) for s in scalers]

    def require_same_model(self, folder: str) -> None:
        if self._unknown and not self._tensors:
            message = f"its weights are of another model than the script's {listing(self._unknown)}"
            raise MismatchError(message, "Replay it with the command that was watched.", folder)

    def restore(self) -> None:
        for action in self._actions:
            action()
        torch.clear_autocast_cache()  # It holds casts of the earlier weights.

    def _add_model(
        self, model: nn.Module, state: dict[str, Any], keys: dict[str, str], prefix: str
    ) -> None:
        live, buffers = _entries(model), {key for key, _, _ in buffers_of(model)}
        for key, own in keys.items():
            if own.endswith(EXTRA_STATE):
                layer = layer_named(model, own.removesuffix(EXTRA_STATE))
                self._actions.append(partial(_set_extra_state, layer, state[key]))
            elif own not in buffers:
                self._add_tensor(prefix + key, state[key], live[own])
        self._add_buffers(model, {own: state[key] for key, own in keys.items()})
        unpaired = (state.keys() - keys) | (live.keys() - keys.values())
        self.misfits += [prefix + key for key in state | live if key in unpaired]

    def _add_buffers(self, model: nn.Module, values: dict[str, Any]) -> None:
        for key, module, own in buffers_of(model):
            if key in values:  # by name, since a forward pass may replace the tensor
                self._actions.append(partial(_set_buffer, module, own, values[key]))

    def _add_tensor(self, name: str, value: Any, live: Any) -> None:
        if not (isinstance(live, Tensor) and shape_of(live) in (None, value.shape)):
            self.misfits.append(name)
            return
        self._tensors[name] = live
        self._actions.append(partial(_copy, live, self._made_finite(value, live)))

    def _made_finite(self, value: Any, live: Any) -> Any:
        """After a bad update, replace what is not finite by the live values, or else by 0."""
        if not (self._is_spoilt and isinstance(value, Tensor) and value.is_floating_point()):
            return value
        clean = live.detach().to(value) if shape_of(live) == value.shape else 0
        return value.where(value.isfinite(), clean)

    def _add_optimizer(
        self, name: str, kind: str, saved: dict[str, Any], optimizers: dict[str, Any]
    ) -> None:
        states = {id(p): (p, state) for p, state in self._parameter_states(saved)}
        held = {
            own: [p for p in parameters_of(optimizer) if id(p) in states]
            for own, optimizer in optimizers.items()
            if type(optimizer).__name__ == kind
        }
        best = max(held, key=lambda own: (len(held[own]), own == name), default=None)
        if best is None or not held[best]:
            self.misfits.append(name)
            return
        optimizer = optimizers.pop(best)
        self.groups[id(optimizer)] = saved["param_groups"]
        kept = {}
        for parameter in held[best]:
            live, state = optimizer.state.get(parameter, {}), states[id(parameter)][1]
            kept[parameter] = {key: self._made_finite(v, live.get(key)) for key, v in state.items()}
        self._actions.append(partial(_set_optimizer_state, optimizer, kept))

    def _parameter_states(self, saved: dict[str, Any]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        for group in saved.get("param_groups", ()):
            for index, name in zip(group["params"], group["param_names"], strict=False):
                if name in self._tensors:
                    yield self._tensors[name], saved.get("state", {}).get(index, {})


def _entries(model: nn.Module) -> dict[str, Any]:
    plain = name_unwrapper(model)
    return {plain(key): value for key, value in model.state_dict(keep_vars=True).items()}


def _size(state: dict[str, Any], keys: dict[str, Any]) -> int:
    return sum(state[key].numel() for key in keys if isinstance(state[key], Tensor))


def _paired_models(
    saved: dict[str, Any], live: dict[str, nn.Module]
) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield the saved name, the live name and the paired keys of each model, best fits first.

    Among twins, as in a CycleGAN, the script's names decide.
    """
    fits = []
    for own, model in live.items():
        entries = _entries(model)
        for name, state in saved.items():
            keys = _paired_keys(state, entries)
            share = _size(state, keys) / (_size(state, state) or 1)
            if share >= _MIN_SHARE or not (state or entries):
                fits.append(((share, name == own), name, own, keys))
    fits.sort(key=lambda fit: fit[0], reverse=True)
    while fits:
        _, name, own, keys = fits[0]
        yield name, own, keys
        fits = [fit for fit in fits if fit[1] != name and fit[2] != own]


def _paired_keys(saved: dict[str, Any], live: dict[str, Any]) -> dict[str, str]:
    """Return the live key of each saved one: by name, or by order if that pairs more values.

    A layer that is added to a Sequential renames all that follow it.
    """
    by_name = {k: k for k in saved if k in live and shape_of(live[k]) in (None, shape_of(saved[k]))}
    if len(by_name) == len(saved):
        return by_name
    a, b = ([(k.rpartition(".")[2], shape_of(v)) for k, v in s.items()] for s in (saved, live))
    old, new = list(saved), list(live)
    blocks = SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
    by_order = {old[i + n]: new[j + n] for i, j, length in blocks for n in range(length)}
    return max(by_name, by_order, key=partial(_size, saved))


def _copy(live: Any, value: Tensor) -> None:
    if shape_of(live) is None:  # of a lazy layer
        live.materialize(value.shape)
    if live.shape == value.shape and live.layout == torch.strided:  # A cache may have grown.
        live.data.copy_(value)  # so that a graph that is under way sees no change in place


def _set_buffer(module: nn.Module, name: str, value: Tensor) -> None:
    _copy(getattr(module, name), value)


def _set_extra_state(layer: Any, value: Any) -> None:
    layer.set_extra_state(copy.deepcopy(value))


def _set_optimizer_state(optimizer: Any, states: dict[Tensor, dict[str, Any]]) -> None:
    """Like load_state_dict, but leave the parameter groups alone: a running step reads them."""
    optimizer.state.clear()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            for key, value in states.get(parameter, {}).items():
                if not isinstance(value, Tensor):
                    own = copy.deepcopy(value)
                elif key == "step" and not (group.get("capturable") or group.get("fused")):
                    own = value.clone()
                elif value.shape == parameter.shape and value.is_floating_point():
                    own = torch.empty_like(parameter, dtype=value.dtype).copy_(value)  # its strides
                else:
                    own = value.to(parameter.device, copy=True)
                optimizer.state[parameter][key] = own
