"""The guard's part in the parent: setting up, cleaning up, and saying what happened to files."""

import filecmp
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from trainvet.launch.files import disk
from trainvet.launch.files.journal import Journal
from trainvet.launch.files.ledger import Ledger
from trainvet.launch.files.leftovers import leftovers
from trainvet.launch.files.programs import write_shims
from trainvet.launch.files.snapshot import Snapshot, Stamp, take_snapshot
from trainvet.launch.files.store import folder_in
from trainvet.user_code.guards.file_changes import Action
from trainvet.user_code.guards.file_kinds import (
    is_compiled_code,
    is_in_a_cache,
    is_unfinished,
    is_within,
    parents,
)


class Protected(NamedTuple):
    path: str
    action: Action  # the first thing that the script would have done to it


@dataclass(frozen=True)
class FileReport:
    """Paths in the working folder come first, and are relative to it. All are sorted."""

    created: tuple[str, ...] = ()  # new files that are left
    removed: tuple[str, ...] = ()  # new checkpoints and their side files, which were taken away
    protected: tuple[Protected, ...] = ()  # existing files that were kept from the script's changes
    changed: tuple[str, ...] = ()  # existing files that some other program changed or deleted
    is_complete: bool = True  # whether all of the working folder was searched for such changes


@dataclass
class FileGuard:
    environment: dict[str, str]  # to add to the command's
    report: FileReport = FileReport(is_complete=False)  # set when the block is left


@contextmanager
def guard_files(folder: str, hidden: Iterable[str] = ()) -> Iterator[FileGuard]:
    """Enter this before the command starts, and leave it when all its processes are dead.

    Args:
        folder: The session folder, which exists. All in it may be written freely.
        hidden: Real paths that the command does not see, as if it had deleted them.
    """
    session, project = os.path.realpath(folder), os.getcwd()
    os.mkdir(own := folder_in(session))
    Journal.create(own)
    journal = Journal(own)
    journal.record(Ledger.start, project)
    for name in hidden:
        journal.record(Ledger.redirect, name, None)
    write_shims(shims := os.path.join(own, "bin"), session)
    path = os.pathsep.join([shims, *os.get_exec_path()])
    guard = FileGuard({"PATH": path, "GIT_OPTIONAL_LOCKS": "0"})  # or `git status` writes its index
    before = take_snapshot(project, lambda path: path == session)
    try:
        yield guard
    finally:
        ledger = journal.read()
        with _putting_off_signals():
            removed = _clean_up(ledger, before)
        after = take_snapshot(project, lambda path: path == session or path in before.left_out)
        guard.report = _report(ledger, removed, before, after)


def clean_up(folder: str) -> None:
    """Remove the new checkpoints, in place of a parent that was killed inside `guard_files`."""
    _clean_up(Journal(folder_in(os.path.realpath(folder))).read(), Snapshot())


@contextmanager
def _putting_off_signals() -> Iterator[None]:
    """Block signals, so that a second Ctrl-C does not leave half a checkpoint."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _clean_up(ledger: Ledger, before: Snapshot) -> set[str]:
    """Remove what the command made and must not leave. Return the part that is worth telling."""
    made = {path for path in ledger.made if os.path.lexists(path)}
    scratch = {path for path in made if ledger.is_temporary(path) or _is_scratch(ledger, path)}
    checkpoints = leftovers(ledger, made - scratch)
    users = set(before.files.values())
    for path in _outermost(scratch | checkpoints):
        _remove_tree(path, users)
    for path in sorted(made, reverse=True):
        with suppress(OSError):
            os.rmdir(path)
    _put_back_spares(ledger)
    return _outermost({path for path in checkpoints if not os.path.lexists(path)})


def _is_scratch(ledger: Ledger, path: str) -> bool:
    if write := ledger.writes.get(path):
        return (is_unfinished(path) or path.endswith((".lock", ".pid"))) and not write.in_cache
    # The script has moved the user's folder that it is in, so it is not where the script wants it.
    return any(folder in ledger.name_of for folder in parents(path)) and not os.path.isdir(path)


def _remove_tree(path: str, users: set[Stamp]) -> None:
    """Remove a path and all below it, except a user's file that another program has moved there."""
    with suppress(OSError):
        if os.path.isdir(path) and not os.path.islink(path):
            for name in os.listdir(path):
                _remove_tree(os.path.join(path, name), users)
        if Stamp.of(status := os.lstat(path)) not in users or status.st_nlink > 1:
            disk.remove(path)


def _put_back_spares(ledger: Ledger) -> None:
    """Put a spare beside each file that lost bytes. A real run may have written it, so it stays."""
    for path, spare in ledger.spares.items():
        with suppress(OSError):
            with open(spare, "rb") as old, open(path, "rb") as new:
                is_lost = old.read() != new.read(old.tell())
            if is_lost and not os.path.lexists(beside := f"{path}.before-trainvet"):
                disk.copy(spare, beside)


def _report(ledger: Ledger, removed: set[str], before: Snapshot, after: Snapshot) -> FileReport:
    left_out = before.left_out | after.left_out
    own_output = _own_output()
    differing = {
        path
        for path in before.files.keys() | after.files.keys()
        if before.files.get(path) != (stamp := after.files.get(path))
        and left_out.isdisjoint(parents(path))
        and not (stamp and stamp.inode in own_output)
    }
    new = differing - before.files.keys()
    created = new | {p for p in ledger.made if os.path.lexists(p) and not os.path.isdir(p)}
    changed = {path for path in differing - new if not is_in_a_cache(path, ledger.project)}
    protected = ledger.protected.keys() - new - changed
    protected = _outermost({path for path in protected if _is_worth_telling(ledger, path)})

    def shown(path: str) -> str:
        return os.path.relpath(path, ledger.project) if is_within(path, ledger.project) else path

    def ordered(paths: Iterable[str]) -> list[str]:
        return sorted(paths, key=lambda path: (not is_within(path, ledger.project), path))

    def listed(paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(shown, ordered(paths)))

    return FileReport(
        created=listed(path for path in created if not _is_noise(path)),
        removed=listed(removed),
        protected=tuple(Protected(shown(p), ledger.protected[p]) for p in ordered(protected)),
        changed=listed(changed),
        is_complete=not left_out,
    )


def _is_noise(path: str) -> bool:
    return is_compiled_code(path) or path.endswith(".lock")


def _is_worth_telling(ledger: Ledger, path: str) -> bool:
    """Whether the script really changed it, since a file opened for writing may only be read."""
    if _is_noise(path):
        return False
    copy = ledger.copies.get(path)
    if ledger.protected[path] != "change" or copy is None or copy in ledger.unfilled:
        return True
    try:
        return os.stat(path).st_mode != os.stat(copy).st_mode or not filecmp.cmp(path, copy)
    except OSError:
        return True


def _own_output() -> set[int]:
    """Return the inodes of the files that the user has sent trainvet's own output to."""
    inodes = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            inodes.add(os.fstat(descriptor).st_ino)
    return inodes


def _outermost(paths: set[str]) -> set[str]:
    return {path for path in paths if paths.isdisjoint(parents(path))}
