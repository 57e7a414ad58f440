"""Learn of a change to a file before it is made.

Python's audit events tell of what goes through `open`, `os` and `shutil`. Libraries that write from
C++ or Rust raise none, so their writers are wrapped for as long as somebody observes.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, Literal, NamedTuple

from trainvet.user_code.guards.native_files import NATIVE_CALLS, NativeCall, Wrapper, wrap_all

Action = Literal["create", "overwrite", "append to", "change", "replace", "move", "delete"]


class Change(NamedTuple):
    action: Action  # what happens to the file, if it exists. "create" then fails.
    path: str
    saves_tensors: bool = False


# Each change's action, and the positions of its path and its `dir_fd` among the event's arguments.
AUDIT_EVENTS: dict[str, list[tuple[Action, int, int | None]]] = {
    "open": [],  # its flags decide
    "os.rename": [("move", 0, 2), ("replace", 1, 3)],
    "os.truncate": [("overwrite", 0, None)],
    "os.mkdir": [("create", 0, 2)],
    "os.symlink": [("create", 1, 2)],
    "os.remove": [("delete", 0, 1)],
    "shutil.rmtree": [("delete", 0, 1)],
}

_observers: list[Callable[[Change], None]] = []
_patches = ExitStack()
_patched: set[str] = set()


@contextmanager
def observe_changes(observer: Callable[[Change], None]) -> Iterator[None]:
    """Call `observer` before each change, in any thread. If it raises, the change is not made."""
    _install_hooks()
    _observers.append(observer)
    try:
        for name in _WRAPPERS:
            if module := sys.modules.get(name):
                _patch(name, module)
        yield
    finally:
        _observers.remove(observer)
        if not _observers:
            _patches.close()
            _patched.clear()


def _tell(action: Action, path: object, saves_tensors: bool = False) -> None:
    if isinstance(path, str | bytes | os.PathLike):  # and not a descriptor or a file object
        for observer in list(_observers):
            observer(Change(action, os.fsdecode(path), saves_tensors))


@functools.cache
def _install_hooks() -> None:
    """Neither kind of hook can be removed. They do nothing while there is no observer."""
    import wrapt

    sys.addaudithook(_on_audit_event)
    for name in _WRAPPERS:
        wrapt.register_post_import_hook(functools.partial(_patch, name), name)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _observers or event not in AUDIT_EVENTS:
        return
    # np.memmap opens for writing unless it is told otherwise, and datasets only read from it.
    caller = sys._getframe().f_back
    is_memmap = caller and caller.f_code.co_qualname == "memmap.__new__"
    for action, path, dir_fd in audited_changes(event, arguments):
        # rmtree has an event of its own, and then removes each file relative to a descriptor.
        if dir_fd is None and not (is_memmap and action == "change"):
            _tell(action, path)


def audited_changes(
    event: str, arguments: tuple[Any, ...]
) -> Iterator[tuple[Action, Any, int | None]]:
    """Yield the action, the path and the `dir_fd` of each change that an audit event announces."""
    if event == "open" and (opening := action_of_open(arguments[2])):
        yield opening, arguments[0], None
    for action, path, dir_fd in AUDIT_EVENTS[event]:
        descriptor = None if dir_fd is None else arguments[dir_fd]
        yield action, arguments[path], None if descriptor == -1 else descriptor


def action_of_open(flags: int) -> Action | None:
    if flags & os.O_EXCL:
        return "create"
    if flags & os.O_TRUNC:
        return "overwrite"
    if flags & os.O_APPEND:
        return "append to"
    return "change" if flags & (os.O_WRONLY | os.O_RDWR) else None


def _patch(name: str, module: ModuleType) -> None:
    if _observers and name not in _patched:
        _patched.add(name)
        for original in wrap_all(module, _WRAPPERS[name]):
            _patches.callback(setattr, *original)


def _announcing(call: NativeCall) -> Wrapper:
    def wrapper(write: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if action := action_of_open(call.flags_for(args, kwargs)):
            _tell(action, call.path.get(args, kwargs), call.saves_tensors)
        return write(*args, **kwargs)

    return wrapper


def _open_log(open_: Any, handler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Append to a log that was to start afresh, so that the import goes on and loses nothing."""
    handler.mode = handler.mode.replace("w", "a")
    return open_(*args, **kwargs)


_WRAPPERS: dict[str, dict[str, Wrapper]] = {
    module: {name: _announcing(call) for name, call in calls.items() if call.flags or call.mode}
    for module, calls in NATIVE_CALLS.items()
} | {"logging": {"FileHandler._open": _open_log}}
