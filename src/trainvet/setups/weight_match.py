"""Pair a file's weights with a model's, by name and shape. No values are read."""

import math
import re
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import filterfalse
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.renames import Rename, find_rename
from trainvet.conventions.frameworks.pytorch import COMPILED_MODULE, PARALLEL_MODULE
from trainvet.core.errors import UsageError
from trainvet.core.paths import key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Fields, Path, read_blob
from trainvet.findings import Skipped
from trainvet.setups.groups import Shape, shape_of
from trainvet.setups.wrappers import name_unwrapper
from trainvet.user_code.tracebacks import user_errors

EXTRA_STATE = "_extra_state"  # ends the key of what a module's get_extra_state gives
_FLAT_PARAMETER = re.compile(r"(.*\.)?_?flat_param(_[0-9]+)?")
_COUNTER = "num_batches_tracked"
_MAX_CANDIDATES = 32
_PLAIN_TENSORS = (torch.Tensor, nn.Parameter)
_TORCH_WRAPPERS = {PARALLEL_MODULE, COMPILED_MODULE}


class LiveEntry(NamedTuple):
    """An entry of the model's state dict."""

    key: str  # as the model has it, wrappers included
    value: Any
    shape: Shape | None  # None where any would do: a lazy parameter, or extra state
    identity: Hashable  # equal for tied weights


class Converted(NamedTuple):
    """Stands for a tensor that a loader makes from the file's."""

    shape: Shape | None


_SHAPED = (Tensor, Converted)


def live_entries(model: nn.Module, unwrap: bool) -> dict[str, LiveEntry]:
    plain = name_unwrapper(model) if unwrap else str
    shapes: dict[Shape | None, Shape | None] = {}  # equal ones are held once
    live = {}
    for key, value in state_dict_of(model).items():
        shape = shape_of(value)
        shape = shapes.setdefault(shape, shape)
        live[plain(key)] = LiveEntry(key, value, shape, _identity(key, value, shape))
    return live


def state_dict_of(model: nn.Module, *, with_versions: bool = False) -> dict[str, Any]:
    """torch's record of each layer's version is larger than the rest, so it is left out."""
    with user_errors("the model's state_dict()"):
        if not with_versions:
            # A hook may want that record, and an override may take no destination.
            with suppress(AttributeError, TypeError):
                return model.state_dict(destination=OrderedDict(), keep_vars=True)
        with suppress(TypeError):  # an override may take no arguments at all
            return model.state_dict(keep_vars=True)
        return model.state_dict()


def _identity(key: str, value: Any, shape: Shape | None) -> Hashable:
    is_dense = shape and type(value) in _PLAIN_TENSORS and value.layout is torch.strided
    # Also tied by `a.data = b.data`. Meta and empty tensors have no address.
    if is_dense and (address := value.data_ptr()):
        return address, shape, value.stride()
    return id(value) if isinstance(value, torch.Tensor) else key


@dataclass(frozen=True, eq=False)
class WeightMatch:
    live: dict[str, LiveEntry]
    saved: dict[str, Any]  # the file's nodes, by name
    path: Path
    # What was saved among the weights and is none, such as an epoch.
    plain_values: Mapping[str, Any] = field(default_factory=dict)
    skipped: tuple[Skipped, ...] = ()  # what a loader would do that could not be tried

    def saved_shape(self, name: str) -> Shape | None:
        return node.shape if isinstance(node := self.saved[name], _SHAPED) else None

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
    def ungathered(self) -> list[str]:
        """The keys that hold what ZeRO-3 or FSDP leave on one rank: nothing, or a flat piece."""
        return [
            name
            for name, (saved, live) in self.mismatched.items()
            if len(saved) == 1 and name.endswith(("weight", "bias"))
            if saved == (0,) or (sum(size > 1 for size in live) > 1 and saved[0] <= math.prod(live))
        ]

    @cached_property
    def uncopyable(self) -> list[str]:
        """The keys of the right shape that hold a number or a sparse tensor for a dense tensor."""

        def is_dense(node: Any) -> bool:
            if isinstance(node, Tensor):
                return not node.layout.startswith("sparse")
            return not isinstance(node, int | float)

        return [
            name
            for name, node in self.saved.items()
            if not is_dense(node) and name in self.live and name not in self.mismatched
            if getattr(self.live[name].value, "layout", None) == torch.strided
            if not name.endswith(EXTRA_STATE)
        ]

    @cached_property
    def flat_parameters(self) -> list[str]:
        """The keys under which FSDP has joined several weights."""
        return [
            name
            for name in self.unexpected
            if "flat_param" in name and _FLAT_PARAMETER.fullmatch(name)
        ]

    @cached_property
    def matched(self) -> list[str]:
        return [name for name in self.live if name in self.saved and name not in self.mismatched]

    @cached_property
    def tied(self) -> list[str]:
        """The keys that the file lacks, but whose tensor it has under another key."""
        if not self._unsaved:
            return []
        held = {entry.identity for name, entry in self.live.items() if name in self.saved}
        return [name for name in self._unsaved if self.live[name].identity in held]

    @cached_property
    def missing(self) -> list[str]:
        tied = set(self.tied)
        return [name for name in self._unsaved if name not in tied and not self._is_filled(name)]

    @cached_property
    def _unsaved(self) -> list[str]:
        return list(filterfalse(self.saved.__contains__, self.live))

    def _is_filled(self, name: str) -> bool:
        """torch fills in BatchNorm's counter for files from before it existed."""
        return name.endswith(_COUNTER) and name.replace(_COUNTER, "running_mean") in self.saved

    @cached_property
    def unexpected(self) -> list[str]:
        return list(filterfalse(self.live.__contains__, self.saved))

    @property
    def is_complete(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)

    @cached_property
    def values(self) -> tuple[int, int]:
        """How many of the model's values would load, and how many it has."""
        sizes = self._sizes(self.matched)
        loaded = sum(sizes.values())
        sizes.update(self._sizes([*self.missing, *self.mismatched]))
        return loaded, sum(sizes.values())

    @property
    def fraction(self) -> float:
        loaded, total = self.values
        return loaded / total if total else float(self.is_complete)

    def _sizes(self, names: list[str]) -> dict[Hashable, int]:
        sizes = {}
        for name in names:
            _, _, shape, identity = self.live[name]
            if shape is None and name in self.saved:  # a lazy parameter
                shape = self.saved_shape(name)
            sizes[identity] = math.prod(shape or ())
        return sizes

    def renamed(self, names: dict[str, str]) -> Self:
        moved = {names[name]: node for name, node in self.saved.items() if name in names}
        return replace(self, saved={n: v for n, v in self.saved.items() if n not in names} | moved)

    @cached_property
    def _best_prefix(self) -> tuple[Rename, Self] | None:
        rename = find_rename(self.saved, self.live) if self.missing and self.unexpected else None
        if rename is None:
            return None
        renamed = self.renamed(self.names_under(rename))
        return (rename, renamed) if len(renamed.missing) < len(self.missing) else None

    @property
    def prefix(self) -> Rename | None:
        """The change of prefix under which more would load, or None."""
        return self._best_prefix[0] if self._best_prefix else None

    def with_best_prefix(self) -> Self:
        return self._best_prefix[1] if self._best_prefix else self

    def names_under(self, rename: Rename) -> dict[str, str]:
        return paired_names(rename, self.saved, self.live)

    def without_wrappers(self) -> Self:
        """Strip the prefix that DataParallel, DistributedDataParallel or torch.compile saved."""
        rename = self.prefix
        if rename and not rename.add and set(rename.strip.split(".")[:-1]) <= _TORCH_WRAPPERS:
            return self.with_best_prefix()
        return self


def paired_names(rename: Rename, saved: Collection[str], live: Collection[str]) -> dict[str, str]:
    """Map the file's names to the model's, for those that `rename` pairs."""
    own = dict(zip(rename.common_names(live, is_a=False), live, strict=True))
    common = zip(saved, rename.common_names(saved, is_a=True), strict=True)
    return {name: own[shared] for name, shared in common if shared in own}


def match_weights(checkpoint: Checkpoint, model: nn.Module, *, unwrap: bool = True) -> WeightMatch:
    """Match the file's set of weights that has the most of the model's names."""
    best, best_score = None, (-1, -1)
    for number, match in enumerate(_candidates(checkpoint, live_entries(model, unwrap))):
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
    return _match(node, path, live_entries(model, unwrap=True))


def saved_part(checkpoint: Checkpoint, key: str) -> Fields | None:
    part = checkpoint.root.get(key) if isinstance(checkpoint.root, Fields) else None
    return part if isinstance(part, Fields) else None


def save_format(checkpoint: Checkpoint) -> object:
    """Return the format's version if `training.save` wrote the file, or else None."""
    header = saved_part(checkpoint, "trainvet")
    return None if header is None else header.get("format")


def _match(node: Fields, path: Path, live: dict[str, LiveEntry]) -> WeightMatch:
    saved, plain_values = {}, {}
    for key, child in node.entries():
        if isinstance(key, str) and isinstance(child, Tensor):
            saved[key] = child
        elif isinstance(key, str) and (key in live or key.endswith(EXTRA_STATE)):
            saved[key] = read_blob(child)
        else:
            plain_values[key if isinstance(key, str) else key_text(key)] = child
    return WeightMatch(live, saved, path, plain_values)


def _candidates(checkpoint: Checkpoint, live: dict[str, LiveEntry]) -> Iterator[WeightMatch]:
    if save_format(checkpoint) and (own := saved_part(checkpoint, "model")) is not None:
        yield _match(own, ("model",), live)
        return
    for weights in checkpoint.structure.weights:
        if weights.node.kind == "mapping":
            yield _match(weights.node, weights.path, live)
        else:  # a whole module, with buffers that a state dict would leave out
            unsaved = weights.buffers - live.keys()
            tensors = {name: t for name, t in weights.tensors.items() if name not in unsaved}
            yield WeightMatch(live, tensors, weights.path)
    tried = {
        id(weights.node)
        for weights in checkpoint.structure.weights
        if weights.node.kind == "mapping"
    }
    # A state dict with unusual keys is recognised by the model's own names.
    for path, node, _ in checkpoint.groups:
        if not isinstance(node, Fields) or id(node) in tried:
            continue
        is_named = not path or any(isinstance(name, str) and name in live for name in node.names)
        if is_named and any(isinstance(child, Tensor) for child in node.nodes):
            yield _match(node, path, live)
