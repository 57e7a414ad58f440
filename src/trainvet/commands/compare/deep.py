"""What `compare --deep` adds by reading each checkpoint's tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.checkpoints.ranking import Row
from trainvet.checks.files.damage import without_each_loss
from trainvet.commands.show.run import examine
from trainvet.conventions.checkpoint_structure import Weights
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Path
from trainvet.findings.coverage import Skipped
from trainvet.findings.finding import Finding
from trainvet.findings.ignore import Ignore
from trainvet.parallel.executor import Progress
from trainvet.stats.differences import differences
from trainvet.stats.distance import Difference, Tolerance
from trainvet.stats.summary import Summary

_MOST_BUILDS = 8


class Deep:
    """Takes a run's checkpoints in training order."""

    def __init__(self, rules: Ignore) -> None:
        self._rules = rules
        # The latest parameters of each build of model, for runs that save several networks.
        self._previous: dict[str, dict[str, Tensor]] = {}
        self.first_bad: tuple[str, Path] | None = None
        self.skipped: dict[Skipped, None] = {}

    def add(self, row: Row, checkpoint: Checkpoint, progress: Progress | None) -> list[Finding]:
        """Fills in the row, and gives the findings that need the tensors' values."""
        shown = examine(checkpoint.document, None, True, Ignore(()), progress)
        self.skipped |= dict.fromkeys(shown.skipped)
        models = checkpoint.structure.models
        paths = {repr(model.paths[name]) for model in models for name in model.parameters}
        tensors = {repr(tensor.path) for tensor in shown.tensors}
        findings = [
            f
            for f in without_each_loss(checkpoint.document, shown.findings)
            if f.severity == "error" or (f.severity == "warning" and repr(f.path) in tensors)
        ]
        findings.sort(key=lambda finding: repr(finding.path) not in paths)  # the weights first
        self._judge(row, self._rules.apply(findings)[0], knows_the_weights=bool(models))
        if models:
            self._measure(
                row, models, [t.measured.summary for t in shown.tensors if repr(t.path) in paths]
            )
        elif tensors:
            reason = "in some files no tensors are named like weights"
            self.skipped[Skipped("change", reason)] = None
        return findings

    def _judge(self, row: Row, findings: Sequence[Finding], *, knows_the_weights: bool) -> None:
        """Where the weights cannot be told from other data, a NaN in any tensor counts."""
        grave = [f for f in findings if f.severity == "error" or not knows_the_weights]
        faults = [finding.path or () for finding in grave if finding.code in ("nan", "inf")]
        damage = (f.text for f in grave if f.severity == "error" and f.code not in ("nan", "inf"))
        row.non_finite = len(set(map(repr, faults)))
        row.error = row.error or next(damage, None)
        if faults and self.first_bad is None:
            self.first_bad = (row.file, faults[0])

    def _measure(self, row: Row, models: list[Weights], summaries: list[Summary | None]) -> None:
        if row.error or not summaries or None in summaries:
            return
        norms = [summary.norm for summary in summaries if summary]
        row.weight_norm = math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
        parameters = {
            f"{n}:{name}": t
            for n, model in enumerate(models)
            for name, t in model.parameters.items()
        }
        build = repr(sorted((name, tensor.shape) for name, tensor in parameters.items()))
        if before := self._previous.pop(build, None):
            row.change = _change(before, parameters) if math.isfinite(row.weight_norm) else math.nan
        self._previous[build] = parameters
        if len(self._previous) > _MOST_BUILDS:  # each keeps a file open
            del self._previous[next(iter(self._previous))]


def _change(before: dict[str, Tensor], after: dict[str, Tensor]) -> float | None:
    """|after - before| / |before|"""
    pairs = [(before[name], tensor) for name, tensor in after.items()]
    total = Difference()
    for difference in differences(pairs, Tolerance()):
        total.add(difference)
    return None if total.failure else math.nan if total.non_finite else total.rel_l2
