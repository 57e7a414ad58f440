"""What the parts of an audit add to its report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from trainvet.core.tree import Path
from trainvet.findings.coverage import Skipped
from trainvet.findings.finding import Finding


@dataclass(slots=True)
class Outcomes:
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    first_batch_seconds: list[float] = field(default_factory=list)  # of each epoch
    random_fields: list[Path] | None = None  # None where it is not known
    stream_varies: bool = False
    twins: list[Any] = field(default_factory=list)  # some copies, each beside its like
    against: dict[str, int] = field(default_factory=dict)  # samples read from each other split

    def skip(self, reason: str, *checks: str) -> None:
        self.skipped += [Skipped(check, reason) for check in checks]
