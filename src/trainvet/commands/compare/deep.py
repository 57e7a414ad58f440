"""What `compare --deep` adds by reading each checkpoint's tensors."""

import math
from collections.abc import Sequence

from trainvet.checkpoints.run import CheckpointRow
from trainvet.checks import files
from trainvet.checks.files.damage import without_lost_tensors
from trainvet.checks.files.non_finite import NON_FINITE
from trainvet.commands.compare.inputs import Input, Inputs
from trainvet.commands.compare.result import FirstBad
from trainvet.commands.compare.rows import RowOutcomes, record_error
from trainvet.contents.measured import Contents
from trainvet.core import errors
from trainvet.core.errors import TrainvetError
from trainvet.core.tensor import Tensor
from trainvet.findings import Finding, Ignore, Skipped
from trainvet.parallel.tasks import Progress

_MAX_ARCHITECTURES = 8  # each keeps a file open
_Parameters = list[dict[str, Tensor]]  # of each model in a checkpoint


def read_tensors(
    rows: list[CheckpointRow],
    inputs: Inputs,
    by_row: dict[CheckpointRow, RowOutcomes],
    rules: Ignore,
    progress: Progress | None,
) -> FirstBad | None:
    """Fill in the rows and add to their outcomes. Return the first NaN or Inf, if there is one."""
    tracker = WeightTracker(rules)
    done, size, total = 0, 0, sum(row.size or 0 for row in rows)

    def file_progress(part: int, whole: int) -> None:
        if progress:
            progress(done + size * part // max(whole, 1), total)

    for row in rows:
        size = row.size or 0
        try:
            if row.has_weights or row.error is None:
                with errors.errors_in(row.file):
                    outcomes = tracker.add(row, inputs.by_name[row.file], file_progress)
                known = set(map(repr, by_row[row]))  # from its index
                by_row[row] += [new for new in outcomes if not known or repr(new) not in known]
        except TrainvetError as error:
            by_row[row].append(record_error(row, error))
        done += size
    return tracker.first_bad


class WeightTracker:
    """Follows the weights through a run's checkpoints, which it takes in training order."""

    def __init__(self, rules: Ignore) -> None:
        self._rules = rules
        # The latest parameters of each architecture, for runs that save several networks.
        self._previous: list[_Parameters] = []
        self.first_bad: FirstBad | None = None

    def add(self, row: CheckpointRow, source: Input, progress: Progress) -> RowOutcomes:
        """Fill in the row, and return the outcomes of the checks that need the tensors' values."""
        outcomes, parameters = self._measure(row, Contents(source.open(), progress=progress))
        if row.weight_norm is not None:
            row.change = self._change(parameters, math.isfinite(row.weight_norm))
        return outcomes

    def _measure(self, row: CheckpointRow, contents: Contents) -> tuple[RowOutcomes, _Parameters]:
        outcomes = contents.run_checks(files.CHECKS)
        skipped: RowOutcomes = [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
        parameters = [model.parameters for model in contents.structure.models]
        weights = [contents.positions[id(t)] for named in parameters for t in named.values()]
        found = (outcome for outcome in outcomes if isinstance(outcome, Finding))
        findings = _serious(list(without_lost_tensors(contents.document, found)), contents)
        kept, _ = self._rules.apply(findings)
        # If the weights cannot be told from other data, a NaN in any tensor counts.
        self._record_problems(row, [f for f in kept if f.severity == "error" or not parameters])
        measured = contents.measured
        if parameters:
            row.is_measured = measured.absent.keys().isdisjoint(weights)
        else:
            row.is_measured = not measured.absent
        if row.is_measured and not row.error and (summary := measured.merged(weights)):
            row.weight_norm = summary.norm
        elif len(measured) and not parameters:
            skipped.append(Skipped("change", "in some files no tensors are named like weights"))
        return [*skipped, *findings], parameters

    def _record_problems(self, row: CheckpointRow, findings: Sequence[Finding]) -> None:
        paths = [finding.path or () for finding in findings if finding.code in NON_FINITE]
        errors = (f.text for f in findings if f.severity == "error" and f.code not in NON_FINITE)
        row.non_finite = len(set(map(repr, paths)))
        row.error = row.error or next(errors, None)
        if paths and self.first_bad is None:
            self.first_bad = FirstBad(row.file, paths[0])

    def _change(self, after: _Parameters, is_finite: bool) -> float | None:
        """Return |after - before| / |before|, since the last checkpoint of this architecture."""
        # Not at the top: `info` imports this module, and `decimal` would slow its start.
        from trainvet.stats.pairs.comparing import compare_tensors
        from trainvet.stats.pairs.difference import Tolerance

        before = next((earlier for earlier in self._previous if _are_alike(earlier, after)), None)
        others = [earlier for earlier in self._previous if earlier is not before]
        self._previous = [*others, after][-_MAX_ARCHITECTURES:]
        if not before:
            return None
        if not is_finite:
            return math.nan
        models = zip(before, after, strict=True)
        pairs = [(old[name], tensor) for old, new in models for name, tensor in new.items()]
        total = compare_tensors(pairs, Tolerance()).total()
        if total.failure:
            return None
        return math.nan if total.non_finite else total.rel_l2


def _serious(findings: list[Finding], contents: Contents) -> list[Finding]:
    """Return the errors and the warnings about tensors, those about the weights first."""
    if not (findings := [finding for finding in findings if finding.severity != "note"]):
        return []
    models = contents.structure.models
    weights = {repr(model.paths[name]) for model in models for name in model.parameters}
    tensors = set(map(repr, contents.entries.paths))
    kept = [f for f in findings if f.severity == "error" or repr(f.path) in tensors]
    return sorted(kept, key=lambda finding: repr(finding.path) not in weights)


def _are_alike(before: _Parameters, after: _Parameters) -> bool:
    """Whether they have the same names and shapes."""
    return len(before) == len(after) and all(
        old.keys() == new.keys() and all(old[name].shape == t.shape for name, t in new.items())
        for old, new in zip(before, after, strict=True)
    )
