"""The user's `--ignore` rules."""

from __future__ import annotations

from collections.abc import Iterable

from trainvet.core.errors import UsageError
from trainvet.core.paths import Globs
from trainvet.findings.catalogue import finding_types
from trainvet.findings.finding import SEVERITIES, Finding

_UNDECLARED = "nan inf truncated checksum unreadable no-data runs-code needs-unsafe-load oversized-view best-is-last dead-moments settings-changed sample-error collate-error worker-crash timeout label-range value-range worker-duplicates worker-rng epoch-repeats leak duplicates dropped-samples slow-start not-optimized stale-parameter decay-on-norm schedule-length missing-keys unexpected-keys shape-mismatch group-mismatch state-order lr-mismatch idle-option not-saved converted schema-differs outlier".split()  # noqa


class Ignore:
    """Rules of the form `CODE` or `CODE:GLOB`."""

    def __init__(self, rules: str | Iterable[str]) -> None:
        self._rules: list[tuple[str, Globs | None]] = []
        for rule in [rules] if isinstance(rules, str) else rules:
            code, has_glob, glob = rule.partition(":")
            if code not in _UNDECLARED and not any(entry.code == code for entry in finding_types()):
                codes = ", ".join(dict.fromkeys(entry.code for entry in finding_types()))
                message = f"there is no finding called {code!r} to ignore"
                raise UsageError(message, f"The codes are: {codes}.")
            self._rules.append((code, Globs([glob]) if has_glob else None))

    def _hides(self, finding: Finding) -> bool:
        return any(
            code == finding.code
            and (globs is None or (finding.path is not None and globs.covers(finding.path)))
            for code, globs in self._rules
        )

    def apply(self, findings: Iterable[Finding]) -> tuple[tuple[Finding, ...], int]:
        """Return the findings that remain, the most severe first, and how many were ignored."""
        found = list(findings)
        kept = [finding for finding in found if not self._hides(finding)]
        kept.sort(key=lambda finding: SEVERITIES.index(finding.severity))
        return tuple(kept), len(found) - len(kept)
