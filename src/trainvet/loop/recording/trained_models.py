"""What one optimizer trains, where that is not just one of the script's models."""

from torch import nn

from trainvet.loop.recording.parts import Parts
from trainvet.setups.groups import shape_of
from trainvet.setups.setup import Setup


def trained_part(setup: Setup) -> nn.Module:
    """Return the innermost module that has all of the model's optimized parameters."""
    held = _held(setup).intersection(map(id, setup.model.parameters()))
    holders = [m for m in setup.model.modules() if held <= set(map(id, m.parameters()))]
    return holders[-1] if held else setup.model


def trained_models(setup: Setup, parts: Parts) -> list[nn.Module]:
    """Return the models that its optimizer trains, such as an encoder and a decoder."""
    part, held = trained_part(setup), _held(setup)
    own, whole = (list(map(shape_of, module.parameters())) for module in (part, setup.model))
    if len(own) > 2 and own * 2 == whole:  # a network, held together with its EMA copy
        return [part]
    trained = [m for m in parts.models if not held.isdisjoint(map(id, m.parameters()))]
    return trained or [setup.model]


def joined(models: list[nn.Module], parts: Parts) -> nn.Module:
    """Return the only model, or a module that holds all of them under the script's names."""
    if len(models) == 1:
        return models[0]
    joint = nn.Module()
    for number, model in enumerate(models):
        name = parts.name_of(model)  # which `add_module` would refuse if it has a dot
        joint._modules[f"{name}_{number}" if name in joint._modules else name] = model
    return joint


def _held(setup: Setup) -> set[int]:
    return {id(parameter) for group in setup.groups for parameter in group["params"]}
