"""The functions of `os` and `io` that take a path, as they work on an overlay.

Each has the signature of its original, to which it leaves all that the guard has no part in.
"""

import functools
import os
import posix
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from trainvet.launch.files import disk
from trainvet.launch.files.ledger import Ledger
from trainvet.launch.files.overlay import Overlay
from trainvet.launch.files.patches import Listing, patch_python
from trainvet.launch.files.view import Place
from trainvet.user_code.guards.file_changes import action_of_open
from trainvet.user_code.guards.native_files import flags_of_mode

_PATH_TYPES = (str, bytes, os.PathLike)
_METHODS = (
    *("access", "getcwd", "link", "listdir", "mkdir", "open"),
    *("rename", "rmdir", "scandir", "symlink", "truncate", "unlink"),
)
_LOOKS = ("stat", "lstat", "readlink", "chdir", "statvfs", "getxattr", "listxattr")
_STATUS_CHANGES = ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr")
_BY_DESCRIPTOR = ("chmod", "chown")
_ON_THE_LINK = ("lstat", "readlink", "lchown")
_MAX_MISSED = 100_000  # a dataset may look for a file for each sample


class Calls:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._view, self._journal = overlay, overlay.view, overlay.journal
        self._missed: set[str] = set()  # absolute paths that this process has looked for in vain

    def install(self) -> None:
        functions = {name: getattr(self, name) for name in _METHODS}
        functions |= {"replace": self.rename, "remove": self.unlink}
        functions |= {f"f{name}": functools.partial(self._change, name) for name in _BY_DESCRIPTOR}
        functions |= {name: functools.partial(self._look, name) for name in _LOOKS}
        functions |= {name: functools.partial(self._change, name) for name in _STATUS_CHANGES}
        patch_python({n: f for n, f in functions.items() if hasattr(posix, n)}, self.open_file)

    def path_to_open(
        self, path: Any, flags: int, dir_fd: int | None = None, *, saves_tensors: bool = False
    ) -> str | None:
        """Return the actual path, or None if the given one leads there."""
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if flags & os.O_CREAT or action_of_open(flags):
            with self._overlay.changing():
                place = self._locate(path, dir_fd, follow)
                actual = self._overlay.open(place, flags, saves_tensors=saves_tensors)
                self._note_if_missed(path, place)
            return actual if place.is_redirected or actual != place.actual else None
        if found := self._redirected(path, dir_fd, follow):
            self._overlay.store.fill(found)
        return found

    def open_file(
        self, real: Callable[..., Any], /, file: Any, mode: Any = "r", *args: Any, **kw: Any
    ) -> Any:
        """Call `open` or the like. An opener gets to `os.open` by itself."""
        if not isinstance(file, _PATH_TYPES) or not isinstance(mode, str) or kw.get("opener"):
            return real(file, mode, *args, **kw)
        try:
            actual = self.path_to_open(file, _flags_of_mode(mode))
            opened = real(actual or file, mode, *args, **kw)
        except OSError as error:
            self._miss(file)
            error.filename = os.fspath(file)
            raise
        if actual:
            buffer = getattr(opened, "buffer", opened)
            getattr(buffer, "raw", buffer).name = os.fspath(file)
        return opened

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        with _errors_about(path):
            actual = self.path_to_open(path, flags, dir_fd)
            return posix.open(actual or path, flags, mode, dir_fd=dir_fd)

    def truncate(self, path: Any, length: int) -> None:
        if isinstance(path, int):
            return posix.truncate(path, length)
        with _errors_about(path):
            actual = self.path_to_open(path, os.O_WRONLY | (0 if length else os.O_TRUNC))
            return posix.truncate(actual or path, length)

    def access(self, path: Any, mode: int, **options: Any) -> bool:
        try:
            return bool(self._look("access", path, mode, **options))
        except OSError:
            return False

    def getcwd(self) -> str:
        self._journal.read()
        return self._view.name_of(posix.getcwd())

    def listdir(self, path: Any = None) -> list[Any]:
        if not self._journal.read().redirects:
            return posix.listdir(path)
        with _errors_about(path):
            names = self._view.names_in(self._folder(path))
        is_bytes = isinstance(path, _PATH_TYPES) and isinstance(os.fspath(path), bytes)
        return [os.fsencode(name) for name in names] if is_bytes else names

    def scandir(self, path: Any = None) -> Any:
        if not (redirects := self._journal.read().redirects):
            return posix.scandir(path)
        with _errors_about(path):
            folder = self._folder(path)
            is_changed = folder.is_redirected or folder.name in redirects
            return Listing(path, folder.name, self._view.names_in(folder) if is_changed else None)

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        caller = sys._getframe(2)  # past the stand-in
        must_be_new = not (_accepts_existing_folder(caller) or self._was_missed(path))
        with self._changing(path):
            self._overlay.make_folder(self._locate(path, dir_fd), mode, must_be_new=must_be_new)

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        with self._changing(path):
            self._overlay.remove(self._locate(path, dir_fd), is_folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        with self._changing(path):
            self._overlay.remove(self._locate(path, dir_fd), is_folder=True)

    def symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        with self._changing(src, dst):
            posix.symlink(src, self._overlay.place_for_link(self._locate(dst, dir_fd)))

    def rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        with self._changing(src, dst):
            source, target = self._locate(src, src_dir_fd), self._locate(dst, dst_dir_fd)
            self._overlay.rename(source, target)
            self._note_if_missed(dst, target)

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = False,  # which is what Linux does by default
    ) -> None:
        with self._changing(src, dst):
            source = self._locate(src, src_dir_fd, follow_symlinks)
            self._overlay.link(source, self._locate(dst, dst_dir_fd))

    def _look(self, name: str, /, path: Any, *args: Any, **options: Any) -> Any:
        real = getattr(posix, name)
        if not isinstance(path, _PATH_TYPES):
            return real(path, *args, **options)
        try:
            actual = self._redirected(path, options.get("dir_fd"), _follows(name, options))
            if actual and isinstance(os.fspath(path), bytes):
                return real(os.fsencode(actual), *args, **options)
            return real(actual or path, *args, **options)
        except OSError as error:
            if name == "stat":  # as in os.path.exists
                self._miss(path)
            error.filename = os.fspath(path)
            raise

    def _miss(self, path: Any) -> None:
        if len(self._missed) < _MAX_MISSED:
            self._missed.add(os.path.abspath(path))

    def _was_missed(self, path: Any) -> bool:
        return os.path.abspath(path) in self._missed

    def _note_if_missed(self, path: Any, place: Place) -> None:
        if self._was_missed(path):
            self._journal.record(Ledger.look_for, place.name)

    def _change(self, name: str, /, path: Any, *args: Any, **options: Any) -> None:
        with self._changing(path):
            actual = self._path_to_change(path, options.get("dir_fd"), _follows(name, options))
            if actual is not None:
                getattr(posix, name)(actual, *args, **options)

    def _path_to_change(self, path: Any, dir_fd: int | None, follow: bool) -> str | int | None:
        if not isinstance(path, int):
            return self._overlay.change_status(self._locate(path, dir_fd, follow))
        place = self._locate(self._view.name_of(disk.path_of_descriptor(path)), None)
        return self._overlay.change_status(place) if place.mode else path  # it may have no name

    def _redirected(self, path: Any, dir_fd: int | None, follow: bool) -> str | None:
        if not self._journal.read().redirects:
            return None
        place = self._locate(path, dir_fd, follow)
        return place.found() if place.is_redirected else None

    def _locate(self, path: Any, dir_fd: int | None, follow: bool = False) -> Place:
        return self._view.locate(os.fsdecode(path), dir_fd, follow=follow)

    def _folder(self, path: Any) -> Place:
        if isinstance(path, int):
            return self._locate(".", path)
        return self._locate("." if path is None else path, None, follow=True)

    @contextmanager
    def _changing(self, *paths: Any) -> Iterator[None]:
        with _errors_about(*paths), self._overlay.changing():
            yield


_flags_of_mode = functools.cache(flags_of_mode)


def _accepts_existing_folder(caller: FrameType) -> bool:
    """Whether the caller of `os.mkdir` has `exist_ok`, which it does not pass on."""
    if caller.f_code.co_name in ("makedirs", "mkdir"):
        return bool(caller.f_locals.get("exist_ok"))
    return caller.f_globals.get("__name__") in ("tarfile", "zipfile")


def _follows(function: str, options: dict[str, Any]) -> bool:
    return function not in _ON_THE_LINK and options.get("follow_symlinks", True)


@contextmanager
def _errors_about(*paths: Any) -> Iterator[None]:
    """Have errors show the script's own paths."""
    try:
        yield
    except OSError as error:
        for field, path in zip(("filename", "filename2"), paths, strict=False):
            if isinstance(path, _PATH_TYPES):
                setattr(error, field, os.fspath(path))
        raise
