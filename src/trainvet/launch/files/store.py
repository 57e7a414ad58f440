"""Which files are the user's, and the private copies that stand in for them."""

import os
import posix
import stat
from collections import deque
from contextlib import suppress

from trainvet.launch.files import disk
from trainvet.launch.files.journal import Journal
from trainvet.launch.files.ledger import Ledger
from trainvet.launch.files.view import Place
from trainvet.user_code.guards.file_changes import Action
from trainvet.user_code.guards.file_kinds import is_in_a_cache, is_within

# Some projects keep their checkpoints in ~/.cache, with side files.
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pth.tar", ".distcp")
_COPY_AT_ONCE_BYTES = 1 << 24  # a larger file is copied only when it is read
_COPY_BUDGET_BYTES = 1 << 29  # for all the files that are opened for writing but may only be read
_MAX_SPARES = 500
_MAX_SPARE_BYTES = 1 << 27


def folder_in(session: str) -> str:
    """Return the part of the session folder that belongs to the guard."""
    return os.path.join(session, "files")


class Store:
    def __init__(self, session: str) -> None:
        self.session = os.path.realpath(session)
        self.journal = Journal(folder_in(self.session))
        self._ledger = self.journal.read()
        self._is_cache: dict[str, bool] = {}  # by folder
        self._has_checkpoints: dict[str, bool] = {}

    def holds(self, actual: str) -> bool:
        return is_within(actual, self.session)

    def is_ours(self, actual: str) -> bool:
        return self.holds(actual) or self._ledger.is_made(actual)

    def is_users(self, place: Place, *, even_in_a_cache: bool = False) -> bool:
        """Whether what exists at this place must stay as it is. A library may update its cache."""
        actual, mode = place.found(), place.mode
        if place.is_unguarded or self.is_ours(actual):
            return False
        if stat.S_ISDIR(mode):
            return even_in_a_cache or not self.is_cached(place) or bool(posix.listdir(actual))
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            return False
        if even_in_a_cache or actual != place.name or not self.is_cached(place):
            return True
        if (folder := os.path.dirname(actual)) not in self._has_checkpoints:
            names = posix.listdir(folder)
            self._has_checkpoints[folder] = any(n.endswith(_CHECKPOINT_SUFFIXES) for n in names)
        return self._has_checkpoints[folder]

    def is_cached(self, place: Place) -> bool:
        """Whether it is in a library's cache. A folder with the script's checkpoints is none."""
        folder = os.path.dirname(place.name)
        if folder not in self._is_cache:
            self._is_cache[folder] = is_in_a_cache(place.name, self._ledger.project)
        return self._is_cache[folder] and folder not in self._ledger.tensor_folders

    def is_too_large_to_copy(self, place: Place) -> bool:
        if not (stat.S_ISREG(place.mode) and self.is_users(place, even_in_a_cache=True)):
            return False
        return self._ledger.copied_bytes + posix.stat(place.found()).st_size > _COPY_BUDGET_BYTES

    def note_write(self, place: Place, **facts: bool) -> None:
        """The facts are fields of `Write`."""
        if not place.is_unguarded:
            in_cache = self.is_cached(place) and not facts.get("saves_tensors")
            self.journal.record(Ledger.write, place.name, in_cache=in_cache, **facts)

    def new_path(self, name: str) -> str:
        """Return a private path with the same file name, from which writers take the format."""
        folder = os.path.join(folder_in(self.session), posix.urandom(8).hex())
        posix.mkdir(folder)
        return os.path.join(folder, os.path.basename(name))

    def copy(self, place: Place, action: Action) -> str:
        """Put a private file in place of the user's. Call `fill` before it is read."""
        source, copy = place.found(), self.new_path(place.name)
        status = posix.stat(source)
        size = 0 if action == "overwrite" else status.st_size
        disk.make_blank(copy, size, status)
        if size:
            self.journal.record(Ledger.leave_unfilled, copy, source, size)
        if size <= _COPY_AT_ONCE_BYTES:
            self.fill(copy)
        self.journal.record(Ledger.protect, source, action, copy)
        self.journal.record(Ledger.redirect, place.name, copy)
        return copy

    def fill(self, copy: str, *, discard: bool = False) -> None:
        """Give a copy the bytes that it still lacks. With `discard`, it will never need them."""
        if copy not in self._ledger.unfilled:
            return
        with self.journal.locked():
            if lack := self._ledger.unfilled.get(copy):
                if not discard:
                    disk.fill(copy, *lack)
                self.journal.record(Ledger.fill, copy, 0 if discard else lack[1])

    def keep_spares(self, actual: str) -> None:
        """Copy a file or a folder's files that the script moves away, as far as the limits allow.

        After `mv train.log old.log`, a shell may go on with `> train.log`. The move was only
        recorded and the shell is not guarded, so the guard would lose what a real run keeps.
        """
        queue = deque([actual])
        for _ in range(_MAX_SPARES - len(self._ledger.spares)):
            if not queue:
                return
            with suppress(OSError):
                status = posix.lstat(path := queue.popleft())
                has_room = self._ledger.spare_bytes + status.st_size <= _MAX_SPARE_BYTES
                if stat.S_ISDIR(status.st_mode):
                    queue.extend(os.path.join(path, name) for name in posix.listdir(path))
                elif stat.S_ISREG(status.st_mode) and has_room and not self.is_ours(path):
                    disk.copy(path, spare := self.new_path(path))
                    self.journal.record(Ledger.keep_spare, path, spare, status.st_size)
