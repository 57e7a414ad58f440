"""The guard in each Python process of the command. It imports little, since every one pays."""

import errno
import os
import stat
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from trainvet.launch.files.calls import Calls
from trainvet.launch.files.ledger import Ledger
from trainvet.launch.files.libraries import patch_libraries
from trainvet.launch.files.overlay import Overlay
from trainvet.launch.files.view import View
from trainvet.user_code.guards.file_changes import AUDIT_EVENTS, Action, audited_changes

_TEMPFILE_EVENTS = ("tempfile.mkstemp", "tempfile.mkdtemp")
# Their first argument is the path. A hard link would let later writes through.
_STATUS_EVENTS = ("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr", "os.link")
# rmtree goes on to call the patched functions.
_EVENTS = frozenset({*AUDIT_EVENTS, *_STATUS_EVENTS, *_TEMPFILE_EVENTS} - {"shutil.rmtree"})
_CREATING = ("create", "replace")
# Python's import system writes only .pyc files.
_TRUSTED_CALLERS = (__name__.rpartition(".")[0], "importlib._bootstrap", "_frozen_importlib")

_overlay: Overlay | None = None


def install(folder: str) -> None:
    """Guard the files from now on. `folder` is the one that `outside.guard_files` was given."""
    global _overlay
    if _overlay is None:
        _overlay = Overlay(folder)
        calls = Calls(_overlay)
        calls.install()
        _add_audit_hook(_overlay)
        patch_libraries(_overlay, calls)


def mark_rehearsed() -> None:
    """Say that what any process writes from now on comes from a run that was cut short."""
    if _overlay and _overlay.journal.read().marked_at_ns is None:
        _overlay.journal.record(Ledger.mark, time.time_ns())


def written() -> list[str]:
    """Return the files that the script has written and still sees, the newest last.

    Links, temporary files and what libraries have cached are left out.
    """
    if _overlay is None:
        return []
    with _overlay.journal.locked():
        ledger = _overlay.journal.ledger
        return [
            name
            for name, write in ledger.writes.items()
            if not (write.in_cache or name.endswith(".lock"))
            and not ledger.is_temporary(name)
            and os.path.isfile(name)
            and not os.path.islink(name)
        ]


def _add_audit_hook(overlay: Overlay) -> None:
    """Note temporary files, and refuse changes that bypass the patches, as `posix.remove` does."""
    store, journal = overlay.store, overlay.journal
    real_files = View(journal, store.session, follows_redirects=False)

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event in _TEMPFILE_EVENTS:
            with suppress(OSError):  # tempfile is about to meet the same error
                place = overlay.view.locate(os.fsdecode(arguments[0]), follow=False)
                journal.record(Ledger.make_temporary, place.name)
            return
        caller = sys._getframe().f_back
        if caller and str(caller.f_globals.get("__name__")).startswith(_TRUSTED_CALLERS):
            return
        changes: Iterable[tuple[Action, Any, int | None]] = [("change", arguments[0], None)]
        if event not in _STATUS_EVENTS:
            changes = audited_changes(event, arguments)
        for action, path, dir_fd in changes:
            if not isinstance(path, int):
                creates = arguments[2] & os.O_CREAT if event == "open" else action in _CREATING
                check(action, os.fsdecode(path), dir_fd, bool(creates))

    def check(action: Action, path: str, dir_fd: int | None, creates: bool) -> None:
        follow = action in ("overwrite", "append to", "change")
        real_files.refresh()
        try:
            place = real_files.locate(path, dir_fd, follow=follow)
        except OSError:
            return
        if place.is_unguarded or (follow and stat.S_ISDIR(place.mode)):
            return
        if not place.mode:
            if creates:
                journal.record(Ledger.make, place.name)
                store.note_write(place, appends=action == "append to")
        elif action != "create" and store.is_users(place):
            journal.record(Ledger.protect, place.name, action)
            raise PermissionError(errno.EACCES, f"trainvet does not let a script {action}", path)

    sys.addaudithook(on_event)
