"""Data that is missing, corrupt or cannot be read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from trainvet.core.errors import TrainvetError, TruncatedFileError
from trainvet.core.paths import path_text
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.text import count, listing, shell_quote
from trainvet.core.tree import Document, Path
from trainvet.core.walk import walk
from trainvet.findings import Finding, FindingType, check

if TYPE_CHECKING:
    from trainvet.checkpoints.checkpoint import Checkpoint
    from trainvet.contents.measured import Contents
    from trainvet.stats.reading.checksums import ChecksumProblems

_COPY_AGAIN = "Copy or download the file again, or use an earlier one."
TRUNCATED = FindingType(
    "truncated",
    "error",
    cause="A storage or a shard is missing, or the file ends early. One finding counts what is "
    "left and names what is lost; `show` adds one for each lost tensor.",
    cure=f"The save or the copy was interrupted. {_COPY_AGAIN}",
)
CHECKSUM = FindingType(
    "checksum",
    "error",
    cause="A part of the file does not match its checksum.",
    cure=f"Bytes changed after the save, and torch.load would not notice. {_COPY_AGAIN}",
)
UNREADABLE = FindingType(
    "unreadable",
    "error",
    cause="A tensor or file is malformed, such as a view that lies outside its storage. Or it "
    "could not be opened, and then the finding has that error's own message and hint.",
    cure=f"The file is damaged, or something other than torch wrote it. {_COPY_AGAIN}",
)
NO_DATA = FindingType(
    "no-data",
    "warning",
    cause="It was saved under `torch.serialization.skip_data` or, for `dryload`, from the meta "
    "device.",
    cure="The file holds zeros in place of the values. Save it without skip_data.",
)
_TYPES = {entry.code: entry for entry in (TRUNCATED, CHECKSUM, UNREADABLE, NO_DATA)}
_PREFIXES = {TRUNCATED: "missing", UNREADABLE: "cannot be read", CHECKSUM: "fails its checksum"}


@check
def damaged_contents(contents: Contents) -> Iterator[Finding]:
    yield from file_damage(contents.document)
    problems, absent = contents.measured.checksum_problems, contents.measured.absent
    if any(problems.values()):
        yield from failed_records(contents.document, problems)
        for position, (path, tensor) in enumerate(contents.selected_tensors):
            is_reported = position in absent and absent[position].code
            problem = next(filter(None, map(problems.get, tensor.storages)), None)
            if problem and not is_reported:
                yield _finding_for(problem, path)
    yield from unread_tensors((contents.entries.paths[n], why) for n, why in absent.items())


@check
def damaged_index(checkpoint: Checkpoint) -> Iterator[Finding]:
    return damage_in_brief(checkpoint.document, checkpoint.absent)


def _finding_for(absent: Absent, path: Path | None = None) -> Finding:
    """Make the finding for unread data. If it is not damaged, the hint is that of its error."""
    hint = absent.cause.hint if absent.cause else None
    return _TYPES[str(absent.code)](absent.reason, path, hint=hint)


def part_finding(part: Absent) -> Finding:
    return _finding_for(replace(part, reason=f"{_PREFIXES[_TYPES[str(part.code)]]}: {part.reason}"))


def open_failure(error: TrainvetError) -> Finding:
    """Make the finding for one file of many that could not be opened."""
    entry = TRUNCATED if isinstance(error, TruncatedFileError) else UNREADABLE
    return entry(error.message, hint=error.hint)


def file_damage(document: Document, *, is_extracting: bool = False) -> Iterator[Finding]:
    """Yield the findings that belong to no single tensor."""
    if document.missing:
        yield _truncation_finding(document, is_extracting)
    yield from map(part_finding, document.unreadable)


def _truncation_finding(document: Document, is_extracting: bool) -> Finding:
    tensors = [(path, node) for path, node, _ in walk(document.root) if isinstance(node, Tensor)]
    unread = [(path, t.data) for path, t in tensors if isinstance(t.data, Absent) and t.data.code]
    lost, left = [path for path, why in unread if not why.cause], len(tensors) - len(unread)
    message, hint = listing(document.missing, 3), TRUNCATED.cure
    if tensors:
        message += f"; {left:,} of {count(len(tensors), 'tensor')} intact"
    if any(lost):
        message += f"; lost: {listing([path_text(path) for path in lost])}"
    if left and document.file and not is_extracting:
        command = f"trainvet extract {shell_quote(document.file)} -o rescued.safetensors"
        hint += f" To save what is left:\n    {command}"
    return TRUNCATED(message, hint=hint)


def failed_records(document: Document, problems: ChecksumProblems) -> Iterator[Finding]:
    for name, storage in document.records:
        if problem := problems.get(storage):
            what = f"{name} ({problem.reason})" if problem.cause else name
            yield part_finding(replace(problem, reason=what))


def unread_tensors(tensors: Iterable[tuple[Path, object]]) -> Iterator[Finding]:
    for path, data in tensors:
        if isinstance(data, Absent) and data.code:
            yield _finding_for(data, path)


def damage_in_brief(
    document: Document, tensors: Iterable[tuple[Path, object]], *, is_extracting: bool = False
) -> Iterator[Finding]:
    """Yield the damage with one finding for all truncated tensors, for reports that list none."""
    yield from file_damage(document, is_extracting=is_extracting)
    yield from without_lost_tensors(document, unread_tensors(tensors))


def without_lost_tensors(document: Document, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Leave out the lost tensors that the finding about the whole file has counted."""
    for finding in findings:
        if not (document.missing and finding.code == TRUNCATED.code and finding.path is not None):
            yield finding
