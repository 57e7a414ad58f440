"""Making the script's changes without touching a file that was there before.

What the command has made is changed for real. What is the user's gets a private copy, or just a
redirect if it is moved or deleted. A new file is made in its real place if that is free.
"""

import errno
import os
import posix
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from trainvet.launch.files import disk
from trainvet.launch.files.ledger import Ledger, Write
from trainvet.launch.files.store import Store
from trainvet.launch.files.view import Place, View
from trainvet.user_code.guards.file_changes import action_of_open
from trainvet.user_code.guards.file_kinds import is_compiled_code, is_unfinished, is_within


class Overlay:
    """Its methods take places located inside `changing()`, and raise as the system does."""

    def __init__(self, session: str) -> None:
        self.store = Store(session)
        self.journal = self.store.journal
        self.view = View(self.journal, self.store.session)
        self._record = self.journal.record

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.journal.locked():
            self.view.refresh()
            yield

    def open(self, place: Place, flags: int, *, saves_tensors: bool = False) -> str:
        """Return the actual path to open with these flags."""
        action, mode = action_of_open(flags), place.mode
        if place.is_unguarded or (mode and (action == "create" or not stat.S_ISREG(mode))):
            return place.found()  # a pipe, or the system is going to refuse
        if not mode:
            if not flags & os.O_CREAT:
                raise disk.error(errno.ENOENT)
            actual = self._claim(place)
        elif action and self.store.is_users(place, even_in_a_cache=saves_tensors):
            _require_write_access(place.found())
            actual = self.store.copy(place, action)
        else:
            actual = place.found()
        if flags & os.O_TRUNC or not (flags & os.O_APPEND and flags & os.O_WRONLY):
            self.store.fill(actual, discard=bool(flags & os.O_TRUNC))
        self.store.note_write(place, saves_tensors=saves_tensors, appends=action == "append to")
        return actual

    def change_status(self, place: Place) -> str | None:
        """Return the actual path for chmod and the like, or None if the call is to be dropped."""
        if not (place.mode and self.store.is_users(place)):
            return place.found()
        return self.store.copy(place, "change") if stat.S_ISREG(place.mode) else None

    def place_for_link(self, place: Place) -> str:
        """Return the actual path at which to make a symbolic link."""
        if place.mode:
            raise disk.error(errno.EEXIST)
        self.store.note_write(place)
        return self._claim(place)

    def make_folder(self, place: Place, mode: int, *, must_be_new: bool) -> None:
        if place.mode:
            raise disk.error(errno.EEXIST)
        is_back = place.default == place.name and place.name not in self.journal.ledger.name_of
        if is_back and stat.S_ISDIR(disk.mode_of(place.name)):
            # It was deleted. Using it again lets other programs find the new files in it.
            for base in posix.listdir(place.name):
                self._record(Ledger.redirect, os.path.join(place.name, base), None)
            self._record(Ledger.stop_redirecting, place.name)
        else:
            posix.mkdir(self._claim(place), mode)
            self.store.note_write(place, must_be_new=must_be_new)

    def remove(self, place: Place, *, is_folder: bool) -> None:
        self._check_removal(place, is_folder)
        is_scrap = is_unfinished(place.name) or is_compiled_code(place.name)
        if self.store.is_users(place, even_in_a_cache=not is_scrap):
            _require_write_access(os.path.dirname(place.found()))
            self._record(Ledger.protect, place.found(), "delete")
        else:
            disk.remove(place.found())
        self._vacate(place)

    def link(self, source: Place, target: Place) -> None:
        if not source.mode:
            raise disk.error(errno.ENOENT)
        if target.mode or stat.S_ISDIR(source.mode):
            raise disk.error(errno.EEXIST if target.mode else errno.EPERM)
        write = self.journal.ledger.writes.get(source.name, Write())
        self.store.note_write(target, saves_tensors=write.saves_tensors)
        if self.store.is_users(source):  # a real link would let writes through to it
            self._record(Ledger.redirect, target.name, source.found())
            return
        self.store.fill(actual := source.found())
        link = self._claim(target, is_private=self.store.holds(actual))
        try:
            posix.link(actual, link, follow_symlinks=False)
        except OSError as error:
            if error.errno != errno.EXDEV or not self.store.holds(link):
                raise
            disk.copy(actual, link)

    def rename(self, source: Place, target: Place) -> None:
        status = posix.lstat(source.found())
        is_folder = stat.S_ISDIR(status.st_mode)
        if target.mode and os.path.samestat(status, posix.lstat(target.found())):
            return
        if is_folder and is_within(target.name, source.name):
            raise disk.error(errno.EINVAL)
        if target.mode:
            self._check_removal(target, is_folder)
        store, actual = self.store, source.found()
        if not (store.is_ours(source.default) or store.is_cached(source)):
            store.keep_spares(source.default)
        is_lost = bool(target.mode) and store.is_users(target)
        if is_lost:
            _require_write_access(os.path.dirname(target.found()))
            self._record(Ledger.protect, target.found(), "replace")
        replaced = target.found() if target.mode and not is_lost else None
        if store.is_ours(actual):
            self._move(actual, target, replaced, is_folder)
        elif not (store.is_users(source) or target.is_redirected) and store.is_cached(target):
            posix.rename(actual, target.default)  # such as a download that was resumed
        else:
            self._record(Ledger.protect, actual, "move")
            if replaced:
                disk.remove(replaced)
            self._record(Ledger.forget, target.name, replaced or "")
            self._record(Ledger.redirect, target.name, actual)
        self._record(Ledger.rename, source.name, target.name, is_folder, store.is_cached(target))
        self._vacate(source)

    def _move(self, actual: str, target: Place, replaced: str | None, is_folder: bool) -> None:
        """Really move what the command has made. What is private stays so, as it may be open."""
        self.store.fill(actual)
        is_private = self.store.holds(actual) and not target.is_unguarded
        if replaced and (self.store.holds(replaced) or not is_private):
            new = replaced
        else:
            if replaced:
                disk.remove(replaced)
            new = self._find_room(target, is_private)
        if self.store.holds(new):
            self.store.fill(new, discard=True)
            disk.move(actual, new)
        else:
            if not replaced:  # first, in case we are killed
                self._record(Ledger.make, new)
            posix.rename(actual, new)
        was_made = not replaced or self.store.is_ours(replaced)
        self._record(Ledger.forget, target.name, replaced or "")
        self._assign(target, new, is_made=was_made)
        if is_folder:
            self._record(Ledger.move_contents, actual, None if self.store.holds(new) else new)

    def _check_removal(self, place: Place, is_folder: bool) -> None:
        if stat.S_ISDIR(posix.lstat(place.found()).st_mode) != is_folder:
            raise disk.error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.view.names_in(place):
            raise disk.error(errno.ENOTEMPTY)

    def _claim(self, place: Place, *, is_private: bool = False) -> str:
        """Return where to make something new. It is recorded first, in case we are killed."""
        if place.actual and place.actual != place.default:  # another process is just making it
            return place.actual
        actual = self._find_room(place, is_private)
        self._assign(place, actual)
        return actual

    def _find_room(self, place: Place, is_private: bool) -> str:
        is_real_place = place.default == place.name and not is_private
        if (is_real_place or self.store.holds(place.default)) and not disk.mode_of(place.default):
            return place.default
        return self.store.new_path(place.name)

    def _assign(self, place: Place, actual: str, *, is_made: bool = True) -> None:
        if actual != place.default:
            self._record(Ledger.redirect, place.name, actual)
        elif place.actual != place.default:
            self._record(Ledger.stop_redirecting, place.name)
        if is_made and not (place.is_unguarded or self.store.holds(actual)):
            self._record(Ledger.make, actual)

    def _vacate(self, place: Place) -> None:
        self._record(Ledger.forget, place.name, place.found())
        if disk.mode_of(place.default):
            self._record(Ledger.redirect, place.name, None)
        elif place.actual != place.default:
            self._record(Ledger.stop_redirecting, place.name)


def _require_write_access(actual: str) -> None:
    if not posix.access(actual, os.W_OK):
        raise disk.error(errno.EACCES)
