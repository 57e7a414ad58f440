"""Two passes over the records: one merges them, and one checks each file against the result."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainvet.checks.files.damage import open_failure
from trainvet.checks.scans import CHECKS
from trainvet.checks.scans.copies import DUPLICATES
from trainvet.checks.scans.grids import OUTLIER
from trainvet.commands.scan.files import Series
from trainvet.commands.scan.records import Record, findings_in, leaves_in
from trainvet.conventions.name_words import vocabulary, word_set
from trainvet.core.errors import error_for
from trainvet.core.file_names import NUMBERED_SAVE
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing
from trainvet.core.urls import file_name, parent
from trainvet.findings import (
    SEVERITIES,
    Finding,
    Ignore,
    Outcomes,
    Skipped,
    common_fields,
    findings_by_kind,
)
from trainvet.stats.across_files.copies import Copies
from trainvet.stats.across_files.file_set import FileSet, ScannedFile, ScannedLeaf

_MAX_FINDINGS_PER_CODE = 1000
_MAX_SKIP_REASONS = 20
_OLD_RECORD = "the journal's records of format 1 have no sketches; name a new journal"
_SAVE_WORDS = vocabulary("best last latest final checkpoint ckpt rng")


def merge_records(records: Iterable[Record]) -> FileSet:
    return FileSet((leaves_in(r), findings_in(r)) for r in records if "error" not in r)


class RecordChecker:
    """Checks each file once, in order, so that the later of two equal files is the copy."""

    def __init__(self, file_set: FileSet, series: Series) -> None:
        self._file_set, self._series, self._copies = file_set, series, Copies(file_set.paths)

    def check(self, name: str, record: Record, is_checkpoint_part: bool) -> Outcomes:
        """Yield what was found in the file alone, and then how it differs from the other files."""
        if "error" in record:
            yield open_failure(error_for(*record["error"]))
            return
        paths = self._file_set.paths
        for finding in findings_in(record):
            usual = paths.get(repr(finding.path))
            if not (usual and finding.severity == "warning" and usual.is_usually(finding.code)):
                yield finding
        yield from (Skipped(*entry) for entry in record["skipped"])
        leaves, copy = {repr(leaf.path): leaf for leaf in leaves_in(record)}, None
        if "sketches" not in record:
            yield DUPLICATES.skipped(_OLD_RECORD)
            yield OUTLIER.skipped(f"flips and gaps of zeros: {_OLD_RECORD}")
        elif record["sketches"] and not (is_checkpoint_part or _is_named_like_a_save(name)):
            copy = self._copies.add(name, leaves, record["plain"])
            if any(
                leaf.summary and leaf.summary.total and not leaf.sketch for leaf in leaves.values()
            ):
                yield DUPLICATES.skipped("sparse tensors are not compared")
        file = ScannedFile(leaves, self._file_set, copy, self._series.is_last(record))
        if not is_checkpoint_part:  # a model, its optimizer and each rank's state differ by design
            yield from CHECKS.run(file)
        for key, leaf in leaves.items():
            if usual := paths.get(key):
                yield from CHECKS.run(ScannedLeaf(leaf, usual, file))


def _is_named_like_a_save(file: str) -> bool:
    """A run copies its best checkpoint on purpose, and saves the same random state many times."""
    in_a_save = re.fullmatch(NUMBERED_SAVE, file_name(parent(file)))
    return bool(in_a_save or word_set(file_name(file)) & _SAVE_WORDS)


class FoldedOutcomes:
    """Keeps the report short: one finding per file and code, and one note per code."""

    def __init__(self, rules: Ignore, file_set: FileSet) -> None:
        self._rules, self._paths = rules, file_set.paths
        self.flagged: list[str] = []  # files with an error or a warning
        self.ignored = 0
        self._findings: list[Finding] = []
        self._first: dict[tuple[str, str], Finding] = {}  # by severity and code
        self._files: Counter[tuple[str, str]] = Counter()  # likewise
        self._skipped: Counter[Skipped] = Counter()

    def add(self, file: str, outcomes: Outcomes) -> None:
        own = common_fields(outcomes, self._rules)
        self.ignored += own["ignored"]
        for skip in own["skipped"]:
            has_room = skip in self._skipped or len(self._skipped) < _MAX_SKIP_REASONS
            self._skipped[skip if has_room else Skipped(skip.check, "for other reasons")] += 1
        for each in own["findings"]:  # most are not listed, but their paths are marked
            if stats := self._paths.get(repr(each.path)):
                stats.severity = min(stats.severity or "note", each.severity, key=SEVERITIES.index)
        by_kind = findings_by_kind(own["findings"])
        for kind, (first, *rest) in by_kind.items():
            more = f"; also {listing([path_text(f.path or ()) for f in rest], 3)}" if rest else ""
            finding = replace(first, message=first.message + more, file=file)
            self._first.setdefault(kind, finding)
            self._files[kind] += 1
            if finding.severity != "note" and self._files[kind] <= _MAX_FINDINGS_PER_CODE:
                self._findings.append(finding)
        if any(severity != "note" for severity, _ in by_kind):
            self.flagged.append(file)

    def __iter__(self) -> Iterator[Finding | Skipped]:
        yield from self._findings
        for kind, first in self._first.items():
            files = self._files[kind]
            if first.severity == "note":
                more = f"; likewise in {count(files - 1, 'more file')}" if files > 1 else ""
                yield replace(first, message=first.message + more)
            elif files > _MAX_FINDINGS_PER_CODE:
                message = f"and {count(files - _MAX_FINDINGS_PER_CODE, 'more file')}"
                hint = "`flagged` in the JSON names them all."
                yield replace(first, message=message, hint=hint, path=None, file=None, index=None)
        for skip, files in self._skipped.items():
            yield Skipped(skip.check, f"in {count(files, 'file')}, {skip.reason}")
