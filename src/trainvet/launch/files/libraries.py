"""Handing the actual path to libraries that open files from C++ or Rust."""

import errno
import functools
import io
import os
import posix
from contextlib import suppress
from types import ModuleType
from typing import Any

from trainvet.launch.files import disk
from trainvet.launch.files.calls import Calls
from trainvet.launch.files.overlay import Overlay
from trainvet.user_code.guards.file_changes import action_of_open
from trainvet.user_code.guards.native_files import (
    NATIVE_CALLS,
    Argument,
    NativeCall,
    Wrapper,
    wrap_all,
)

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_MEMMAP_FILE, _MEMMAP_MODE = Argument(1, "filename"), Argument(3, "mode")  # after the class
_DATABASE, _IS_URI = Argument(0, "database"), Argument(7, "uri")


def patch_libraries(overlay: Overlay, calls: Calls) -> None:
    """Wrap each library's functions when it is imported."""
    import wrapt

    libraries = _Libraries(overlay, calls)
    wrappers: dict[str, dict[str, Wrapper]] = {
        module: {name: functools.partial(libraries.call, call) for name, call in functions.items()}
        for module, functions in NATIVE_CALLS.items()
    }
    wrappers["numpy"] = {"memmap.__new__": libraries.memmap}
    wrappers["sqlite3"] = dict.fromkeys(("connect", "dbapi2.connect"), libraries.connect)

    def patch(name: str, module: ModuleType) -> None:
        wrap_all(module, wrappers[name])

    for name in wrappers:
        wrapt.register_post_import_hook(functools.partial(patch, name), name)


class _Libraries:
    def __init__(self, overlay: Overlay, calls: Calls) -> None:
        self._store, self._view, self._calls = overlay.store, overlay.view, calls

    def call(self, call: NativeCall, real: Any, _: Any, args: _Args, kwargs: _Kwargs) -> Any:
        path, flags = call.path.get(args, kwargs), call.flags_for(args, kwargs)
        if call.saves_tensors and isinstance(path, io.BufferedWriter | io.BufferedRandom):
            self._note_save(path.name)
        filesystem = kwargs.get("filesystem")  # pyarrow's
        if not _is_local(path) or (filesystem and getattr(filesystem, "type_name", "") != "local"):
            return real(*args, **kwargs)
        if action_of_open(flags) == "change" and call.mode and self._is_too_large_to_copy(path):
            read_only = "r" if isinstance(call.mode.get(args, kwargs), str) else False
            args, kwargs = call.mode.replace(read_only, args, kwargs)
            flags = os.O_RDONLY
        if actual := self._actual(path, flags, call.saves_tensors):
            args, kwargs = call.path.replace(actual, args, kwargs)
        return real(*args, **kwargs)

    def memmap(self, real: Any, _: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """Map a large file without a copy. The default mode is r+, even to only read."""
        path, mode = _MEMMAP_FILE.get(args, kwargs), _MEMMAP_MODE.get(args, kwargs)
        if mode not in (None, "r+", "readwrite") or not self._is_too_large_to_copy(path):
            return real(*args, **kwargs)
        try:
            args, kwargs = _MEMMAP_MODE.replace("c", args, kwargs)  # writes stay in memory
            return real(*args, **kwargs)
        except OSError as error:
            if error.errno != errno.ENOMEM:  # Linux refuses that for more than it has memory
                raise
        args, kwargs = _MEMMAP_MODE.replace("r", args, kwargs)
        return real(*args, **kwargs)

    def connect(self, real: Any, _: Any, args: _Args, kwargs: _Kwargs) -> Any:
        from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

        path, options = _DATABASE.get(args, kwargs), {}
        if isinstance(path, str) and path.startswith("file:") and _IS_URI.get(args, kwargs):
            uri = urlsplit(path)
            path, options = unquote(uri.path), dict(parse_qsl(uri.query))
        if not _is_local(path) or path == ":memory:" or options.get("mode") == "memory":
            return real(*args, **kwargs)
        path = os.fsdecode(path)
        if self._is_too_large_to_copy(path):
            options["mode"] = "ro"
        modes = {"ro": os.O_RDONLY, "rw": os.O_RDWR}
        actual = self._actual(path, modes.get(options.get("mode", ""), os.O_RDWR | os.O_CREAT))
        if actual and (source := self._source_of_fresh_copy(actual)):
            with suppress(FileNotFoundError):  # the latest commits may still be in this log
                disk.copy(f"{source}-wal", f"{actual}-wal")
        if actual or options:
            address = f"file:{quote(os.fsencode(actual or path))}?{urlencode(options)}"
            args, kwargs = _IS_URI.replace(True, *_DATABASE.replace(address, args, kwargs))
        return real(*args, **kwargs)

    def _note_save(self, path: Any) -> None:
        if _is_local(path):
            with suppress(OSError):
                self._store.note_write(self._view.locate(os.fsdecode(path)), saves_tensors=True)

    def _source_of_fresh_copy(self, actual: str) -> str | None:
        copies = self._store.journal.ledger.copies
        source = next((source for source, copy in copies.items() if copy == actual), None)
        if source is None or disk.mode_of(f"{actual}-wal"):
            return None
        return source if posix.stat(source).st_mtime_ns == posix.stat(actual).st_mtime_ns else None

    def _actual(self, path: Any, flags: int, saves_tensors: bool = False) -> str | None:
        try:
            actual = self._calls.path_to_open(path, flags, saves_tensors=saves_tensors)
        except (FileNotFoundError, NotADirectoryError):
            # The library has its own way to fail, which for cv2.imread is to return None.
            folder, name = os.path.split(os.fsdecode(path))
            would_succeed = disk.mode_of((folder or ".") if flags & os.O_CREAT else path)
            return os.path.join(self._store.session, "deleted", name) if would_succeed else None
        if actual is None or self._store.holds(actual):
            return actual
        # Its real name may mean something else to the script, and the library may come back to
        # Python with it. A link in the session folder is not looked up again.
        posix.symlink(actual, link := self._store.new_path(actual))
        return link

    def _is_too_large_to_copy(self, path: Any) -> bool:
        try:
            return _is_local(path) and self._store.is_too_large_to_copy(
                self._view.locate(os.fsdecode(path))
            )
        except OSError:
            return False


def _is_local(path: object) -> bool:
    """Whether it is a path, and no URL or open file. To pyarrow, bytes are data."""
    return isinstance(path, str | os.PathLike) and bool(path) and "://" not in os.fsdecode(path)
