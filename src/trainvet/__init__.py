"""What is in this batch or checkpoint, and is it sound? Files are read without torch.

Public are the names in `__all__`, `trainvet.training` and `trainvet.events`. All else is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainvet.checkpoints.compare import CompareResult, compare
    from trainvet.checkpoints.diff import DiffResult, diff
    from trainvet.checkpoints.info import InfoResult, info
    from trainvet.contents.extract import ExtractResult, extract
    from trainvet.contents.load import load
    from trainvet.contents.show import ShowResult, show
    from trainvet.core.errors import TrainvetError
    from trainvet.core.findings import Finding
    from trainvet.core.tensor import Tensor
    from trainvet.loaders.audit import AuditResult, audit
    from trainvet.loaders.trace import TraceResult, trace
    from trainvet.pictures.view import ViewResult, view
    from trainvet.scanning.scan import ScanResult, scan
    from trainvet.training.dryload import DryloadResult, dryload
    from trainvet.training.plan import PlanResult, plan

__version__ = "0.1.0"
__all__ = [
    "AuditResult",
    "CompareResult",
    "DiffResult",
    "DryloadResult",
    "ExtractResult",
    "Finding",
    "InfoResult",
    "PlanResult",
    "ScanResult",
    "ShowResult",
    "Tensor",
    "TraceResult",
    "TrainvetError",
    "ViewResult",
    "audit",
    "compare",
    "diff",
    "dryload",
    "extract",
    "info",
    "load",
    "plan",
    "scan",
    "show",
    "trace",
    "view",
]

# Imported on first use, so that each command pays only for itself at start-up.
_HOMES = {
    "AuditResult": "loaders.audit",
    "CompareResult": "checkpoints.compare",
    "DiffResult": "checkpoints.diff",
    "DryloadResult": "training.dryload",
    "ExtractResult": "contents.extract",
    "Finding": "core.findings",
    "InfoResult": "checkpoints.info",
    "PlanResult": "training.plan",
    "ScanResult": "scanning.scan",
    "ShowResult": "contents.show",
    "Tensor": "core.tensor",
    "TraceResult": "loaders.trace",
    "TrainvetError": "core.errors",
    "ViewResult": "pictures.view",
    "audit": "loaders.audit",
    "compare": "checkpoints.compare",
    "diff": "checkpoints.diff",
    "dryload": "training.dryload",
    "extract": "contents.extract",
    "info": "checkpoints.info",
    "load": "contents.load",
    "plan": "training.plan",
    "scan": "scanning.scan",
    "show": "contents.show",
    "trace": "loaders.trace",
    "view": "pictures.view",
}

if not TYPE_CHECKING:  # or a type checker would accept any attribute

    def __getattr__(name: str) -> Any:
        if name in ("training", "events"):
            return importlib.import_module(f"trainvet.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'trainvet' has no attribute {name!r}")
        return getattr(importlib.import_module(f"trainvet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
