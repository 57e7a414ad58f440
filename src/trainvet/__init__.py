"""What is in this batch or checkpoint, and is it sound? Files are read without torch.

Public are the names in `__all__`, `trainvet.training` and `trainvet.events`. All else is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainvet.commands.audit.run import AuditResult, audit
    from trainvet.commands.compare.run import CompareResult, compare
    from trainvet.commands.diff.run import DiffResult, diff
    from trainvet.commands.dryload.run import DryloadResult, dryload
    from trainvet.commands.extract.run import ExtractResult, extract
    from trainvet.commands.info.run import InfoResult, info
    from trainvet.commands.plan.run import PlanResult, plan
    from trainvet.commands.scan.run import ScanResult, scan
    from trainvet.commands.show.run import ShowResult, show
    from trainvet.commands.trace.run import TraceResult, trace
    from trainvet.commands.view.run import ViewResult, view
    from trainvet.contents.load import load
    from trainvet.core.errors import TrainvetError
    from trainvet.core.tensor import Tensor
    from trainvet.findings.finding import Finding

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
    "AuditResult": "commands.audit.run",
    "CompareResult": "commands.compare.run",
    "DiffResult": "commands.diff.run",
    "DryloadResult": "commands.dryload.run",
    "ExtractResult": "commands.extract.run",
    "Finding": "findings.finding",
    "InfoResult": "commands.info.run",
    "PlanResult": "commands.plan.run",
    "ScanResult": "commands.scan.run",
    "ShowResult": "commands.show.run",
    "Tensor": "core.tensor",
    "TraceResult": "commands.trace.run",
    "TrainvetError": "core.errors",
    "ViewResult": "commands.view.run",
    "audit": "commands.audit.run",
    "compare": "commands.compare.run",
    "diff": "commands.diff.run",
    "dryload": "commands.dryload.run",
    "extract": "commands.extract.run",
    "info": "commands.info.run",
    "load": "contents.load",
    "plan": "commands.plan.run",
    "scan": "commands.scan.run",
    "show": "commands.show.run",
    "trace": "commands.trace.run",
    "view": "commands.view.run",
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
