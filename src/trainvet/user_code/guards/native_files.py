"""The functions of libraries that open a file from C++ or Rust, where Python does not see it."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]  # as wrapt calls it

_OVERWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def flags_of_mode(mode: str) -> int:
    """Return the flags for `os.open` that a mode of `open` stands for."""
    kinds = {"w": _OVERWRITE, "x": _CREATE, "a": os.O_WRONLY | os.O_CREAT | os.O_APPEND}
    flags = next((kinds[letter] for letter in mode if letter in kinds), os.O_RDONLY)
    return flags & ~os.O_WRONLY | os.O_RDWR if "+" in mode else flags


class Argument(NamedTuple):
    position: int  # not counting self
    keyword: str

    def get(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return args[self.position] if self.position < len(args) else kwargs.get(self.keyword)

    def replace(
        self, value: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.position < len(args):
            return (*args[: self.position], value, *args[self.position + 1 :]), kwargs
        return args, kwargs | {self.keyword: value}


class NativeCall(NamedTuple):
    path: Argument
    flags: int = os.O_RDONLY
    saves_tensors: bool = False
    mode: Argument | None = None  # if it is given, it decides the flags
    flags_of: Callable[[Any], int] = flags_of_mode

    def flags_for(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
        mode = self.mode and self.mode.get(args, kwargs)
        return self.flags_of(mode) if mode else self.flags


def _reads(position: int = 0, keyword: str = "filename") -> NativeCall:
    return NativeCall(Argument(position, keyword))


def _writes(position: int = 0, keyword: str = "filename") -> NativeCall:
    return NativeCall(Argument(position, keyword), _OVERWRITE)


def _saves(position: int = 0, keyword: str = "filename") -> NativeCall:
    return _writes(position, keyword)._replace(saves_tensors=True)


def _opens(keyword: str) -> NativeCall:
    return NativeCall(Argument(0, keyword), mode=Argument(1, "mode"))


def _flags_of_hdf5_mode(mode: str) -> int:
    return {"a": os.O_RDWR | os.O_CREAT, "w-": _CREATE}.get(mode, flags_of_mode(mode))


NATIVE_CALLS: dict[str, dict[str, NativeCall]] = {
    "torch": {
        "_C.PyTorchFileWriter.__init__": _saves(),  # torch.save, torch.export and torch.package
        "_C.ScriptModule.save": _saves(),
        "_C.ScriptModule._save_for_mobile": _saves(),
        "_C.ScriptFunction.save": _saves(),
        "_C._autograd._ProfilerResult.save": _writes(),
        "_C.PyTorchFileReader.__init__": _reads(),
        "_C.import_ir_module": _reads(1),  # torch.jit.load
        "UntypedStorage.from_file": _reads()._replace(  # torch.load with mmap=True
            mode=Argument(1, "shared"), flags_of=lambda shared: os.O_RDWR | os.O_CREAT
        ),
    },
    "torchvision.io.image": {"write_file": _writes(), "read_file": _reads(keyword="path")},
    "safetensors": {"safe_open": _reads()},
    "safetensors.torch": {"serialize_file": _saves(1)},
    "safetensors.numpy": {"serialize_file": _saves(1)},
    "tokenizers": {
        "Tokenizer.save": _writes(keyword="path"),
        "Tokenizer.from_file": _reads(keyword="path"),
    },
    "pyarrow": {
        "OSFile": _opens("path"),
        "memory_map": _opens("path"),
        "output_stream": _writes(keyword="source"),
        "input_stream": _reads(keyword="source"),
        "RecordBatchFileWriter.__init__": _writes(keyword="sink"),
        "RecordBatchStreamWriter.__init__": _writes(keyword="sink"),
        "RecordBatchFileReader.__init__": _reads(keyword="source"),
        "RecordBatchStreamReader.__init__": _reads(keyword="source"),
    },
    "pyarrow.parquet": {
        "ParquetWriter.__init__": _saves(keyword="where"),
        "ParquetFile.__init__": _reads(keyword="source"),
        "read_table": _reads(keyword="source"),
    },
    "pyarrow.feather": {"write_feather": _saves(1, "dest"), "read_table": _reads(keyword="source")},
    "pyarrow.csv": {
        "write_csv": _writes(1, "output_file"),
        "read_csv": _reads(keyword="input_file"),
    },
    "cv2": {"imwrite": _saves(), "VideoWriter": _writes(), "imread": _reads()},
    "soundfile": {"SoundFile.__init__": _opens("file")},
    "h5py": {
        "File.__init__": _opens("name")._replace(saves_tensors=True, flags_of=_flags_of_hdf5_mode)
    },
}


def wrap_all(module: ModuleType, wrappers: Mapping[str, Wrapper]) -> list[tuple[Any, str, Any]]:
    """Wrap these attributes of a module, and return the arguments for `setattr` that undo it."""
    import wrapt

    originals = []
    for attribute, wrapper in wrappers.items():
        # The user's own cv2.py or another version of a library may lack it, or have a frozen class.
        with suppress(AttributeError, TypeError):
            owner, name, original = wrapt.resolve_path(module, attribute)
            setattr(owner, name, wrapt.FunctionWrapper(original, wrapper))
            originals.append((owner, name, original))
    return originals
