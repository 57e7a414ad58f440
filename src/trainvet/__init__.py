"""What is in this batch or checkpoint, and is it sound? Files are read without torch.

The names in `__all__` are the public interface. Every submodule is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainvet.checkpoints.compare import CompareResult, compare
    from trainvet.checkpoints.diff import DiffResult, diff
    from trainvet.checkpoints.info import InfoResult, info
    from trainvet.contents.load import load
    from trainvet.contents.show import ShowResult, show
    from trainvet.core.errors import TrainvetError
    from trainvet.core.findings import Finding
    from trainvet.core.tensor import Tensor

__version__ = "0.1.0"
__all__ = [
    "CompareResult",
    "DiffResult",
    "Finding",
    "InfoResult",
    "ShowResult",
    "Tensor",
    "TrainvetError",
    "compare",
    "diff",
    "info",
    "load",
    "show",
]

# Imported on first use, so that each command pays only for itself at start-up.
_HOMES = {
    "CompareResult": "checkpoints.compare",
    "DiffResult": "checkpoints.diff",
    "Finding": "core.findings",
    "InfoResult": "checkpoints.info",
    "ShowResult": "contents.show",
    "Tensor": "core.tensor",
    "TrainvetError": "core.errors",
    "compare": "checkpoints.compare",
    "diff": "checkpoints.diff",
    "info": "checkpoints.info",
    "load": "contents.load",
    "show": "contents.show",
}

if not TYPE_CHECKING:  # or a type checker would accept any attribute

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'trainvet' has no attribute {name!r}")
        return getattr(importlib.import_module(f"trainvet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
