"""Learn of a change to a file before it is made.

Python's audit events tell of what goes through `open`, `os` and `shutil`. Libraries that write from
C++ or Rust raise none, so their writers are wrapped for as long as somebody observes.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType, ModuleType
from typing import Any, Literal, NamedTuple

Action = Literal["create", "overwrite", "append to", "change", "replace", "move", "delete"]


class Change(NamedTuple):
    action: Action  # what happens to the file, if it exists. "create" then fails.
    path: str
    saves_tensors: bool = False


_HDF5_ACTIONS: dict[str, Action] = {"w": "overwrite", "a": "change", "r+": "change"}
_Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]  # as wrapt calls it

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
    if not _observers:
        return
    if event == "open":
        if action := _action_of_open(arguments[2], sys._getframe().f_back):
            _tell(action, arguments[0])
    elif event == "os.rename":
        _tell("move", arguments[0])
        _tell("replace", arguments[1])
    elif event == "os.truncate":
        _tell("overwrite", arguments[0])
    elif event == "os.mkdir":
        _tell("create", arguments[0])
    elif event == "os.symlink":
        _tell("create", arguments[1])
    # rmtree goes on to remove each file by a name that is relative to a descriptor.
    elif event in ("os.remove", "shutil.rmtree") and arguments[1] in (-1, None):
        _tell("delete", arguments[0])


def _action_of_open(flags: int, caller: FrameType | None) -> Action | None:
    if flags & os.O_EXCL:
        return "create"
    if flags & os.O_TRUNC:
        return "overwrite"
    if flags & os.O_APPEND:
        return "append to"
    # np.memmap opens for writing unless it is told otherwise, and datasets only read from it.
    is_memmap = caller and caller.f_code.co_qualname == "memmap.__new__"
    return "change" if flags & (os.O_WRONLY | os.O_RDWR) and not is_memmap else None


def _patch(name: str, module: ModuleType) -> None:
    import wrapt

    if not _observers or name in _patched:
        return
    _patched.add(name)
    for attribute, wrapper in _WRAPPERS[name].items():
        # The user's own cv2.py or another version of a library may lack it.
        with suppress(AttributeError):
            owner, last, original = wrapt.resolve_path(module, attribute)
            setattr(owner, last, wrapt.FunctionWrapper(original, wrapper))
            _patches.callback(setattr, owner, last, original)


def _writer(position: int = 0, keyword: str = "filename") -> _Wrapper:
    """Wrap a function that overwrites the file which this argument names."""

    def wrapper(write: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = args[position] if position < len(args) else kwargs.get(keyword)
        _tell("overwrite", path, saves_tensors=True)
        return write(*args, **kwargs)

    return wrapper


def _open_hdf5(open_: Any, file: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("name", "mode"), args, strict=False)) | kwargs
    if (mode := given.get("mode") or "r") != "r":
        _tell(_HDF5_ACTIONS.get(mode, "create"), given.get("name"), saves_tensors=True)
    return open_(*args, **kwargs)


def _open_log(open_: Any, handler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Append to a log that was to start afresh, so that the import goes on and loses nothing."""
    handler.mode = handler.mode.replace("w", "a")
    return open_(*args, **kwargs)


_WRAPPERS: dict[str, dict[str, _Wrapper]] = {
    "torch": {
        "_C.PyTorchFileWriter.__init__": _writer(),  # torch.save, torch.export and torch.package
        "_C.ScriptModule.save": _writer(),
        "_C.ScriptModule._save_for_mobile": _writer(),
        "_C.ScriptFunction.save": _writer(),
    },
    "safetensors.torch": {"serialize_file": _writer(1)},
    "safetensors.numpy": {"serialize_file": _writer(1)},
    "pyarrow.parquet": {"ParquetWriter.__init__": _writer(keyword="where")},
    "cv2": {"imwrite": _writer()},
    "h5py": {"File.__init__": _open_hdf5},
    "logging": {"FileHandler._open": _open_log},
}
