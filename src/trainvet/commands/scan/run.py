"""`scan`: the merged statistics of many files, and those that are damaged or stand out."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from trainvet.checks.scans import CHECKS
from trainvet.commands.scan.channels import skipped_channels
from trainvet.commands.scan.checking import FoldedOutcomes, RecordChecker, merge_records
from trainvet.commands.scan.files import Series, find_files
from trainvet.commands.scan.folders import CheckpointFolders
from trainvet.commands.scan.journal import open_journal
from trainvet.commands.scan.reading import read_records
from trainvet.commands.scan.records import Options
from trainvet.core.errors import NoMatchError, NotFoundError, TrainvetError
from trainvet.core.text import MAX_LISTED_FILES, count, listing
from trainvet.core.urls import file_name, is_url, labels, without_secrets
from trainvet.findings import Count, Ignore, Result, Skipped, Verdict, common_fields
from trainvet.parallel.cluster import on_cluster
from trainvet.parallel.tasks import Progress
from trainvet.sources import holds_no_tensors, is_gone, log_error
from trainvet.stats.across_files.file_set import MAX_PATHS
from trainvet.stats.across_files.path_stats import PathStats


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ScanResult(Result):
    """What `scan` returns.

    Attributes:
        paths: The folders, files, globs and URLs that were given.
        files: The number of tensor files, with those that could not be read.
        size: Their total size in bytes.
        from_journal: How many files were not read again, since the journal had them.
        flagged: Every file with an error or a warning.
        tensors: The usual `dtype` and `shape` at each `path`, the `count` of files that have it,
            and their merged `stats` and `channels`.
    """

    command = "scan"
    paths: tuple[str, ...]
    files: int
    size: int
    from_journal: int
    flagged: tuple[str, ...]
    tensors: tuple[PathStats, ...]

    def _verdict(self) -> Verdict:
        if not (flagged := len(self.flagged)):
            return super()._verdict()
        files, verb = count(self.files, "file"), "needs" if flagged == 1 else "need"
        return super()._verdict()._replace(detail=f"{flagged:,} of {files} {verb} a look.")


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

    Args:
        *paths: Folders, files, globs or URLs, or lists of these.
        only: Globs of the paths to read within each file. By default all are read.
        per_channel: Also compute each channel's statistics.
        channel_axis: The axis of the channels, if not the usual one. It implies `per_channel`.
        journal: A file that keeps each result, so that a later scan reads only what changed.
        cluster: A dask scheduler's address or file, or a `Client`, to read on.
        processes: How many processes may read, under multiprocessing's usual rules.
        ignore: Findings to leave out, each as `CODE` or `CODE:GLOB`.
        progress: Called with the bytes read so far and their total.

    Returns:
        The merged statistics and the findings. A file that cannot be read is a finding.
    """
    rules = Ignore(ignore)
    groups = ([group] if isinstance(group, str | os.PathLike) else group for group in paths)
    given = [os.fsdecode(path) for group in groups for path in group]
    axis = channel_axis if channel_axis is not None else "auto" if per_channel else None
    options = Options((only,) if isinstance(only, str) else tuple(only), axis)
    journal = None if journal is None else os.fspath(journal)
    files, others, folders = find_files(given, journal)
    if not files:
        raise _no_files(given, others)
    series, sizes, deleted, checkpoints = Series(), [], [], CheckpointFolders(folders)
    names = labels([*(path for path in given if is_url(path)), *(file.path for file in files)])
    with open_journal(journal, files, options) as records:
        from_journal = len(files) - len(records.missing())
        with on_cluster(cluster), closing(read_records(records, processes, progress)) as read:
            file_set = merge_records(series.noting(read))
        checker, folded = RecordChecker(file_set, series), FoldedOutcomes(rules, file_set)
        for file, record in zip(files, records, strict=True):
            if record.get("other") and not series.expects_tensors(record):
                others.append(names[file.path])
            elif "error" in record and file.size and file.path not in given and is_gone(file.path):
                deleted.append(names[file.path])  # as a running job prunes old checkpoints
            else:
                name, is_part = names[file.path], checkpoints.is_part(file.path)
                folded.add(name, checker.check(name, record, is_part))
                sizes.append(file.size)
    for folder, found in checkpoints.outcomes(list(folded.flagged)):
        folded.add(folder, found)
    if not sizes:
        raise _no_files(given, others)
    if options.only and file_set.count and not file_set.paths:
        hint = "`trainvet show` on one of the files lists its paths."
        raise NoMatchError(f"no path matches {listing(options.only)}", hint)
    tensors = tuple(stats for stats in file_set.paths.values() if stats.dtype)
    outcomes = list(folded)
    outcomes += _skipped_files(others, deleted)
    if len(file_set.paths) == MAX_PATHS:
        reason = f"only the first {MAX_PATHS:,} paths were merged and compared"
        outcomes.append(Skipped("values", reason))
    outcomes += CHECKS.run(file_set)
    if axis is not None:
        outcomes += skipped_channels(tensors)
    found_files = len(sizes) + len(others) + len(deleted)
    common = common_fields(outcomes, rules, Count("file", len(sizes), found_files))
    common["ignored"] += folded.ignored
    return ScanResult(
        **common,
        paths=tuple(map(without_secrets, given)),
        files=len(sizes),
        size=sum(sizes),
        from_journal=from_journal,
        flagged=tuple(folded.flagged),
        tensors=tensors,
    )


def _skipped_files(others: list[str], deleted: list[str]) -> Iterator[Skipped]:
    if others:
        in_doubt = [name for name in others if not holds_no_tensors(file_name(name))]
        ordered = list(dict.fromkeys([*in_doubt, *others]))
        names = listing(ordered, max(3, min(len(in_doubt), MAX_LISTED_FILES)))
        yield Skipped("files", f"not in a supported format: {names}")
    if deleted:
        yield Skipped("files", f"gone since the folder was listed: {listing(deleted)}")


def _no_files(paths: list[str], others: list[str]) -> TrainvetError:
    hint = f"It has only {listing(others)}." if others else "Name a folder, files, a glob or a URL."
    error = NotFoundError("there is no file of tensors to scan", hint, listing(paths) or None)
    return log_error(paths[0], error) if len(paths) == 1 and others else error
