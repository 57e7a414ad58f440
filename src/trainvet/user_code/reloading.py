"""Forget the user's modules once one of them is edited, so that the next import reads them again.

A whole project is forgotten at once, as in a new process. Otherwise a module would keep what it
took from the edited one, or register its classes twice.
"""

import linecache
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TypeGuard

from trainvet.user_code.tracebacks import is_library_file

_BY_PATH = "trainvet.user_code.by_path."


class _Source(NamedTuple):
    spec: ModuleSpec
    content_hash: int | None  # None if it is not known what was imported
    current_folder: str  # when it was imported


_project_folders = defaultdict[str, set[str]](set)  # by the current folder
_sources: dict[str, _Source] = {}


def add_project_folders(folders: Iterable[str]) -> None:
    """Name entries of sys.path from which the user's own modules come."""
    _project_folders[os.getcwd()].update(folders)


def forget_edited_modules() -> None:
    loaded = _loaded_sources()
    for name, source in list(_sources.items()):
        if name in loaded and loaded[name] is not source.spec:  # the user has reloaded it
            del _sources[name]
    for name, spec in loaded.items():
        if name not in _sources and _is_in_project(spec):  # imported without us
            _sources[name] = _Source(spec, None if _is_newer(spec) else _hash(spec), os.getcwd())
    edited = [source.spec for source in _sources.values() if _is_outdated(source)]
    for spec in edited:
        # Python trusts its bytecode after an edit that keeps the file's size and second.
        with suppress(OSError):
            os.unlink(spec.cached or "")
        del _sources[spec.name]
    if packages := {_package(spec.name) for spec in edited if spec.name in loaded}:
        for name, spec in loaded.items():
            if _is_in_project(spec) or _package(name) in packages:
                forget_module(name)
    if edited:
        linecache.checkcache()


@contextmanager
def track_imports() -> Iterator[None]:
    """Note the sources of the modules that the block imports, or fails in."""
    before = set(sys.modules)
    specs = []
    try:
        yield
    except BaseException as error:
        frames = traceback.walk_tb(error.__traceback__)
        specs += [frame.f_globals.get("__spec__") for frame, _ in frames]
        raise
    finally:
        for spec in [*filter(_is_users, specs), *_loaded_sources().values()]:
            if spec.name not in before:
                _sources[spec.name] = _Source(spec, _hash(spec), os.getcwd())


def forget_module(name: str) -> None:
    if (module := sys.modules.pop(name, None)) is None:
        return
    _sources.pop(name, None)
    parent, _, child = name.rpartition(".")
    # A namespace package stays, and `from package import module` asks it first.
    if parent in sys.modules and vars(sys.modules[parent]).get(child) is module:
        delattr(sys.modules[parent], child)


def _loaded_sources() -> dict[str, ModuleSpec]:
    found = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            spec = object.__getattribute__(module, "__dict__").get("__spec__")  # even if it is lazy
            if _is_users(spec) and spec.name == name:
                found[name] = spec
    return found


def _is_users(spec: object) -> TypeGuard[ModuleSpec]:
    """Whether it comes from a source file that is neither installed nor ours."""
    if not isinstance(spec, ModuleSpec) or _package(spec.name) == "trainvet":
        return False
    file = spec.origin or ""
    return file.endswith(".py") and not is_library_file(file)


def _package(name: str) -> str:
    return name if name.startswith(_BY_PATH) else name.partition(".")[0]


def _is_in_project(spec: ModuleSpec) -> bool:
    file = Path(spec.origin or "")
    depth = spec.name.count(".") + (file.name == "__init__.py")
    path_entry = os.path.normpath(os.path.join(file.parent, *[os.pardir] * depth))
    return spec.name.startswith(_BY_PATH) or path_entry in _project_folders[os.getcwd()]


def _is_outdated(source: _Source) -> bool:
    spec = source.spec
    if source.content_hash != (content_hash := _hash(spec)) and content_hash is not None:
        return True
    if source.current_folder == os.getcwd() or "." in spec.name:
        return False
    found = PathFinder.find_spec(spec.name)  # Another project may have a module of this name.
    return found is not None and found.origin != spec.origin


def _hash(spec: ModuleSpec) -> int | None:
    try:
        return hash(Path(spec.origin or "").read_bytes())
    except OSError:
        return None


def _is_newer(spec: ModuleSpec) -> bool:
    """Whether the source was written after its bytecode, and so after it was imported."""
    try:
        return os.stat(spec.origin or "").st_mtime_ns > os.stat(spec.cached or "").st_mtime_ns
    except OSError:
        return False
