"""Unwrap DataParallel, DistributedDataParallel, Fabric's and compiled modules, at any depth."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from trainvet.conventions.frameworks.pytorch import COMPILED_MODULE, PARALLEL_MODULE
from trainvet.core.errors import UsageError

_FABRIC_MODULE = "_forward_module"
_WRAPPED_PART = re.compile(rf"\.(?:{PARALLEL_MODULE}|{COMPILED_MODULE}|{_FABRIC_MODULE})(?![^.])")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _wrapped_name(module: nn.Module) -> str | None:
    """Return the name under which a wrapper holds the real module, or None."""
    if isinstance(module, _PARALLEL):
        return PARALLEL_MODULE
    if _FABRIC_MODULE in module._modules and "_original_module" in module._modules:
        return _FABRIC_MODULE
    return COMPILED_MODULE if COMPILED_MODULE in module._modules else None


def unwrap(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        message = f"the model must be a torch.nn.Module, and is of type {type(model).__name__}"
        raise UsageError(message)
    while name := _wrapped_name(model):
        model = model.get_submodule(name)
    return model


def name_unwrapper(model: nn.Module) -> Callable[[str], str]:
    """Return a function that removes the wrappers' parts from a name within `model`."""
    hidden = set(_wrapped_paths(model, "."))

    def unless_hidden(part: re.Match[str]) -> str:
        return "" if part.string[: part.end()] in hidden else part[0]

    def plain(name: str) -> str:
        return _WRAPPED_PART.sub(unless_hidden, f".{name}")[1:]

    return plain if hidden else str


def _wrapped_paths(module: nn.Module, prefix: str) -> Iterator[str]:
    if name := _wrapped_name(module):
        yield prefix + name
    for name, child in module._modules.items():
        if child is not None and child._modules:
            yield from _wrapped_paths(child, f"{prefix}{name}.")


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by their names without wrappers, tied ones once."""
    model = unwrap(model)
    plain = name_unwrapper(model)
    return {plain(name): parameter for name, parameter in model.named_parameters()}


def layer_named(model: nn.Module, name: str) -> nn.Module | None:
    """Like `get_submodule`, which a scripted module refuses. Return None if there is none."""
    layer: Any = model
    for part in filter(None, name.split(".")):
        if layer is None or part not in layer._modules:
            return None
        layer = layer._modules[part]
    return layer if isinstance(layer, nn.Module) else None


def has_batch_norm(model: nn.Module) -> bool:
    """SyncBatchNorm does not count, since it takes its statistics from all ranks."""
    norms = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return any(not isinstance(norm, nn.SyncBatchNorm) for norm in norms)
