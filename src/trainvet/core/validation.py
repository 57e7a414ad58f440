"""Checks of arguments, and that torch is installed."""

import importlib.util
import numbers
import os

from trainvet.core.errors import MissingPackageError, UsageError

INSTALL_TORCH = "Run it where your model runs, or: pip install torch"


class MissingTorchError(MissingPackageError, ModuleNotFoundError):
    """Also an ImportError, which is what code around an optional import catches."""


def require_torch(what: str) -> None:
    if importlib.util.find_spec("torch") is None:
        message = f"{what} needs torch, which is not installed"
        error = MissingTorchError(message, INSTALL_TORCH)
        error.name = "torch"
        raise error


def require_int(name: str, value: object, minimum: int) -> int:
    """Check an integer argument, and return it as a plain int even if it came from NumPy."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        message = f"{name} must be a whole number of at least {minimum}, and is {value!r}"
        raise UsageError(message)
    return int(value)


def require_path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a path, and is of type {type(value).__name__}")
    return os.fsdecode(value)
