"""`scan`: is this set of files sound, and which of them are not?"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from trainvet.commands.scan import journal as journals
from trainvet.commands.scan.checking import Judge
from trainvet.commands.scan.fields import Merged
from trainvet.commands.scan.reading import read_files
from trainvet.commands.scan.records import Wanted, key_of, network_failure_in
from trainvet.core.errors import NetworkError, NoMatchError, NotFoundError, TrainvetError
from trainvet.core.paths import path_text
from trainvet.core.storage import FileInfo
from trainvet.core.text import count, listing
from trainvet.core.urls import FAILURES_OF_AN_OUTAGE, is_url, without_secrets
from trainvet.findings.coverage import Count, Coverage, Skipped
from trainvet.findings.finding import SEVERITIES
from trainvet.findings.ignore import Ignore
from trainvet.findings.result import Result, Verdict
from trainvet.parallel.executor import Progress, on_cluster
from trainvet.sources import list_files

# An index would be read with all its shards, which are read anyway.
_NEVER_DATA = (
    ".json",
    ".jsonl",
    ".md",
    ".txt",
    ".csv",
    ".yaml",
    ".yml",
    ".log",
    ".html",
    ".py",
    ".metadata",
    ".distcp",
)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ScanResult(Result):
    """Its public fields are those of the JSON document."""

    command = "scan"
    paths: tuple[str, ...]
    files: int
    size: int
    from_journal: int  # files that were not read again
    flagged: tuple[str, ...]  # those with an error or a warning
    tensors: tuple[Merged, ...]

    def _verdict(self) -> Verdict:
        if not (flagged := len(self.flagged)):
            return super()._verdict()
        files, verb = count(self.files, "file"), "needs" if flagged == 1 else "need"
        return super()._verdict()._replace(detail=f"{flagged:,} of {files} {verb} a look.")

    def _own_fields(self) -> dict[str, Any]:
        return {
            "paths": list(self.paths),
            "files": self.files,
            "size": self.size,
            "from_journal": self.from_journal,
            "flagged": list(self.flagged),
            "tensors": [tensor.to_dict() for tensor in self.tensors],
        }


def scan(
    *paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    only: str | Iterable[str] = (),
    per_channel: bool = False,
    channel_axis: int | None = None,
    journal: str | os.PathLike[str] | None = None,
    cluster: Any = None,
    processes: int = 1,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
) -> ScanResult:
    """Merge the statistics of many files, and name those that are damaged or stand out.

    >>> [os.path.basename(file) for file in scan("examples/diverging_run").flagged]
    ['epoch_5.pt', 'epoch_6.pt', 'epoch_7.pt', 'epoch_8.pt']

    Each path is a folder, a file, a glob or a URL, or a list of these. Up to `processes` processes
    share the files, under multiprocessing's usual rules.
    """
    judge = Judge(Ignore(ignore))
    named = [
        os.fsdecode(p)
        for group in paths
        for p in ([group] if isinstance(group, str | os.PathLike) else group)
    ]
    axis = channel_axis if channel_axis is not None else "auto" if per_channel else None
    wanted = Wanted((only,) if isinstance(only, str) else tuple(only), axis)
    kept_in = None if journal is None else os.fspath(journal)
    files = _files(named, kept_in, judge.others)
    with journals.opened(kept_in, files, wanted) as records:
        due = [(place, file) for place, file in enumerate(files) if not records.has(place)]
        with on_cluster(cluster), closing(read_files(due, wanted, processes)) as lines:
            _keep(lines, records, dict(due), progress)
        judge.learn(records)
        size = number = 0
        for file, record in zip(files, records, strict=True):
            judge.judge(without_secrets(file.path), record)
            if not record.get("other"):
                size, number = size + file.size, number + 1
    if not number:
        raise _no_files(named, judge.others)
    if wanted.only and judge.sound and not judge.fields:
        hint = "`trainvet show` on one of the files lists its paths."
        raise NoMatchError(f"no path matches {listing(wanted.only)}", hint)
    tensors = tuple(merged for merged in judge.fields.values() if merged.dtype)
    findings = sorted(
        [*judge.findings, *judge.summing_up()], key=lambda f: SEVERITIES.index(f.severity)
    )
    return ScanResult(
        findings=tuple(findings),
        ignored=judge.ignored,
        coverage=Coverage(
            (Count("file", number, number + len(judge.others)),),
            (*judge.skipped(), *_without_channels(tensors, wanted)),
        ),
        paths=tuple(map(without_secrets, named)),
        files=number,
        size=size,
        from_journal=len(files) - len(due),
        flagged=tuple(judge.flagged),
        tensors=tensors,
    )


def _keep(
    lines: Iterable[tuple[int, bytes]],
    records: journals.Journal,
    due: dict[int, FileInfo],
    progress: Progress | None,
) -> None:
    done, total, failures = 0, sum(file.size for file in due.values()), 0
    for place, line in lines:
        records.add(place, line)
        done += due[place].size
        if progress:
            progress(done, total)
        if not (failure := network_failure_in(line)):
            failures = 0
        elif place not in records.failed_before:  # or a run of bad files could never be passed
            failures += 1
            if failures == FAILURES_OF_AN_OUTAGE:
                _, reason, hint = failure
                message = f"{reason}; {failures} files in a row failed, so the scan has stopped"
                hint += " With --journal, it goes on from here."
                raise NetworkError(message, hint, due[place].path)


def _files(named: list[str], journal: str | None, others: list[str]) -> list[FileInfo]:
    found: dict[str, FileInfo] = {}
    journal = journal and key_of(journal)
    for path in named:
        for file in list_files(path):
            key = file.path if is_url(file.path) else key_of(file.path)
            if key == journal:
                continue
            if not without_secrets(file.path).lower().endswith(_NEVER_DATA):
                found.setdefault(key, file)
            elif file.path == path:  # an index stays the same when its shards change
                found.setdefault(key, file._replace(version=""))
            else:
                others.append(without_secrets(file.path))
    if not found:
        raise _no_files(named, others)
    # The journal keeps no queries, so it cannot tell apart URLs that differ only in them.
    names = Counter(without_secrets(key) for key in found if is_url(key))
    return [
        file._replace(version="") if names[without_secrets(key)] > 1 else file
        for key, file in sorted(found.items())
    ]


def _no_files(named: list[str], others: list[str]) -> TrainvetError:
    hint = f"It has only {listing(others)}." if others else "Name a folder, files, a glob or a URL."
    return NotFoundError("there is no file of tensors to scan", hint, listing(named) or None)


def _without_channels(tensors: Sequence[Merged], wanted: Wanted) -> Iterator[Skipped]:
    names = [path_text(t.path) for t in tensors if len(t.shape) > 1 and not t.by_channel]
    if wanted.channel_axis is not None and names:
        yield Skipped(
            "channels", f"sparse, or without such an axis of up to 1,024: {listing(names)}"
        )
    if partial := [
        f"{path_text(t.path) or '(the whole)'} ({t.files_by_channel:,} of {t.measured:,} files)"
        for t in tensors
        if 0 < t.files_by_channel < t.measured
    ]:
        reason = "only files with the commonest number of them count"
        yield Skipped("channels", f"{reason}: {listing(partial)}")
