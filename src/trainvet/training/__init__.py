"""Functions for your own training loop, which return ordinary torch objects.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainvet.core import validation

if TYPE_CHECKING:
    from trainvet.training.loaders import Loaders, make_loaders
    from trainvet.training.optimizers import count_parameters, make_optimizer, param_groups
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

# Imported on first use, so that this package can be imported where torch is not installed.
_MODULES = ("optimizers", "schedules", "loaders", "saving", "weights", "resuming")

if not TYPE_CHECKING:  # or a type checker would accept any attribute

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'trainvet.training' has no attribute {name!r}")
        validation.require_torch("trainvet.training")
        modules = (importlib.import_module(f"{__name__}.{module}") for module in _MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return list(__all__)
