"""Two passes over the records: one to learn what is usual, and one to hold each file against it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from trainvet.commands.scan.fields import Merged
from trainvet.commands.scan.records import leaves_in
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing
from trainvet.findings.coverage import Skipped
from trainvet.findings.finding import Finding
from trainvet.findings.ignore import Ignore
from trainvet.stats.across_files.usual_keys import Keys
from trainvet.stats.across_files.usual_values import LEAST_FILES, SHARES

_MOST_PATHS = 50_000
_MOST_OF_A_CODE = 1000
_MOST_REASONS = 20
_LEAST_FILES_FOR_A_MAJORITY = 3
_SCHEMA_HINT = (
    "It was written by other code or with other settings. Write it again, or leave it out."
)
_OUTLIER_HINT = (
    "Look for other units, a fill value or a failed download: `trainvet show` has its figures."
)


class Judge:
    def __init__(self, rules: Ignore) -> None:
        self._rules = rules
        self.fields: dict[str, Merged] = {}
        self.sound = 0  # files that could be read
        self.others: list[str] = []  # files that hold no tensors
        self.findings: list[Finding] = []
        self.flagged: list[str] = []
        self.ignored = 0
        self._reasons: Counter[tuple[str, str]] = Counter()
        self._totals: Counter[tuple[str, str]] = Counter()  # files, by code and severity
        self._notes: dict[str, Finding] = {}
        self._keys = Keys({}, 0)
        self._normal: dict[str, list[str]] = {}  # by path, those of SHARES that most files have

    def learn(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records:
            self.sound += "error" not in record
            for leaf in leaves_in(record):
                key = repr(leaf.path)
                if key not in self.fields and len(self.fields) < _MOST_PATHS:
                    self.fields[key] = Merged(leaf.path, first_file=self.sound)
                if key in self.fields:
                    self.fields[key].add(leaf)
            for code, severity, _, _, path in record.get("findings", ()):
                merged = path is not None and self.fields.get(repr(tuple(path)))
                if merged and severity == "warning":
                    merged.faults[code] += 1
            for check, reason in record.get("skipped", ()):
                is_known = (check, reason) in self._reasons or len(self._reasons) < _MOST_REASONS
                self._reasons[check, reason if is_known else "for other reasons"] += 1
        for key, merged in self.fields.items():
            merged.settle()
            if merged.faults and merged.count >= _LEAST_FILES_FOR_A_MAJORITY:
                faults = merged.faults
                self._normal[key] = [n for n in SHARES if 2 * faults[n.lower()] > merged.count]
        if self.sound >= _LEAST_FILES_FOR_A_MAJORITY:
            self._keys = Keys(self.fields, self.sound)

    def _is_normal(self, code: str, path: object) -> bool:
        return any(name.lower() == code for name in self._normal.get(repr(path), ()))

    def judge(self, name: str, record: dict[str, Any]) -> None:
        if record.get("other"):
            self.others.append(name)
            return
        kept, ignored = self._rules.apply(self._findings_of(record))
        self.ignored += ignored
        kinds: dict[tuple[str, str], list[Finding]] = {}
        for finding in kept:
            kinds.setdefault((finding.code, finding.severity), []).append(finding)
        for kind, (first, *rest) in kinds.items():
            self._totals[kind] += 1
            more = f"; also {listing([path_text(f.path or ()) for f in rest], 3)}" * bool(rest)
            finding = replace(first, message=first.message + more, file=name)
            if first.severity == "note":
                self._notes.setdefault(first.code, finding)
            elif self._totals[kind] <= _MOST_OF_A_CODE:
                self.findings.append(finding)
        if any(severity != "note" for _, severity in kinds):
            self.flagged.append(name)

    def _findings_of(self, record: dict[str, Any]) -> Iterator[Finding]:
        if "error" in record:
            code, message, hint = record["error"]
            yield Finding(
                "truncated" if code == "truncated" else "unreadable", "error", message, hint
            )
            return
        for code, severity, message, hint, path in record["findings"]:
            path = None if path is None else tuple(path)
            if severity != "warning" or not self._is_normal(code, path):
                yield Finding(code, severity, message, hint, path)
        leaves = {repr(leaf.path): leaf for leaf in leaves_in(record)}
        for path, text in self._keys.differences(leaves):
            yield Finding("schema-differs", "warning", text, _SCHEMA_HINT, path)
        for key, leaf in leaves.items():
            if (merged := self.fields.get(key)) is None:
                continue
            for text in (
                merged.differences(leaf) if merged.count >= _LEAST_FILES_FOR_A_MAJORITY else ()
            ):
                yield Finding("schema-differs", "warning", text, _SCHEMA_HINT, leaf.path)
            if merged.norms and leaf.summary:
                odd = merged.norms.oddities(leaf.summary, self._normal.get(key, ()))
                if text := "; ".join(odd):
                    yield Finding("outlier", "warning", text, _OUTLIER_HINT, leaf.path)

    def summing_up(self) -> Iterator[Finding]:
        for code, note in self._notes.items():
            others = self._totals[code, "note"] - 1
            yield replace(
                note,
                message=note.message + f"; likewise in {count(others, 'more file')}" * bool(others),
            )
        for (code, severity), total in self._totals.items():
            if total > _MOST_OF_A_CODE and severity != "note":
                message = f"and {count(total - _MOST_OF_A_CODE, 'more file')}"
                yield Finding(code, severity, message, "`flagged` in the JSON names them all.")  # type: ignore[arg-type]
        for code, name in (("nan", "NaN"), ("inf", "Inf")):
            normal = [m for m in self.fields.values() if self._is_normal(code, m.path)]
            hint = f'It is taken to mean "{"not observed" if code == "nan" else "no bound"}".'
            notes = [
                Finding(
                    code,
                    "note",
                    f"{m.faults[code]:,} of {m.count:,} files have {name} here",
                    hint,
                    m.path,
                )
                for m in normal
            ]
            kept, ignored = self._rules.apply(notes)
            self.ignored += ignored
            yield from kept

    def skipped(self) -> Iterator[Skipped]:
        for (check, reason), files in self._reasons.items():
            yield Skipped(check, f"in {count(files, 'file')}, {reason}")
        if self.others:
            yield Skipped("files", f"of no format that is read: {listing(self.others, 3)}")
        if len(self.fields) == _MOST_PATHS:
            yield Skipped(
                "values", f"only the first {_MOST_PATHS:,} paths were merged and compared"
            )
        if not self._keys.usual:
            is_few = self.sound < _LEAST_FILES_FOR_A_MAJORITY
            yield Skipped(
                "schema-differs",
                "there are too few files for a majority"
                if is_few
                else "no key is in most of the files",
            )
        if not any(merged.norms and merged.count >= LEAST_FILES for merged in self.fields.values()):
            yield Skipped("outlier", f"no tensor is in {LEAST_FILES} files or more")
