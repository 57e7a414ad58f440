"""What `compare --deep` adds by reading each checkpoint's tensors."""

from __future__ import annotations

import math

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.ranking import Row
from trainvet.contents.show import examine
from trainvet.core.findings import Finding, Ignore, Skipped
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path
from trainvet.stats.differences import differences
from trainvet.stats.distance import Difference, Tolerance
from trainvet.stats.executor import Progress


class Deep:
    """Takes a run's checkpoints in training order."""

    def __init__(self, rules: Ignore) -> None:
        self._rules = rules
        self._previous: dict[str, Tensor] = {}
        self.first_bad: tuple[str, Path] | None = None
        self.skipped: dict[Skipped, None] = {}

    def add(self, row: Row, checkpoint: Checkpoint, progress: Progress | None) -> list[Finding]:
        """Fills in the row, and gives the findings that need the tensors' values."""
        shown = examine(checkpoint.document, None, True, Ignore(()), progress)
        self.skipped |= dict.fromkeys(shown.skipped)
        models = checkpoint.anatomy.models
        paths = {repr(model.paths[name]) for model in models for name in model.parameters()}
        findings = [f for f in shown.findings if f.severity == "error" or f.code == "dead-moments"]
        findings.sort(key=lambda finding: repr(finding.path) not in paths)  # the weights first
        errors = [f for f in self._rules.apply(findings)[0] if f.severity == "error"]
        faults = [finding.path or () for finding in errors if finding.code in ("nan", "inf")]
        row.non_finite = len(set(map(repr, faults)))
        row.error = row.error or next(
            (f.text for f in errors if f.code not in ("nan", "inf")), None
        )
        if faults and self.first_bad is None:
            self.first_bad = (row.file, faults[0])

        summaries = [t.measured.summary for t in shown.tensors if repr(t.path) in paths]
        if summaries and None not in summaries:
            norms = [summary.norm for summary in summaries if summary]
            row.weight_norm = math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
        parameters = {
            f"{number}:{name}": tensor
            for number, model in enumerate(models)
            for name, tensor in model.parameters().items()
        }
        if parameters and row.error is None:
            is_spoilt = bool(self._previous) and not math.isfinite(row.weight_norm or 0)
            row.change = math.nan if is_spoilt else _change(self._previous, parameters)
            self._previous = parameters
        return findings


def _change(before: dict[str, Tensor], after: dict[str, Tensor]) -> float | None:
    """|after - before| / |before|, over the parameters that both have."""
    pairs = [
        (before[name], t)
        for name, t in after.items()
        if name in before and before[name].shape == t.shape
    ]
    total = Difference()
    for difference in differences(pairs, Tolerance()):
        total.add(difference)
    return None if total.failure else math.nan if total.non_finite else total.rel_l2
