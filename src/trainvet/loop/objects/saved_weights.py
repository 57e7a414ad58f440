"""Which of the script's models a checkpoint holds, and whether their weights would load back."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.conventions.name_words import vocabulary, word_set
from trainvet.core.errors import UsageError
from trainvet.core.tree import Path
from trainvet.loop.ranks.parallelism import sharded_by
from trainvet.loop.recording.recorder import Recorder
from trainvet.setups.checkpoint_match import CheckpointMatch
from trainvet.setups.setup import Setup
from trainvet.setups.weight_match import WeightMatch
from trainvet.setups.wrappers import layer_named

_MAX_MODELS = 8
# In the name of a file that has a tensor for each parameter, and needs no buffers.
_PER_PARAMETER = vocabulary("ema shadow grad grads gradients fisher mask masks")


class SavedModel(NamedTuple):
    name: str  # the script's, or such as "model.encoder" for a part
    match: CheckpointMatch
    # The keys differ only in that the script saved a wrapper of the model, a part of it, or some
    # of its layers. They load back into what saved them.
    are_keys_explained: bool
    left_out: list[str]  # the keys of the layers that the script has filtered out
    wrapper_prefix: str  # such as "module.", which DistributedDataParallel adds


def start_of_last_training(recorder: Recorder) -> int:
    """Return the first step of the newest optimizer. What is idle since was of an earlier fold."""
    firsts = {id(update.optimizer): update.step for update in reversed(recorder.updates)}
    return max(firsts.values(), default=0)


def has_sharded_model(recorder: Recorder) -> bool:
    """Whether asking for a state dict could start a collective. Under FSDP2 it does not."""
    parts = recorder.parts
    return sharded_by(parts.called.values(), parts.parameters) in ("FSDP", "DeepSpeed")


def saved_models(checkpoint: Checkpoint, recorder: Recorder) -> list[SavedModel]:
    """Return the model that fits each set of weights best. A GAN's file has several."""
    best: dict[Path, CheckpointMatch] = {}
    for setup in _setups(recorder):
        try:
            match = CheckpointMatch(checkpoint, setup, has_lost_weights=False)
        except UsageError:  # it holds no weights
            return []
        rival = best.get(match.weights.path)
        if _fit(match) > (_fit(rival) if rival else (0.5, 0)):
            best[match.weights.path] = match
    return [_described(match, recorder) for match in best.values()]


def _setups(recorder: Recorder) -> Iterator[Setup]:
    """Yield one for each model, those in training first, since an EMA copy fits as well."""
    parts = recorder.parts
    trained = {id(setup.model): setup for setup in reversed(parts.setups())}
    start = start_of_last_training(recorder)
    models = sorted(parts.models, key=lambda model: not recorder.is_updated(model, start))
    for model in models[:_MAX_MODELS]:
        # Among several optimizers, nothing says for sure which one a saved state is of.
        is_only = id(model) in trained and len(parts.optimizers) == 1
        # The live scheduler has moved on since the save, and is of the saved kind anyway.
        yield replace(trained[id(model)], scheduler=None) if is_only else Setup(model)


def _fit(match: CheckpointMatch) -> tuple[float, float]:
    """Return the share of the keys that match, of whichever side has fewer, and of the model."""
    weights = match.weights.with_best_prefix()
    found = len(weights.matched) + len(weights.ungathered)
    of_model = found / max(len(weights.live), 1)
    return max(found / max(len(weights.saved), 1), of_model), of_model


def _described(match: CheckpointMatch, recorder: Recorder) -> SavedModel:
    weights, prefix = match.weights.with_best_prefix(), match.weights.prefix
    strip, add = (prefix.strip, prefix.add) if prefix else ("", "")
    lost = [name for name in weights.missing if name.startswith(add)]
    # Nobody means to save half of a trained layer, or to resume without a trained layer.
    saved_layers = {name.rpartition(".")[0] for name in weights.matched}
    is_for_resume = bool(match.checkpoint.structure.optimizers)
    needed = (name for name in lost if is_for_resume or name.rpartition(".")[0] in saved_layers)
    is_any_lost = any(_is_trained(name, weights, match.loader.model, recorder) for name in needed)
    file = os.path.basename(match.checkpoint.document.file or "")
    is_any_lost &= _PER_PARAMETER.isdisjoint(word_set(file))
    are_explained = not (is_any_lost or (weights.unexpected and not strip))
    is_wrapped = match.weights.without_wrappers() is not match.weights
    name = f"{recorder.parts.name_of(match.setup.model)}.{add if weights.missing else ''}"
    return SavedModel(name.rstrip("."), match, are_explained, lost, strip if is_wrapped else "")


def _is_trained(name: str, weights: WeightMatch, model: nn.Module, recorder: Recorder) -> bool:
    """Whether this parameter has had a gradient or, for a buffer, whether its layer has."""
    entry, ever = weights.live[name], recorder.gradients.ever
    if isinstance(entry.value, nn.Parameter):
        return id(entry.value) in ever
    layer = layer_named(model, entry.key.rpartition(".")[0])
    return layer is not None and any(id(p) in ever for p in layer.parameters(recurse=False))
