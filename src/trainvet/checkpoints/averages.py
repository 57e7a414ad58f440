"""An exponential moving average of the weights, and how far it has come."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.models.folder import SummaryOf
from trainvet.conventions.checkpoint_structure import Weights
from trainvet.conventions.layer_names import NamePatterns
from trainvet.conventions.name_words import path_words
from trainvet.core.paths import key_text
from trainvet.core.tree import Fields, Node, Path
from trainvet.stats.small_values import number
from trainvet.stats.summary import Summary

_DECAY = r"(.*[_.])?(decay|beta|rate|momentum|alpha|mu|ema)"
# What timm, diffusers, torch_ema, ema_pytorch, LDM and ultralytics save when they warm it up.
_WARM_UP = r".*(warm_?up|inv_gamma|num_updates|optimization_step|initted|ramp).*|updates"
# Training from scratch hardly takes a norm's gains this far from 1 while an average is young.
_PRETRAINED_DISTANCE = 0.1


class Average(NamedTuple):
    weights: Weights
    decay: float
    updates: int

    @property
    def initial_share(self) -> float:
        return math.pow(self.decay, self.updates)

    def has_followed(self, model: Weights, summary_of: SummaryOf) -> bool | None:
        """Return whether it has come over half the model's way, as after an unrecorded warm-up.

        It is None if training began from pretrained weights, whose values are not known.
        """
        own, trained = (_summaries(weights, summary_of) for weights in (self.weights, model))
        if [(s.min, s.max) for _, s in own] == [(s.min, s.max) for _, s in trained]:
            return True
        distance = _distance_from_start(own)
        if not 2 * distance > _distance_from_start(trained) > 0:
            return False
        return True if distance < _PRETRAINED_DISTANCE else None


def _summaries(weights: Weights, summary_of: SummaryOf) -> list[tuple[tuple[int, ...], Summary]]:
    tensors = (t for name, t in weights.parameters.items() if not name.endswith("bias"))
    return [(t.shape, s) for t in tensors if (s := summary_of(t)) and s.finite > 1]


def _distance_from_start(summaries: list[tuple[tuple[int, ...], Summary]]) -> float:
    """Norms' gains start at 1, and PyTorch's other weights within ±1/√inputs."""
    gains = [math.hypot(s.mean - 1, s.std) for shape, s in summaries if len(shape) == 1]
    if gains := [distance for distance in gains if distance < 0.9]:  # others are no gains
        return sum(gains) / len(gains)
    bounded = ((max(-s.min, s.max), math.prod(shape[1:]) ** -0.5) for shape, s in summaries)
    return max((top - bound for top, bound in bounded if bound < top < 2 * bound), default=0)


def average_of(checkpoint: Checkpoint) -> Average | None:
    """Return the average, if the file states its decay and its age, and shows no warm-up."""
    averages = [w for w in checkpoint.structure.weights if "ema" in path_words(w.path)]
    if not averages:
        return None
    decays, updates = set(), checkpoint.step.value or _optimizer_step(checkpoint)
    for path, node in _settings(checkpoint):
        name = key_text(path[-1])[-200:]
        if re.fullmatch(_WARM_UP, name, re.I):
            if node not in (None, False) and number(node) != -1:  # LDM turns it off with -1
                return None
        elif name.endswith("n_averaged"):
            updates = number(node)
        elif re.fullmatch(_DECAY, name, re.I) and 0.9 <= (decay := number(node) or 0) < 1:
            decays.add(decay)
    if not (len(decays) == 1 and updates and 1 <= updates < math.inf):
        return None
    return Average(averages[0], decays.pop(), int(updates))


def _optimizer_step(checkpoint: Checkpoint) -> float | None:
    states = (state for o in checkpoint.structure.optimizers for _, state in o.states())
    return next((number(state.get("step")) for state in states), None)


def _settings(checkpoint: Checkpoint) -> Iterator[tuple[Path, Node]]:
    """Yield the entries that may set how the weights are averaged."""
    for parent, group, same_as in checkpoint.groups:
        if not isinstance(group, Fields) or same_as is not None:
            continue
        if parent and "ema" not in f"{parent}{group.names}".lower():  # far faster than by words
            continue
        names = set(NamePatterns(map(key_text, group.names)).where(_may_be_setting))
        for key, node in group.entries() if names else ():
            path = (*parent, key)
            if key_text(key) in names and ("ema" in path_words(path) or path == ("updates",)):
                yield path, node


def _may_be_setting(name: str) -> bool:
    return re.fullmatch(f"(?i){_DECAY}|{_WARM_UP}|.*n_averaged", name[-200:]) is not None
