"""From `file.py:name` or `module:name` to the object.

A file is imported under the name that its project would use, with its folders left on sys.path,
so that later imports work, and spawned workers can unpickle its classes.
"""

import difflib
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trainvet.core.errors import (
    ExternalError,
    NotFoundError,
    TargetError,
    UsageError,
    UserCodeError,
)
from trainvet.core.text import listing
from trainvet.user_code import reloading
from trainvet.user_code.guards.file_guard import protect_files
from trainvet.user_code.guards.training_guard import stop_training
from trainvet.user_code.target_options import TargetOptions
from trainvet.user_code.tracebacks import command_for, user_errors

_DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.", re.MULTILINE)


def split_spec(spec: str) -> tuple[str, str | None]:
    """Return the file or module, and the name in it or None. `C:\\cfg.py` has no name."""
    where, _, name = spec.rpartition(":")
    has_name = where and _DOTTED.fullmatch(name) and not os.path.isfile(spec)
    return (where, name) if has_name else (spec, None)


def import_target(
    spec: str | os.PathLike[str], options: TargetOptions, default_name: str | None = None
) -> Any:
    where, name = split_spec(os.fspath(spec))
    return attribute(import_file_or_module(where, options), name or default_name, where)


def attribute(module: ModuleType, name: str | None, where: str) -> Any:
    if name is None:
        script = f"For a script, write `-- {command_for(where)}`."
        hint = f"Write {where}:NAME. {_available_names(module, '')} {script}"
        raise TargetError("no name in it is given", hint, where)
    found: Any = module
    for part in name.split("."):
        with user_errors(f"getting {name} of {where}"):
            if not hasattr(found, part):
                raise TargetError(f"it has no {name!r}", _available_names(found, part), where)
            found = getattr(found, part)
    return found


def did_you_mean(wrong: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(wrong, list(names), 1)
    return f"Did you mean {close[0]}? " if close else ""


def _available_names(holder: Any, wrong: str) -> str:
    def is_own(value: object) -> bool:
        if inspect.isclass(value) or inspect.isroutine(value):
            return bool(value.__module__ == holder.__name__)
        kind = type(value)
        is_plain = value is None or isinstance(value, ModuleType | str | int | float)
        return not is_plain and kind.__module__ not in ("__future__", "typing", "logging")

    names = [name for name in dir(holder) if not name.startswith("_")]
    if isinstance(holder, ModuleType):
        own = [name for name, value in vars(holder).items() if name in names and is_own(value)]
        names = own or names
    offered = f"It offers {listing(names, 60)}." if names else "It defines nothing."
    return did_you_mean(wrong, names) + offered


def import_file_or_module(where: str, options: TargetOptions) -> ModuleType:
    given = options.python_path
    folders = [os.fspath(f) for f in ([given] if isinstance(given, str | os.PathLike) else given)]
    for folder in folders:
        if not os.path.isdir(folder):
            raise UsageError("there is no such folder", "Check --python-path.", folder)
    _prepend_to_sys_path(*folders, os.getcwd())
    importlib.invalidate_caches()
    path = os.path.expanduser(where)
    if os.path.isfile(path):
        name = _module_name(Path(path).absolute(), where, folders)
    elif where.endswith(".py") or not _DOTTED.fullmatch(where):
        problem = "it is a folder" if os.path.isdir(path) else "there is no such file"
        hint = "Name your code as path/to/file.py:name or package.module:name."
        raise NotFoundError(problem, hint, where)
    else:
        name = where
    reloading.forget_edited_modules()
    is_new, what = name not in sys.modules, f"importing {where}"
    try:
        with protect_files(what), stop_training(what, where), _as_script(where, what):
            return importlib.import_module(name)
    except UserCodeError:
        if is_new:  # It is still there if it caught the guard's exception.
            reloading.forget_module(name)
        raise


@contextmanager
def calling_target(where: str, name: str) -> Iterator[None]:
    """Surround the call of an imported function, which may parse arguments or import more."""
    what = f"an import in {name}"
    guard = protect_files(what, only_in_imports=True)
    with guard, stop_training(what, "train.py"), _as_script(where, name):
        yield


@contextmanager
def _as_script(where: str, what: str) -> Iterator[None]:
    ours, sys.argv = sys.argv, [where]
    try:
        with user_errors(what), reloading.track_imports():
            yield
    finally:
        sys.argv = ours


def _prepend_to_sys_path(*folders: str | Path) -> None:
    wanted = list(dict.fromkeys(os.path.abspath(folder) for folder in folders))
    reloading.add_project_folders(wanted)
    sys.path[:] = [*wanted, *(entry for entry in sys.path if entry not in wanted)]


def _module_name(file: Path, where: str, python_path: list[str]) -> str:
    if file.suffix != ".py":
        hint = "A target is code, as in data.py:loader. For a saved file, use `trainvet show`."
        raise TargetError("it is not a Python file", hint, where)
    file = Path(os.path.normpath(file))
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    if root == file.parent and _RELATIVE_IMPORT.search(_source(file, where)):
        root = Path.cwd() if Path.cwd() in root.parents else root.parent  # a namespace package
    _prepend_to_sys_path(*python_path, root)
    # Siblings within a package come last, or its logging.py would hide Python's.
    reloading.add_project_folders([str(file.parent)])
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    for base in (root, Path.cwd()):
        if base in file.parents:
            parts = file.with_suffix("").relative_to(base).parts
            parts = parts[:-1] if parts[-1] == "__init__" else parts
            if parts and _imports_file(parts, base, file):
                return ".".join(parts)
    from trainvet.user_code import by_path

    return by_path.module_name(str(file))


def _source(file: Path, where: str) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise ExternalError(f"it cannot be read: {error.strerror}", "", where) from None


def _imports_file(parts: tuple[str, ...], base: Path, file: Path) -> bool:
    """Return whether importing this name gives the file, and not another module."""
    if any("." in part for part in parts) or parts[0] in sys.stdlib_module_names:
        return False
    try:
        top = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):
        return False
    locations = [top.origin, *(top.submodule_search_locations or ())] if top else []
    expected = file if len(parts) == 1 else base / parts[0]
    return any(
        location and Path(location).resolve() == expected.resolve() for location in locations
    )
