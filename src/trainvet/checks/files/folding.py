"""Merging similar findings, for the reports that list no tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainvet.checks.files.optimizer_state import DEAD_MOMENTS
from trainvet.core.text import count
from trainvet.findings import Finding


def one_per_code(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Yield the first finding of each kind that is about a tensor, with a count of the rest."""
    groups: dict[object, list[Finding]] = {}
    for number, finding in enumerate(findings):
        is_per_tensor = finding.path is not None and (
            finding.severity == "error" or finding.index or finding.code == DEAD_MOMENTS.code
        )
        key = (finding.code, finding.severity) if is_per_tensor else number
        groups.setdefault(key, []).append(finding)
    for first, *rest in groups.values():
        more = f"; also in {count(len(rest), 'more tensor')}" if rest else ""
        yield replace(first, message=first.message + more)
