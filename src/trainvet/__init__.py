"""What is in this batch or checkpoint, and is it valid? Files are read without torch.

The names in `__all__`, `trainvet.training` and `trainvet.events` are public. The rest is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # at run time, a name is imported on first use, which keeps start-up short
    from trainvet.commands.audit.run import AuditResult, audit
    from trainvet.commands.check.run import CheckResult, check
    from trainvet.commands.compare.run import CompareResult, compare
    from trainvet.commands.diff.run import DiffResult, diff
    from trainvet.commands.dryload.run import DryloadResult, dryload
    from trainvet.commands.extract.run import ExtractResult, extract
    from trainvet.commands.info.run import InfoResult, info
    from trainvet.commands.plan.run import PlanResult, plan
    from trainvet.commands.replay.run import ReplayResult, replay
    from trainvet.commands.scan.run import ScanResult, scan
    from trainvet.commands.show.run import ShowResult, show
    from trainvet.commands.trace.run import TraceResult, trace
    from trainvet.commands.view.run import ViewResult, view
    from trainvet.commands.watch.run import WatchResult, watch
    from trainvet.contents.load import load
    from trainvet.core.errors import TrainvetError
    from trainvet.core.tensor import Tensor
    from trainvet.findings import Finding

# A row for each folder of trainvet/commands, in the order of --help. The command line follows.
__all__ = [  # noqa: RUF022
    "check", "CheckResult",
    "trace", "TraceResult",
    "audit", "AuditResult",
    "view", "ViewResult",
    "plan", "PlanResult",
    "dryload", "DryloadResult",
    "watch", "WatchResult",
    "replay", "ReplayResult",
    "compare", "CompareResult",
    "info", "InfoResult",
    "diff", "DiffResult",
    "show", "ShowResult",
    "scan", "ScanResult",
    "extract", "ExtractResult",
    "Finding", "Tensor", "TrainvetError", "load",
]  # fmt: skip
__version__ = "0.1.0"

_COMMANDS = tuple(name for name in __all__ if f"{name.title()}Result" in __all__)
_OTHER_MODULES = {
    "Finding": "findings.finding",
    "Tensor": "core.tensor",
    "TrainvetError": "core.errors",
    "load": "contents.load",
}

if not TYPE_CHECKING:  # or a type checker would accept any attribute

    def __getattr__(name: str) -> Any:
        if name in ("training", "events"):
            return importlib.import_module(f"trainvet.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'trainvet' has no attribute {name!r}")
        module = _OTHER_MODULES.get(name) or f"commands.{name.removesuffix('Result').lower()}.run"
        return getattr(importlib.import_module(f"trainvet.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
