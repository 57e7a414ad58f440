"""Suggest a change of a file's keys under which more would load, and none into the wrong layer."""

import re
from dataclasses import dataclass
from typing import Any

from trainvet.checkpoints.renames import Rename, find_moved_layers, is_renumbered
from trainvet.setups.weight_loader import WeightLoader
from trainvet.setups.weight_match import WeightMatch

# Ends of keys that name the same tensor: torch's two weight_norms, and TensorFlow's LayerNorm.
_SPELLINGS = (
    (r"(.*\.)?parametrizations\.(\w+)\.original0", r"\1\2_g"),
    (r"(.*\.)?parametrizations\.(\w+)\.original1", r"\1\2_v"),
    (r"(.*norm\w*\.)gamma", r"\1weight"),
    (r"(.*norm\w*\.)beta", r"\1bias"),
)
_SPELLING_ENDS = ("original0", "original1", "gamma", "beta")


@dataclass(frozen=True, slots=True)
class SuggestedRename:
    prefix: Rename
    layers: dict[str, str]  # from the file's name, after the change of prefix, to the model's
    keys: dict[str, str]  # likewise, for single tensors
    code: str  # Python that changes `state`, given `model`
    result: WeightMatch

    def to_dict(self) -> dict[str, Any]:
        own = {"layers": self.layers, "loaded_fraction": self.result.fraction, "code": self.code}
        return self.prefix.to_dict() | own


def suggest_rename(
    match: WeightMatch, loaded: WeightMatch, loader: WeightLoader
) -> SuggestedRename | None:
    """`match` has the file's own keys, and `loaded` is what `loader` makes of them."""
    is_needed = loaded.unexpected and set(loaded.missing) - loader.intended(loaded)
    if not (is_needed and loader.suggests_renames):
        return None
    code: list[str] = []
    prefix, layers = Rename(), {}
    if match.prefix:
        lines, renamed = _change_prefix(match.prefix, match)
        if len((result := loader.load(renamed)).missing) < len(loaded.missing):
            prefix, code, match, loaded = match.prefix, lines, renamed, result
    if keys := _respelled(match, loaded):
        match = match.renamed(keys)
        loaded = loader.load(match)
        code += [f"names = {keys!r}", "state = {names.get(k, k): v for k, v in state.items()}"]
    if loader.follows_moved_layers and loaded.missing and loaded.unexpected:
        layers = _moved_layers(match, loader)
    if layers:
        loaded = loader.load(_with_layers(match, layers))
        code += [
            f"moved = {layers!r}",
            "state = {moved.get(a, a) + dot + b: v for k, v in state.items() "
            "for a, dot, b in [k.rpartition('.')]}",
        ]
    return SuggestedRename(prefix, layers, keys, "\n".join(code), loaded) if code else None


def _respelled(match: WeightMatch, loaded: WeightMatch) -> dict[str, str]:
    missing = set(loaded.missing)
    return {
        name: new
        for name in loaded.unexpected
        if name.lower().endswith(_SPELLING_ENDS) and name in match.saved
        for pattern, template in _SPELLINGS
        if (found := re.fullmatch(pattern, name, re.IGNORECASE))
        if (new := found.expand(template)) in missing
    }


def _moved_layers(match: WeightMatch, loader: WeightLoader) -> dict[str, str]:
    saved = {name: match.saved_shape(name) for name in match.saved}
    layers = find_moved_layers(saved, {name: entry.shape for name, entry in match.live.items()})
    result = loader.load(_with_layers(match, layers)) if layers else match
    if result.missing or set(result.unexpected) - set(match.plain_values):
        # The models differ by more than names, so a layer of the same shape may be a new one.
        return {old: new for old, new in layers.items() if is_renumbered(old, new)}
    return layers


def _with_layers(match: WeightMatch, layers: dict[str, str]) -> WeightMatch:
    parts = {name: name.rpartition(".") for name in match.saved}
    return match.renamed({n: f"{layers[a]}.{b}" for n, (a, _, b) in parts.items() if a in layers})


def _change_prefix(prefix: Rename, match: WeightMatch) -> tuple[list[str], WeightMatch]:
    """Return the lines of Python that change the prefix, and the match after them."""

    def key_without(start: str) -> str:
        inner = "".join(f".replace({'.' + wrapper!r}, '.')" for wrapper in prefix.inner)
        return f"k.removeprefix({start!r}){inner}" if start else f"k{inner}"

    paired, stripped = match.names_under(prefix), key_without(prefix.strip)
    every = {name: prefix.add + prefix.common_name(name, is_a=True) for name in match.saved}
    if paired.items() <= every.items():
        key = f"{prefix.add!r} + {stripped}" if prefix.add else stripped
        return [f"state = {{{key}: v for k, v in state.items()}}"], match.renamed(every)
    return [  # only some of the model's names have the prefix or the wrapper
        f"own = {{{key_without(prefix.add)}: k for k in model.state_dict()}}",
        f"state = {{own.get({stripped}, k): v for k, v in state.items()}}",
    ], match.renamed(paired)
