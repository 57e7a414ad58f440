"""Looking up a path as the script sees it: the real files, with the ledger's redirects on top."""

import errno
import os
import posix
import stat
from typing import NamedTuple

from trainvet.launch.files import disk
from trainvet.launch.files.journal import Journal
from trainvet.user_code.guards.file_kinds import is_within, parents

_MAX_LINKS = 40  # as in Linux
_MAX_CACHED_FOLDERS = 10_000


class Place(NamedTuple):
    name: str
    actual: str | None  # None if the script has deleted it
    default: str  # where it would be without a redirect of its own
    is_redirected: bool = False  # so the system would not find it by the path that was given
    is_unguarded: bool = False  # a device, or part of the session folder

    @property
    def mode(self) -> int:
        """Its `st_mode`, or 0 if the script sees nothing here."""
        return disk.mode_of(self.actual)

    def found(self) -> str:
        if self.actual is None:
            raise disk.error(errno.ENOENT)
        return self.actual


class View:
    """Resolves paths. With `follows_redirects=False`, as a call that bypasses the guard would."""

    def __init__(self, journal: Journal, session: str, *, follows_redirects: bool = True) -> None:
        self._journal, self._session = journal, session
        self._redirects = journal.ledger.redirects if follows_redirects else {}
        self._name_of = journal.ledger.name_of if follows_redirects else {}
        self._folders: dict[str, Place] = {}
        self._position = journal.position

    def locate(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> Place:
        """Return the place of a path, or raise the system's error if its folder does not exist."""
        self._journal.read()
        if self._position != self._journal.position or len(self._folders) > _MAX_CACHED_FOLDERS:
            self.refresh()
        if not path:
            raise disk.error(errno.ENOENT)
        if not path.startswith("/"):
            start = posix.getcwd() if dir_fd is None else disk.path_of_descriptor(dir_fd)
            path = f"{self.name_of(start)}/{path}"
        return self._walk(path.rstrip("/") or "/", follow, 0)

    def refresh(self) -> None:
        """Look at the folders again, since other programs may have changed links."""
        self._folders, self._position = {}, self._journal.position

    def name_of(self, actual: str) -> str:
        """Return the script's name for an actual folder."""
        if self._name_of:
            for folder in (actual, *parents(actual)):
                if name := self._name_of.get(folder):
                    return name + actual[len(folder) :]
        return actual

    def names_in(self, folder: Place) -> list[str]:
        entries = dict(self._redirects.get(folder.name, ()))
        names = [name for name in posix.listdir(folder.found()) if name not in entries]
        return names + [name for name, actual in entries.items() if disk.mode_of(actual)]

    def _walk(self, path: str, follow: bool, links: int) -> Place:
        if path == "/":
            return Place(path, path, path)
        head, _, base = path.rpartition("/")
        folder = self._folder(head or "/", links)
        if base in ("", "."):
            return folder
        if base == ".." and not folder.is_unguarded:
            return _reached(self._folder(os.path.dirname(folder.name), links), through=folder)
        name = f"{folder.name.rstrip('/')}/{base}"
        default = f"{folder.found().rstrip('/')}/{base}"
        if self._is_unguarded(name):
            return Place(name, default, default, folder.is_redirected, is_unguarded=True)
        entries = self._redirects.get(folder.name, {})
        actual = entries.get(base, default)
        place = Place(name, actual, default, folder.is_redirected or actual != default)
        if not (follow and stat.S_ISLNK(place.mode)):
            return place
        if links == _MAX_LINKS:
            raise disk.error(errno.ELOOP)
        target = os.path.join(folder.name, posix.readlink(place.found()))
        return _reached(self._walk(target.rstrip("/") or "/", True, links + 1), through=place)

    def _folder(self, path: str, links: int) -> Place:
        folders = self._folders  # another thread may start a new cache meanwhile
        if (place := folders.get(path)) is None:
            place = self._walk(path, True, links)
            if not stat.S_ISDIR(posix.stat(place.found()).st_mode):
                raise disk.error(errno.ENOTDIR)
            folders[path] = place
        return place

    def _is_unguarded(self, name: str) -> bool:
        if name.startswith(("/dev/", "/proc/", "/sys/")) and not is_within(name, "/dev/shm"):
            return True
        return name.startswith(self._session) and is_within(name, self._session)


def _reached(place: Place, through: Place) -> Place:
    return place._replace(is_redirected=True) if through.is_redirected else place
