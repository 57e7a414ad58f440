"""Pair a file's weights with a model's, by name and shape. No values are read."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.renames import Rename, find_moved_layers, find_rename
from trainvet.conventions.frameworks.pytorch import COMPILED_MODULE, PARALLEL_MODULE
from trainvet.core.errors import UsageError
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Fields, Path
from trainvet.setups.groups import Shape, shape_of
from trainvet.setups.wrappers import name_unwrapper

EXTRA_STATE = "_extra_state"  # ends the key of what a module's get_extra_state gives
_MAX_CANDIDATES = 32
_TORCH_WRAPPERS = {PARALLEL_MODULE, COMPILED_MODULE}


class LiveEntry(NamedTuple):
    """An entry of the model's state dict."""

    key: str  # as the model has it, wrappers included
    value: Any
    shape: Shape | None  # None where any would do: a lazy parameter, or extra state
    identity: Hashable  # equal for tied weights


def _live_entries(model: nn.Module, unwrap: bool) -> dict[str, LiveEntry]:
    plain = name_unwrapper(model) if unwrap else str
    live = {}
    for key, value in model.state_dict(keep_vars=True).items():
        shape = shape_of(value)
        identity: Hashable = id(value) if isinstance(value, torch.Tensor) else key
        if shape and type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided:
            # Also tied by `a.data = b.data`. Meta and empty tensors have no address.
            identity = (value.data_ptr() or id(value), shape, value.stride())
        live[plain(key)] = LiveEntry(key, value, shape, identity)
    return live


@dataclass(frozen=True, eq=False)
class WeightMatch:
    live: dict[str, LiveEntry]
    saved: dict[str, Any]  # the file's nodes, by name
    path: Path

    def saved_shape(self, name: str) -> Shape | None:
        return node.shape if isinstance(node := self.saved[name], Tensor) else None

    @cached_property
    def mismatched(self) -> dict[str, tuple[Shape, Shape]]:
        """The saved shape and the model's, for each key where they differ."""
        return {
            name: (saved, entry.shape)
            for name, entry in self.live.items()
            if name in self.saved and entry.shape is not None
            if (saved := self.saved_shape(name) or ()) != entry.shape
            and (saved, entry.shape) != ((1,), ())  # torch takes one value for a scalar
        }

    @cached_property
    def matched(self) -> list[str]:
        return [name for name in self.live if name in self.saved and name not in self.mismatched]

    @cached_property
    def tied(self) -> list[str]:
        """The keys that the file lacks, but whose tensor it has under another key."""
        held = {entry.identity for name, entry in self.live.items() if name in self.saved}
        return [n for n, e in self.live.items() if n not in self.saved and e.identity in held]

    @cached_property
    def missing(self) -> list[str]:
        # torch fills in BatchNorm's counter for files from before it existed.
        means = (name for name in self.saved if name.endswith("running_mean"))
        filled = {*self.tied, *(n.replace("running_mean", "num_batches_tracked") for n in means)}
        return [name for name in self.live if name not in self.saved and name not in filled]

    @cached_property
    def unexpected(self) -> list[str]:
        return [name for name in self.saved if name not in self.live]

    @property
    def is_complete(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)

    @cached_property
    def values(self) -> tuple[int, int]:
        """How many of the model's values would load, and how many it has."""
        loaded = self._size(self.matched)
        return loaded, self._size([*self.matched, *self.missing, *self.mismatched])

    @property
    def fraction(self) -> float:
        loaded, total = self.values
        return loaded / total if total else float(self.is_complete)

    def _size(self, names: list[str]) -> int:
        entries = (self.live[name] for name in names)
        return sum({entry.identity: math.prod(entry.shape or ()) for entry in entries}.values())

    def renamed(self, names: dict[str, str]) -> Self:
        moved = {names[name]: node for name, node in self.saved.items() if name in names}
        return replace(self, saved={n: v for n, v in self.saved.items() if n not in names} | moved)

    @cached_property
    def prefix(self) -> Rename | None:
        """The change of prefix under which more would load, or None."""
        rename = find_rename(self.saved, self.live) if self.missing and self.unexpected else None
        if rename is None:
            return None
        still_missing = self.renamed(self.names_under(rename)).missing
        return rename if len(still_missing) < len(self.missing) else None

    def with_best_prefix(self) -> Self:
        return self.renamed(self.names_under(self.prefix)) if self.prefix else self

    def names_under(self, rename: Rename) -> dict[str, str]:
        """Map the file's names to the model's, for those that `rename` pairs."""
        own = {rename.common_name(name, is_a=False): name for name in self.live}
        common = {name: rename.common_name(name, is_a=True) for name in self.saved}
        return {name: own[shared] for name, shared in common.items() if shared in own}

    def without_wrappers(self) -> Self:
        """Strip the prefix that DataParallel, DistributedDataParallel or torch.compile saved."""
        rename = self.prefix
        if rename and not rename.add and set(rename.strip.split(".")[:-1]) <= _TORCH_WRAPPERS:
            return self.with_best_prefix()
        return self


def match_weights(checkpoint: Checkpoint, model: nn.Module, *, unwrap: bool = True) -> WeightMatch:
    """Match the file's set of weights that has the most of the model's names."""
    best, best_score = None, (-1, -1)
    for number, match in enumerate(_candidates(checkpoint, _live_entries(model, unwrap))):
        renamed = match.with_best_prefix()
        if (score := (len(renamed.matched), len(renamed.mismatched))) > best_score:
            best, best_score = match, score
        if renamed.is_complete or number == _MAX_CANDIDATES:
            break
    if best is None:
        hint = "`trainvet show` lists what it does hold."
        raise UsageError("it holds no model weights", hint)
    return best


def match_state_dict(node: Fields, path: Path, model: nn.Module) -> WeightMatch:
    live = _live_entries(model, unwrap=True)
    return WeightMatch(live, _saved_entries(node, live), path)


def saved_part(checkpoint: Checkpoint, key: str) -> Fields | None:
    part = checkpoint.root.get(key) if isinstance(checkpoint.root, Fields) else None
    return part if isinstance(part, Fields) else None


def save_format(checkpoint: Checkpoint) -> object:
    """Return the format's version if `training.save` wrote the file, or else None."""
    header = saved_part(checkpoint, "trainvet")
    return None if header is None else header.get("format")


def _saved_entries(node: Fields, live: dict[str, LiveEntry]) -> dict[str, Any]:
    """Return a state dict's entries, without an epoch or the like that was saved among them."""
    return {
        name: child
        for name, child in node.items()
        if isinstance(name, str)
        and (isinstance(child, Tensor) or name in live or name.endswith(EXTRA_STATE))
    }


def _candidates(checkpoint: Checkpoint, live: dict[str, LiveEntry]) -> Iterator[WeightMatch]:
    if save_format(checkpoint) and (own := saved_part(checkpoint, "model")) is not None:
        yield WeightMatch(live, _saved_entries(own, live), ("model",))
        return
    for weights in checkpoint.structure.weights:
        if weights.node.kind == "mapping":
            yield WeightMatch(live, _saved_entries(weights.node, live), weights.path)
        else:  # a whole module, with buffers that a state dict would leave out
            unsaved = weights.buffers - live.keys()
            tensors = {name: t for name, t in weights.tensors.items() if name not in unsaved}
            yield WeightMatch(live, tensors, weights.path)
    # A state dict with unusual keys is recognised by the model's own names.
    for path, node, _ in checkpoint.visits:
        if isinstance(node, Fields) and any(isinstance(n, Tensor) for n in node.nodes):
            entries = _saved_entries(node, live)
            if not path or any(name in live for name in entries):
                yield WeightMatch(live, entries, path)


@dataclass(frozen=True, slots=True)
class SuggestedRename:
    prefix: Rename
    layers: dict[str, str]  # from the file's name, after the change of prefix, to the model's
    code: str  # Python that changes `state`, given `model`
    result: WeightMatch

    def to_dict(self) -> dict[str, Any]:
        own = {"layers": self.layers, "loaded_fraction": self.result.fraction, "code": self.code}
        return self.prefix.to_dict() | own


def suggest_rename(match: WeightMatch) -> SuggestedRename | None:
    code: list[str] = []
    if prefix := match.prefix:
        code, match = _change_prefix(prefix, match)
    layers = {}
    if match.missing and match.unexpected:
        saved = {name: match.saved_shape(name) for name in match.saved}
        layers = find_moved_layers(saved, {name: entry.shape for name, entry in match.live.items()})
    if layers:
        parts = {name: name.rpartition(".") for name in match.saved}
        names = {name: f"{layers[a]}.{b}" for name, (a, _, b) in parts.items() if a in layers}
        match = match.renamed(names)
        code += [
            f"moved = {layers!r}",
            "state = {moved.get(a, a) + dot + b: v for k, v in state.items() "
            "for a, dot, b in [k.rpartition('.')]}",
        ]
    return SuggestedRename(prefix or Rename(), layers, "\n".join(code), match) if code else None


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
