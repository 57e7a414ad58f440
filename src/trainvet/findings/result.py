"""What every command returns, and the `--ignore` rules that filter its findings."""

import importlib
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, TypedDict

from trainvet.core.errors import UsageError
from trainvet.core.paths import Globs
from trainvet.core.secrets import hide_keys_in
from trainvet.core.text import count, shell_quote
from trainvet.findings.catalogue import Outcomes, finding_types
from trainvet.findings.coverage import Count, Coverage, Skipped
from trainvet.findings.finding import SEVERITIES, Finding
from trainvet.findings.stories import causes_of

SCHEMA_VERSION = 1


def json_value(value: object) -> Any:
    """Convert a value for strict JSON, in which NaN and Infinity are strings."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    if isinstance(value, dict):
        return {key: json_value(item) for key, item in value.items()}
    return str(value)


def _to_json(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return [_to_json(item) for item in value] if isinstance(value, tuple) else json_value(value)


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
        kept = [finding for finding in found if not (self._rules and self._hides(finding))]
        kept.sort(key=lambda finding: SEVERITIES.index(finding.severity))
        return tuple(kept), len(found) - len(kept)


def ignore_option(code: str, glob: str | None) -> str:
    """Return the option that hides a finding, quoted for pasting into a shell."""
    return f"--ignore {shell_quote(code if glob is None else f'{code}:{glob}')}"


class CommonFields(TypedDict):
    findings: tuple[Finding, ...]
    skipped: tuple[Skipped, ...]
    coverage: Coverage
    ignored: int


def common_fields(outcomes: Outcomes, rules: Ignore, *counts: Count) -> CommonFields:
    """Sort what the checks yielded into the fields that every result has."""
    found = list(outcomes)
    findings, ignored = rules.apply(entry for entry in found if isinstance(entry, Finding))
    skipped = tuple(dict.fromkeys(entry for entry in found if isinstance(entry, Skipped)))
    coverage = Coverage(counts, skipped)
    return {"findings": findings, "skipped": skipped, "coverage": coverage, "ignored": ignored}


class Verdict(NamedTuple):
    """The answer of a report. The writers show it, and add no judgement of their own."""

    labels: list[tuple[str, str]]  # text and style, such as ("2 errors", "error")
    detail: str


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result:
    command: ClassVar[str]
    findings: tuple[Finding, ...] = field(repr=False)
    skipped: tuple[Skipped, ...] = field(repr=False)  # those of `coverage`
    coverage: Coverage = field(repr=False)
    ignored: int = field(repr=False)  # findings that the user's rules left out

    def _verdict(self) -> Verdict:
        return Verdict(self._severity_counts() or [("No findings", "good")], self.coverage.checked)

    def _severity_counts(self) -> list[tuple[str, str]]:
        pairs = zip(self.findings, causes_of(self.findings), strict=True)
        counts = Counter(finding.severity for finding, cause in pairs if cause is None)
        return [(count(counts[name], name), name) for name in SEVERITIES if counts[name]]

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `--json` prints, as plain dicts and lists."""
        parts = self._json_parts()
        document = {k: list(v) if isinstance(v, Iterator) else v for k, v in parts.items()}
        return hide_keys_in(document)

    def _json_parts(self) -> dict[str, Any]:
        """Return the document before keys are hidden in it. A long list in it is an iterator."""
        return {
            "schema": SCHEMA_VERSION,
            "command": self.command,
            **self._own_fields(),
            "findings": (
                finding.to_dict() | ({} if cause is None else {"part_of": cause})
                for finding, cause in zip(self.findings, causes_of(self.findings), strict=True)
            ),
            "skipped": [{"check": entry.check, "reason": entry.reason} for entry in self.skipped],
        }

    def _fails(self, severities: Collection[str]) -> bool:
        return any(finding.severity in severities for finding in self.findings)

    def _own_fields(self) -> dict[str, Any]:
        """Return the command's part of the JSON: by default, its fields without `repr=False`."""
        return {f.name: _to_json(getattr(self, f.name)) for f in fields(self) if f.repr}

    def to_text(self, *, width: int | None = None, all: bool = False) -> str:
        """Write the report as text.

        Args:
            width: The width of a line. By default, that of the terminal.
            all: Fold nothing and leave nothing out, as `--all` does.

        Returns:
            What the command prints, without colour.
        """
        # Imported by name: the writers depend on results, and are loaded only when used.
        text: str = importlib.import_module("trainvet.report.text").to_text(self, width, all)
        return text

    def to_html(self) -> str:
        """Return the page that `--html` writes, which needs no other file and no network."""
        page: str = importlib.import_module("trainvet.report.html").to_html(self)
        return page

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the page of `to_html` to a file.

        Args:
            path: The file. An existing one is replaced only if it is empty or named .html or .htm.
        """
        importlib.import_module("trainvet.report.html").save(self, os.fspath(path))

    def _repr_html_(self) -> str:
        frame: str = importlib.import_module("trainvet.report.html").for_notebook(self)
        return frame

    def __repr__(self) -> str:
        return self.to_text()
