"""The user's `--ignore` rules."""

from collections.abc import Iterable

from trainvet.core.errors import UsageError
from trainvet.core.paths import Globs
from trainvet.findings.catalogue import finding_types
from trainvet.findings.finding import SEVERITIES, Finding


class Ignore:
    """Rules of the form `CODE` or `CODE:GLOB`."""

    def __init__(self, rules: str | Iterable[str]) -> None:
        self._rules: list[tuple[str, Globs | None]] = []
        for rule in [rules] if isinstance(rules, str) else rules:
            code, has_glob, glob = rule.partition(":")
            if not any(entry.code == code for entry in finding_types()):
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
