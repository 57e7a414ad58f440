"""Stop the user's code before it replaces, changes, moves or deletes a file that was there before.

This guards against accidents, and is no sandbox. `file_changes` says which changes are seen.
"""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from trainvet.user_code.guards.file_changes import Change, observe_changes
from trainvet.user_code.guards.file_kinds import is_in_a_cache, is_named_like_a_log
from trainvet.user_code.guards.stopping import Stopper, stack
from trainvet.user_code.tracebacks import main_guard_advice

_DISPOSABLE = (".lock", ".pid", ".pyc")


@contextmanager
def protect_files(what: str, *, only_in_imports: bool = False) -> Iterator[None]:
    """Raise a UserCodeError, in place of the block's first change to an existing file.

    Args:
        what: A phrase such as "importing train.py".
        only_in_imports: Let the block's own code change files, but not a module that it imports.
    """
    folder = os.getcwd()
    with Stopper() as stopper, observe_changes(_Guard(what, only_in_imports, stopper).check):
        try:
            yield
        finally:
            if stopper.error:
                os.chdir(folder)  # the script did not get to change back


@dataclass
class _Guard:
    what: str
    only_in_imports: bool
    stopper: Stopper
    created: set[Path] = field(default_factory=set)
    # Threads that ran before belong to the caller's program, such as a notebook's kernel.
    other_threads: set[int | None] = field(
        default_factory=lambda: {t.ident for t in threading.enumerate()} - {threading.get_ident()}
    )
    process: int = field(default_factory=os.getpid)

    def check(self, change: Change) -> None:
        if threading.get_ident() in self.other_threads and os.getpid() == self.process:
            return
        # Writing follows a link, while renaming and deleting act on the link itself.
        folder, name = os.path.split(change.path.rstrip(os.sep))
        path = Path(os.path.realpath(folder), name)
        if change.action in ("overwrite", "append to", "change") or name == os.pardir:
            path = Path(os.path.realpath(path))
        if not os.path.lexists(path):
            if change.action not in ("move", "delete"):
                self.created.add(path)
        elif change.action != "create" and (lost := self._first_loss(path, change)):
            self._stop(change, lost)

    def _first_loss(self, path: Path, change: Change) -> Path | None:
        if self.only_in_imports and not self.stopper.is_importing():
            return None
        if self._is_new(path):
            return None
        is_tree = change.action in ("move", "delete") and path.is_dir() and not path.is_symlink()
        for file in path.rglob("*") if is_tree else [path]:
            if not self._is_new(file) and _is_worth_keeping(file, change):
                return file
        return None

    def _is_new(self, path: Path) -> bool:
        return not self.created.isdisjoint([path, *path.parents])

    def _stop(self, change: Change, file: Path) -> None:
        shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        message = f"{self.what} was stopped before it could {change.action} {shown}"
        advice = f"{main_guard_advice()} If the file is a cache, write it only when it is missing."
        if os.getpid() != self.process:  # a forked child, whose exception would be printed raw
            raise SystemExit(f"trainvet: {message}")
        self.stopper.stop(message, advice)


def _is_worth_keeping(file: Path, change: Change) -> bool:
    try:
        status = file.stat()
    except OSError:
        return False
    if not stat.S_ISREG(status.st_mode) or not status.st_size or file.suffix in _DISPOSABLE:
        return False
    callers = {frame.f_globals.get("__name__") for frame in stack()}
    if "tempfile" in callers:  # cleaning up what it made, whenever the garbage is collected
        return False
    is_log = "logging" in callers or is_named_like_a_log(f"{file.parent.name}/{file.name}")
    if is_log and (change.action == "append to" or file.is_symlink()):
        return False
    # Some projects keep their checkpoints in ~/.cache.
    return change.saves_tensors or not is_in_a_cache(str(file), os.getcwd(), if_likely=True)
