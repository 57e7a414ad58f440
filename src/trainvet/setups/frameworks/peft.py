"""PEFT, and other LoRA code: a file holds the adapter alone, and not the name that it had."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.findings import Skipped
from trainvet.setups.frameworks.framework import Framework
from trainvet.setups.groups import Shape, shape_of
from trainvet.setups.model_copy import StayOnMeta, copy_on_meta
from trainvet.setups.setup import Setup
from trainvet.setups.side_effects import without_side_effects
from trainvet.setups.weight_loader import WeightLoader, config_beside, folder_of
from trainvet.setups.weight_match import LiveEntry, WeightMatch, live_entries
from trainvet.setups.wrappers import layer_named, unwrap
from trainvet.user_code.tracebacks import user_errors

PREFIX = "base_model.model."
_PREFIXES = (PREFIX, "base_model.")  # the second is that of prompt learning
# Where PEFT's wrappers hold the layer that they replace.
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save)\b")
_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern")
_PROMPT = "prompt_embeddings"
_METHODS = "lora|ia3|hada|lokr|vera|vblora"  # others are known by their config, or by PEFT itself
# The adapted layer, the adapter's tensor in it, and the rest. A prompt has no layer.
_ADAPTER_KEY = re.compile(rf"(?:(.*?)\.)?((?:{_METHODS})_\w+|{_PROMPT})(\..*)?")
_ADAPTER_WORD = re.compile(f"{_METHODS}|{_PROMPT}")


def _adapter_key(name: str) -> re.Match[str] | None:
    # The search is several times faster than the match, and most names end with it.
    return _ADAPTER_WORD.search(name) and _ADAPTER_KEY.fullmatch(name)


class AdapterLoader(WeightLoader):
    """The base model's weights come from elsewhere, and load too if the file has them."""

    follows_moved_layers = False
    is_for_adapter = True
    accepts_tied = True
    assumptions: tuple[str, ...] = (
        "The base model has the weights that the adapter was trained on.",
    )
    missing_hint = "Give the adapter the target_modules and modules_to_save that it was saved with."
    unexpected_hint = f"PEFT drops them. {missing_hint}"
    shape_hint = (
        "PEFT refuses these. Give the adapter the saved rank, as PeftModel.from_pretrained does, "
        "and the base model the width, vocabulary and number of labels that it had in training."
    )

    def __init__(self, model: nn.Module, name: str, adapter: dict[str, LiveEntry]) -> None:
        super().__init__(model, unwraps=True)
        self.name, self.adapter = name, adapter

    def entries(self, unwrapped: dict[str, LiveEntry]) -> dict[str, LiveEntry]:
        return self.adapter

    @cached_property
    def _whole(self) -> dict[str, LiveEntry]:
        return live_entries(self.model, unwrap=True)

    def load(self, match: WeightMatch) -> WeightMatch:
        whole = self._whole
        names = {name: name for name in whole} | {e.key: n for n, e in self.adapter.items()}
        names |= {name: name for name in self.adapter}
        if not any(name.startswith(PREFIX) for name in whole):  # as after `add_adapter`
            names |= {p + name: own for name, own in names.items() for p in _PREFIXES}
        spellings = ((name, (name, _WRAPPED.sub("", name))) for name in match.saved)
        match = match.renamed(
            {name: names[own] for name, both in spellings for own in both[::-1] if own in names}
        )
        of_base = {name: whole[name] for name in match.saved if name in whole}
        return replace(match, live=of_base | self.adapter)


class NewAdapterLoader(AdapterLoader):
    """For a model that has no adapter yet: it gets the layers that the file's config names."""

    missing_hint = "Build the base model as it was in training: the same class, depth and width."
    unexpected_hint = f"PEFT drops them. {missing_hint}"

    def __init__(self, model: nn.Module, found: WeightMatch, config: dict[str, Any]) -> None:
        model = unwrap(model)
        saved: dict[str, dict[str, Shape | None]] = {}  # the tensors of each adapted layer
        for name in found.saved:
            if place := _place_in(model, name):
                saved.setdefault(place[0], {})[place[1]] = found.saved_shape(name)
        adapter = {}
        for layer, tensors in _adapted_layers(model, saved, config).items():
            module = layer_named(model, _WRAPPED.sub("", layer))
            for tensor, shape in tensors.items():
                name = f"{PREFIX}{layer}.{tensor}" if layer else tensor
                adapter[name] = LiveEntry(name, None, _lora_shape(module, tensor, shape), name)
        super().__init__(model, "PeftModel.from_pretrained", adapter)
        if not config:
            self.assumptions += ("The adapter's config, which was not read, fits its weights.",)

    def load(self, match: WeightMatch) -> WeightMatch:
        loaded = super().load(match)
        if all(entry.shape is not None for entry in self.adapter.values()):
            return loaded
        reason = "the target has no adapter, and only LoRA's on linear layers follow from the model"
        return replace(loaded, skipped=(Skipped("some of the adapter's shapes", reason),))


def _place_in(model: nn.Module, name: str) -> tuple[str, str] | None:
    """Split an adapter's key into layer and tensor. What the layers share has no layer."""
    if name == _PROMPT or re.fullmatch(r"base_model\.(?!model\.)(\w+|\w+_\w+\.[0-9]+)", name):
        return "", name
    name = name.removeprefix(PREFIX)
    if parts := _adapter_key(name):
        return (parts[1], parts[2] + (parts[3] or "")) if parts[1] else None
    # The tensor of any other method is known by being new to a layer that has no layers in it.
    for dot in re.finditer(r"\.", name):
        layer, tensor = layer_named(model, name[: dot.start()]), name[dot.end() :]
        if layer is not None and not layer._modules:
            is_new = "_" in tensor and not hasattr(layer, _WRAPPED.sub("", f".{tensor}")[1:])
            return (name[: dot.start()], tensor) if is_new else None
    return None


def _adapted_layers(
    model: nn.Module, saved: dict[str, dict[str, Shape | None]], config: dict[str, Any]
) -> dict[str, dict[str, Shape | None]]:
    places = {name: layer_named(model, _WRAPPED.sub("", name)) for name in saved}
    layers = {name: saved[name] for name, layer in places.items() if layer is not None}
    targets = config.get("target_modules")
    is_partial = config.get("layers_to_transform") is not None or config.get("exclude_modules")
    if not isinstance(targets, list) or is_partial:
        targets = [] if layers else [name.rpartition(".")[2] for name in saved]
    by_last_name = {name.rpartition(".")[2]: tensors for name, tensors in saved.items()}
    ends = tuple(f".{target}" for target in targets)
    kept_whole = {*(config.get("modules_to_save") or ())}
    for name, _ in model.named_modules():
        tensors = by_last_name.get(name.rpartition(".")[2])
        if tensors and f".{name}".endswith(ends) and kept_whole.isdisjoint(name.split(".")):
            layers.setdefault(name, tensors)
    return layers


def _lora_shape(layer: Any, tensor: str, saved: Shape | None) -> Shape | None:
    """Return the shape that the layer needs at the saved rank, or None if that is not known."""
    sizes = (("in_features", "out_features"), ("nx", "nf"), ("num_embeddings", "embedding_dim"))
    names = next((pair for pair in sizes if hasattr(layer, pair[0])), None)
    if names is None or not saved:
        return None
    inputs, outputs = (getattr(layer, name) for name in names)
    shapes = dict.fromkeys(("lora_A", "lora_A.weight", "lora_embedding_A"), (saved[0], inputs))
    shapes |= dict.fromkeys(("lora_B", "lora_B.weight", "lora_embedding_B"), (outputs, saved[-1]))
    return shapes.get(tensor)


class WholeModelLoader(WeightLoader):
    """A file without an adapter. No rename gives it one, and the layers must not be guessed."""

    suggests_renames = False
    missing_hint = unexpected_hint = (
        "The file has no adapter. Load it into the base model, and add the adapter afterwards."
    )


class UnmergedLoader(WeightLoader):
    """A whole PEFT model's file. A rename would lose what the adapter has learnt."""

    suggests_renames = False
    missing_hint = unexpected_hint = (
        "The file is of a model with adapters. Give the model the same ones, with get_peft_model, "
        "or save the result of merge_and_unload()."
    )


def _peft_adapters(model: Any) -> dict[str, dict[str, LiveEntry]]:
    """Return what PEFT itself would save of each adapter."""
    copy, adapters = copy_on_meta(model), {}
    with user_errors("listing the model's adapters"), without_side_effects(), StayOnMeta():
        state = copy.state_dict(keep_vars=True)
        keys = {id(value): key for key, value in state.items()}
        for adapter in model.peft_config:
            saved = sys.modules["peft"].get_peft_model_state_dict(
                copy, dict(state), adapter, save_embedding_layers=False
            )
            adapters[adapter] = {
                name: LiveEntry(keys.get(id(value), name), value, shape_of(value), id(value))
                for name, value in saved.items()
            }
    return adapters


def _adapters_by_name(
    model: nn.Module, live: dict[str, LiveEntry]
) -> dict[str, dict[str, LiveEntry]]:
    """For a PEFT model inside another module, and for LoRA layers that are not PEFT's."""
    adapters: dict[str, dict[str, LiveEntry]] = {}
    for name, entry in live.items():
        if parts := _adapter_key(name):
            holder, adapter, rest = name[: parts.end(2)], "", parts[3] or ""
            if isinstance(layer_named(model, holder), nn.ModuleDict | nn.ParameterDict):
                adapter, dot, rest = rest[1:].partition(".")
                rest = dot + rest
            adapters.setdefault(adapter, {})[holder + rest] = entry._replace(key=name)
    return adapters


def adapter_loader(checkpoint: Checkpoint, found: WeightMatch, setup: Setup) -> WeightLoader | None:
    if found.is_complete:
        return None
    model = unwrap(setup.model)
    is_peft = "peft" in sys.modules and bool(getattr(model, "peft_config", None))
    adapters = _peft_adapters(model) if is_peft else _adapters_by_name(model, found.live)
    own = {name for entries in adapters.values() for name in entries if name not in found.live}
    held = {name for name in found.saved if name in own or _adapter_key(name)}
    config = config_beside(checkpoint, found.path, "adapter_config.json")
    if not held and config is None:
        is_bare = is_peft and not any(adapters.keys() & name.split(".") for name in found.saved)
        return WholeModelLoader(setup.model) if is_bare else None
    if _has_base_weights(found, held, has_config=config is not None):
        is_unmerged = not adapters and any(".base_layer." in name for name in found.saved)
        return UnmergedLoader(setup.model) if is_unmerged else None
    if not adapters:
        return NewAdapterLoader(model, found, config or {})
    # Each adapter but the default one is saved in a folder of its name.
    places = (*map(str, found.path[::-1]), os.path.basename(folder_of(checkpoint, found.path)))
    names = [name for name in places if name in adapters][:1] or list(adapters)
    label = "PEFT" if is_peft or "" not in adapters else "load_state_dict(strict=False)"
    loaders = {
        name: AdapterLoader(
            model, f"{label}, into {name!r}" if len(adapters) > 1 else label, adapters[name]
        )
        for name in sorted(names, key=lambda name: name != "default")
    }
    best = max(loaders, key=lambda name: loaders[name].load(found).fraction)
    if is_peft and config:
        loaders[best].assumptions += tuple(_other_scaling(model, best, config))
    return loaders[best]


def _other_scaling(model: Any, adapter: str, saved: dict[str, Any]) -> Iterator[str]:
    """Loading into an existing adapter takes the weights, and not the saved config."""
    for option in _SCALING:
        live = getattr(model.peft_config[adapter], option, None)
        if saved.get(option) not in (None, live) and live is not None:
            yield (
                f"The adapter is meant to be scaled differently: it was trained with {option}="
                f"{saved[option]!r}, and PEFT keeps the model's {live!r}."
            )


def _has_base_weights(found: WeightMatch, held: set[str], *, has_config: bool) -> bool:
    """An adapter's file may have biases and embeddings, but not most of the model's weights."""
    layers = {parts[1] for name in held if (parts := _adapter_key(name)) and parts[1]}
    names = ("weight", "base_layer.weight", "linear.weight")
    whole = [layer for layer in layers if any(f"{layer}.{n}" in found.saved for n in names)]
    saved, live = (
        sum(name.endswith("weight") and not _adapter_key(name) for name in side)
        for side in (found.saved.keys() - held, found.live)
    )
    is_adapter_of_small_model = has_config and layers and 2 * len(whole) <= len(layers)
    return 2 * saved > live and not is_adapter_of_small_model


FRAMEWORK = Framework(loader=adapter_loader)
