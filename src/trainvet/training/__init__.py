"""Plain functions for your own training loop, which give ordinary torch objects.

The names in `__all__` are the public interface. Every submodule is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from trainvet.core import validation

if TYPE_CHECKING:
    from trainvet.training.groups import count_parameters, param_groups
    from trainvet.training.loaders import Loaders, make_loaders
    from trainvet.training.optimizers import make_optimizer
    from trainvet.training.resuming import Resumed, resume
    from trainvet.training.saving import save
    from trainvet.training.schedules import make_schedule
    from trainvet.training.weights import LoadedWeights, load_model, load_weights

__all__ = [
    "LoadedWeights",
    "Loaders",
    "Resumed",
    "count_parameters",
    "load_model",
    "load_weights",
    "make_loaders",
    "make_optimizer",
    "make_schedule",
    "param_groups",
    "resume",
    "save",
]

# Imported on first use, so that `plan` and `dryload` can be named where torch is not installed.
_HOMES = {
    "LoadedWeights": "weights",
    "Loaders": "loaders",
    "Resumed": "resuming",
    "count_parameters": "groups",
    "load_model": "weights",
    "load_weights": "weights",
    "make_loaders": "loaders",
    "make_optimizer": "optimizers",
    "make_schedule": "schedules",
    "param_groups": "groups",
    "resume": "resuming",
    "save": "saving",
}

if not TYPE_CHECKING:  # or a type checker would accept any attribute

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'trainvet.training' has no attribute {name!r}")
        validation.require_torch("trainvet.training")
        return getattr(importlib.import_module(f"trainvet.training.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
