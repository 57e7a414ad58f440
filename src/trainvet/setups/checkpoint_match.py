"""A checkpoint beside a set-up, and the rename under which more of its weights would load."""

from dataclasses import dataclass
from typing import Any

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.renames import Rename, find_moved_layers
from trainvet.setups.optimizer_match import OptimizerMatch, closest_optimizers
from trainvet.setups.setup import Setup
from trainvet.setups.weight_match import WeightMatch, match_weights, save_format


class CheckpointMatch:
    """`optimizer` is None unless both the checkpoint and the set-up have one."""

    def __init__(self, checkpoint: Checkpoint, setup: Setup) -> None:
        self.checkpoint, self.setup = checkpoint, setup
        # `resume` strips wrappers for our own files. load_state_dict does not.
        self.weights = match_weights(checkpoint, setup.model, unwrap=bool(save_format(checkpoint)))
        self.rename = _suggest_rename(self.weights)
        self.has_saved_optimizer = bool(closest_optimizers(checkpoint, setup))
        self.optimizer: OptimizerMatch | None = None
        if self.has_saved_optimizer and setup.optimizer is not None:
            unwrapped = match_weights(checkpoint, setup.model).with_best_prefix()
            self.optimizer = OptimizerMatch(checkpoint, setup, unwrapped)


@dataclass(frozen=True, slots=True)
class SuggestedRename:
    prefix: Rename
    layers: dict[str, str]  # from the file's name, after the change of prefix, to the model's
    code: str  # Python that changes `state`, given `model`
    result: WeightMatch

    def to_dict(self) -> dict[str, Any]:
        own = {"layers": self.layers, "loaded_fraction": self.result.fraction, "code": self.code}
        return self.prefix.to_dict() | own


def _suggest_rename(match: WeightMatch) -> SuggestedRename | None:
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
