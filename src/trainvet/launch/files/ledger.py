"""All that a command has done to files.

A *name* is an absolute path without links, as the script sees it. An *actual* path is where the
bytes are. The two differ only at and below a redirected name.
"""

import os
from typing import NamedTuple

from trainvet.user_code.guards.file_changes import Action
from trainvet.user_code.guards.file_kinds import is_within, parents


class Write(NamedTuple):
    """How a file was last written, or a folder was made."""

    after_mark: bool = False  # when the run was no longer what a real one would be
    in_cache: bool = False
    saves_tensors: bool = False
    appends: bool = False
    must_be_new: bool = False  # the script would have failed if this folder had been there


class Ledger:
    def __init__(self) -> None:
        self.project = ""  # the working folder
        self.marked_at_ns: int | None = None  # see `inside.mark_rehearsed`
        # By folder and file name: the actual path, or None for what is deleted. The path is a
        # private copy, or a file or folder of the user's that the script has moved.
        self.redirects: dict[str, dict[str, str | None]] = {}
        self.name_of: dict[str, str] = {}  # the reverse
        self.made: set[str] = set()  # actual paths, outside the session folder
        self.temporary: set[str] = set()  # names that `tempfile` chose
        self.writes: dict[str, Write] = {}  # by name, the newest last
        self.looked_for: set[str] = set()  # names that the script missed, and then wrote
        self.tensor_folders: set[str] = set()  # names of those that tensors were saved in
        self.protected: dict[str, Action] = {}  # by actual path, with the first action on it
        self.copies: dict[str, str] = {}  # the private copy of each protected file that has one
        self.unfilled: dict[str, tuple[str, int]] = {}  # copies that lack their source's bytes
        self.copied_bytes = 0
        self.spares: dict[str, str] = {}  # by the actual path of a file that the script has moved
        self.spare_bytes = 0

    def is_made(self, actual: str) -> bool:
        return actual in self.made or not self.made.isdisjoint(parents(actual))

    def is_temporary(self, name: str) -> bool:
        return name in self.temporary or not self.temporary.isdisjoint(parents(name))

    # The rest are updates, for `Journal.record`.

    def start(self, project: str) -> None:
        self.project = project

    def mark(self, time_ns: int) -> None:
        self.marked_at_ns = self.marked_at_ns or time_ns

    def redirect(self, name: str, actual: str | None) -> None:
        folder, base = os.path.split(name)
        entries = self.redirects.setdefault(folder, {})
        self._drop_reverse(name, entries.get(base))
        entries[base] = actual
        if actual:
            self.name_of[actual] = name

    def stop_redirecting(self, name: str) -> None:
        folder, base = os.path.split(name)
        entries = self.redirects.get(folder, {})
        self._drop_reverse(name, entries.pop(base, None))
        if not entries:
            self.redirects.pop(folder, None)

    def make(self, actual: str) -> None:
        self.made.add(actual)

    def make_temporary(self, name: str) -> None:
        self.temporary.add(name)

    def write(self, name: str, /, **facts: bool) -> None:
        self.writes.pop(name, None)
        self.writes[name] = write = Write(self.marked_at_ns is not None, **facts)
        if write.saves_tensors:
            self.tensor_folders.add(os.path.dirname(name))

    def look_for(self, name: str) -> None:
        self.looked_for.add(name)

    def protect(self, actual: str, action: Action, copy: str | None = None) -> None:
        if self.protected.get(actual, "change") == "change":  # the vaguest gives way
            self.protected[actual] = action
        if copy:
            self.copies[actual] = copy

    def leave_unfilled(self, copy: str, source: str, size: int) -> None:
        self.unfilled[copy] = (source, size)

    def fill(self, copy: str, size: int) -> None:
        self.unfilled.pop(copy, None)
        self.copied_bytes += size

    def keep_spare(self, actual: str, spare: str, size: int) -> None:
        self.spares.setdefault(actual, spare)
        self.spare_bytes += size

    def forget(self, name: str, actual: str) -> None:
        """Nothing has this name any more."""
        self.made.discard(actual)
        self.temporary.discard(name)
        self.writes.pop(name, None)
        for base in list(self.redirects.get(name, ())):
            self.stop_redirecting(os.path.join(name, base))

    def rename(self, old: str, new: str, is_folder: bool, in_cache: bool) -> None:
        """Carry over what is known about a name and all below it."""
        for name in [n for n in self.writes if is_within(n, old)] if is_folder else [old]:
            if write := self.writes.pop(name, None):
                self.writes.pop(renamed := new + name[len(old) :], None)
                self.writes[renamed] = write._replace(in_cache=in_cache)
        for folder in [f for f in self.redirects if is_within(f, old)] if is_folder else []:
            for base, actual in list(self.redirects[folder].items()):
                self.stop_redirecting(os.path.join(folder, base))
                self.redirect(os.path.join(new + folder[len(old) :], base), actual)

    def move_contents(self, old: str, new: str | None) -> None:
        """A folder that the command made has really moved. None is for the session folder."""
        inside = {actual for actual in self.made if is_within(actual, old)}
        self.made -= inside
        if new:
            self.made |= {new + actual[len(old) :] for actual in inside}

    def _drop_reverse(self, name: str, actual: str | None) -> None:
        if actual and self.name_of.get(actual) == name:
            del self.name_of[actual]
