"""Which parameters a run shows to be rightly outside the optimizers, or outside the models."""

from collections.abc import Iterator

from torch import Tensor, nn

from trainvet.conventions.name_words import vocabulary, word_set
from trainvet.loop.frames import Site
from trainvet.loop.observers.stray_layers import StrayCall, StrayLayers
from trainvet.loop.observers.updates.movement import Movement
from trainvet.loop.observers.validation import Validation
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.recording.trained_models import joined
from trainvet.loop.tensors import sample_of
from trainvet.setups.groups import shape_of
from trainvet.setups.unregistered import find_unregistered

# In the name of a network that only gives a target or a loss, although it was not frozen.
_FIXED_WORDS = vocabulary("teacher target ema ref reference frozen fixed vgg perceptual lpips")
_MIN_SIMILARITY = 0.7


def joint_model(recorder: Recorder) -> nn.Module:
    """Return the script's model, or a module that holds all of them under the script's names."""
    parts = recorder.parts
    # Layers in a plain list are called like models of their own.
    hidden = set(map(id, _unregistered(parts.models))) - parts.optimized
    models = [model for model in parts.models if hidden.isdisjoint(map(id, model.parameters()))]
    return joined(models, parts)


def excused_parameters(recorder: Recorder, model: nn.Module) -> frozenset[int]:
    """Return the ids of those that `not-optimized`, `stale-parameter` and the like should spare."""
    optimized, ever = recorder.parts.optimized, recorder.gradients.ever
    movement = recorder.observer(Movement)
    moved = {key for key, entry in movement.moved.items() if entry.share} if movement else set()
    registered, unregistered = set(map(id, model.parameters())), _unregistered([model])
    fixed = {id(p) for module in _fixed_modules(recorder, model) for p in module.parameters(False)}
    unused = {key for key in (*registered, *map(id, unregistered)) if key not in ever}
    # Under master weights or an update by hand, small steps may be lost to rounding.
    outside_of = ({*map(id, m.parameters())} - optimized for m in recorder.parts.models)
    moving = {key for keys in outside_of if keys & moved for key in keys}
    excused = unused | (registered & (moving | fixed))
    # What only an optimizer holds may be a master copy, or belong to a model that starts later.
    # It is stale only if it has no gradient, while a layer that has one is left out.
    is_any_left_out = bool(registered - excused - optimized)
    outside = optimized - registered - set(map(id, unregistered))
    return frozenset(excused | {key for key in outside if key in ever or not is_any_left_out})


def untrained_strays(recorder: Recorder) -> list[list[StrayCall]]:
    """Return the calls of layers that only the run shows to be unregistered, line by line."""
    strays, models = recorder.observer(StrayLayers), recorder.parts.models
    known = {*map(id, (*recorder.parts.parameters, *_unregistered(models)))}
    layers = [layer for model in models for layer in model.modules()]
    by_line: dict[Site, list[StrayCall]] = {}
    for call in strays.calls if strays else ():
        learning = {id(p) for p in call.layer.parameters()} & recorder.gradients.ever.keys()
        # Meta-learning copies the model for each task.
        if learning - known and not any(_is_copy(call.layer, layer) for layer in layers):
            by_line.setdefault(Site(call.site.file, call.site.line), []).append(call)
    return list(by_line.values())


def _unregistered(models: list[nn.Module]) -> list[Tensor]:
    return [p for model in models for found in find_unregistered(model) for p in found.parameters]


def _fixed_modules(recorder: Recorder, model: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers that the script does not mean to train, although gradients reach them."""
    optimized, models = recorder.parts.optimized, recorder.parts.models
    trained = [other for other in models if not optimized.isdisjoint(map(id, other.parameters()))]
    validation = recorder.observer(Validation)
    calls = [call for call in validation.calls if call.has_grad] if validation else []
    # The modes at the end may be those of a last validation.
    in_eval = {c.module for c in calls} - {c.module for c in calls if c.is_in_train_mode}
    in_eval |= {c for m in model.modules() if m.training for c in m.children() if not c.training}
    for name, module in model.named_modules():
        words = word_set(name.rpartition(".")[2]) | word_set(type(module).__name__)
        is_target = module in models and any(_is_copy(module, other) for other in trained)
        is_meant = module in in_eval or is_target or not words.isdisjoint(_FIXED_WORDS)
        if is_meant and optimized.isdisjoint(map(id, module.parameters())):
            yield from module.modules()


def _is_copy(model: nn.Module, other: nn.Module) -> bool:
    """Whether it has the other's layers, with about the same weights."""
    own, others = list(model.parameters()), list(other.parameters())
    if not own or list(map(shape_of, own)) != list(map(shape_of, others)):
        return False
    a, b = (sample_of(max(side, key=Tensor.numel)).float().cpu() for side in (own, others))
    return bool(nn.functional.cosine_similarity(a, b, dim=0) > _MIN_SIMILARITY)
