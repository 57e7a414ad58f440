"""What a check found, and what could not be checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from trainvet.core.errors import UsageError
from trainvet.core.paths import Globs, path_json, path_text
from trainvet.core.tree import Path

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

# Each has its entry in docs/findings.md.
CODES = (
    "nan",
    "inf",
    "truncated",
    "checksum",
    "unreadable",
    "no-data",
    "runs-code",
    "needs-unsafe-load",
    "oversized-view",
    "best-is-last",
    "dead-moments",
    "settings-changed",
    "sample-error",
    "collate-error",
    "worker-crash",
    "timeout",
    "label-range",
    "value-range",
    "worker-duplicates",
    "worker-rng",
    "epoch-repeats",
    "leak",
    "duplicates",
    "dropped-samples",
    "slow-start",
    "not-optimized",
    "stale-parameter",
    "decay-on-norm",
    "schedule-length",
    "missing-keys",
    "unexpected-keys",
    "shape-mismatch",
    "group-mismatch",
    "state-order",
    "lr-mismatch",
    "idle-option",
    "not-saved",
    "converted",
    "schema-differs",
    "outlier",
)


@dataclass(frozen=True, slots=True)
class Finding:
    """An error is certainly wrong, a warning probably wrong, and a note worth knowing."""

    code: str
    severity: Severity
    message: str
    hint: str
    path: Path | None = None
    file: str | None = None
    index: tuple[int, ...] | None = None  # of the first element concerned
    samples: tuple[Any, ...] | None = None  # dataset indices, or positions in a stream
    batch: int | None = None  # for `trace`: which one, from 0, and after which stage
    stage: str | None = None

    @property
    def text(self) -> str:
        """The message, after its place if it has one."""
        places = [f"batch {self.batch}"] * (self.batch is not None)
        places += [f"after {self.stage}"] * (self.stage is not None)
        where = ", ".join(filter(None, [" ".join(places), path_text(self.path or ())]))
        return f"{where}: {self.message}" if where else self.message

    def to_dict(self) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "code": self.code,
            "severity": self.severity,
            "message": self.message,
            "hint": self.hint,
        }
        if self.path is not None:
            entry["path"] = path_json(self.path)
        for name in ("file", "batch", "stage"):
            if getattr(self, name) is not None:
                entry[name] = getattr(self, name)
        if self.index is not None:
            entry["index"] = list(self.index)
        if self.samples is not None:
            entry["samples"] = [list(s) if isinstance(s, tuple) else s for s in self.samples]
        return entry


@dataclass(frozen=True, slots=True)
class Skipped:
    """A check that could not run."""

    check: str
    reason: str


class Ignore:
    """The user's `CODE` and `CODE:GLOB` rules."""

    def __init__(self, rules: str | Iterable[str]) -> None:
        self._rules: list[tuple[str, Globs | None]] = []
        for rule in [rules] if isinstance(rules, str) else rules:
            code, has_glob, glob = rule.partition(":")
            if code not in CODES:
                raise UsageError(
                    f"there is no finding called {code!r} to ignore",
                    f"The codes are: {', '.join(CODES)}.",
                )
            self._rules.append((code, Globs([glob]) if has_glob else None))

    def _hides(self, finding: Finding) -> bool:
        return any(
            code == finding.code
            and (globs is None or (finding.path is not None and globs.covers(finding.path)))
            for code, globs in self._rules
        )

    def apply(self, findings: Iterable[Finding]) -> tuple[tuple[Finding, ...], int]:
        """The findings that remain, the gravest first, and how many were ignored."""
        found = list(findings)
        kept = [finding for finding in found if not self._hides(finding)]
        kept.sort(key=lambda finding: SEVERITIES.index(finding.severity))
        return tuple(kept), len(found) - len(kept)
