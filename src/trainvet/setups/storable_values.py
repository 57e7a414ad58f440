"""Convert live values to those that torch.load(weights_only=True) accepts, and read them back."""

import argparse
import dataclasses
import enum
import re
import types
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from trainvet.checkpoints.plain_values import unwrap
from trainvet.core.errors import LimitError, TrainvetError, UnsupportedError, UsageError
from trainvet.core.paths import path_text
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Fields, Items, Path, Symbol

_PLAIN: tuple[Any, ...] = (bool, int, float, complex, str, bytes)
_ARRAY = "numpy.ndarray"  # the one key of a mapping that stands for an array
_MAX_DEPTH = 64
_MAPPINGS: dict[str, Callable[[Any], Any]] = {"Counter": Counter, "OrderedDict": OrderedDict}
_SEQUENCES: dict[str, Callable[[Any], Any]] = {"list": list, "set": set, "torch.Size": torch.Size}


def _scalar(value: Any) -> Any:
    """Convert a NumPy scalar, or a subclass of a number or str, to the builtin type."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str):
        return str.__str__(value)  # str() would give an Enum's name
    return next((kind(value) for kind in _PLAIN if isinstance(value, kind)), value)


def to_storable(value: Any, path: Path) -> Any:
    """Convert state for saving. Raise for anything that would not load back unchanged."""
    value = _scalar(value)
    if value is None or isinstance(value, (*_PLAIN, torch.dtype, torch.device, torch.Size)):
        return value
    if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_quantized:
        return value.detach()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY: torch.from_numpy(value.copy())}
    if len(path) < _MAX_DEPTH and isinstance(value, Mapping):
        pairs = {to_storable(k, path): to_storable(v, (*path, str(k))) for k, v in value.items()}
        return _MAPPINGS.get(type(value).__name__, dict)(pairs)
    for kind in (list, tuple, set):
        if len(path) < _MAX_DEPTH and isinstance(value, kind):
            return kind(to_storable(item, (*path, n)) for n, item in enumerate(value))
    what = "quantized tensor" if getattr(value, "is_quantized", False) else type(value).__name__
    raise UsageError(
        f"{path_text(path[:8])} is a {what}, which cannot be saved so that it loads safely",
        "State dicts may hold tensors, arrays, numbers and text, in lists, tuples, sets and dicts.",
    )


def to_plain(value: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """Convert metrics or settings for saving. Anything unusual becomes text, so none fails."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, torch.Tensor | np.ndarray):
        value = value.tolist()
    value = _scalar(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if id(value) in ancestors:
        return "..."
    ancestors = (*ancestors, id(value))
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif not isinstance(value, Mapping | type):
        # ml_collections and Hugging Face, pydantic, and named tuples
        methods = (getattr(value, name, None) for name in ("to_dict", "model_dump", "_asdict"))
        value = next((method() for method in methods if callable(method)), value)
    if isinstance(value, Mapping):
        keys = (key if isinstance(key, int | str) else str(key) for key in map(_scalar, value))
        return {key: to_plain(v, ancestors) for key, v in zip(keys, value.values(), strict=True)}
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes):
        items = [to_plain(item, ancestors) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value.__qualname__ if isinstance(value, type | types.FunctionType) else str(value)


class StateReader:
    """Reads nodes of a file's tree as live values, and records the tensors that it read."""

    def __init__(self) -> None:
        self.read: list[Tensor] = []

    def entries(self, node: Fields, path: Path) -> dict[str, Any]:
        """Read a mapping, except for code such as a scheduler's function, which stays live."""
        found = {}
        for key, child in node.items():
            with suppress(UnsupportedError):
                found[key] = self.value(child, (*path, key))
        return found

    def value(self, node: Any, path: Path) -> Any:
        if isinstance(node, Fields) and node.type_name.startswith("omegaconf."):
            node = unwrap(node)  # Hydra leaves its own lists in an optimizer's groups
        if len(path) > _MAX_DEPTH:
            raise LimitError(f"{path_text(path[:8])} holds itself, or nests too deep")
        if isinstance(node, Tensor):
            return self._tensor(node, path)
        if isinstance(node, Fields) and node.kind == "mapping":
            if node.names == [_ARRAY]:
                return self.value(node[_ARRAY], path).numpy()
            pairs = {key: self.value(child, (*path, key)) for key, child in node.items()}
            return _MAPPINGS.get(node.type_name, dict)(pairs)
        if isinstance(node, Items):
            items = (self.value(child, (*path, n)) for n, child in enumerate(node))
            return _SEQUENCES.get(node.type_name, tuple)(items)
        if isinstance(node, Symbol):
            if device := re.fullmatch(r"torch\.device\((\w+(:\d+)?)\)", node.text):
                return torch.device(device[1])
            if isinstance(dtype := vars(torch).get(node.text.removeprefix("torch.")), torch.dtype):
                return dtype
        if isinstance(node, Fields | Symbol):
            what = node.type_name if isinstance(node, Fields) else node.text
            message = f"{path_text(path)} is a {what}, which only the file's own code could rebuild"
            raise UnsupportedError(message, "Save state dicts, not whole objects.")
        return node

    def _tensor(self, tensor: Tensor, path: Path) -> torch.Tensor:
        dtype = getattr(torch, tensor.dtype, None)
        if tensor.element.kind == "quantized" or dtype is None:
            message = f"{path_text(path)} is of dtype {tensor.dtype}, which trainvet cannot restore"
            raise UnsupportedError(message, "Use torch.load and load_state_dict.")
        try:
            # A dtype that NumPy lacks is read as integers with the same bits.
            values = torch.from_numpy(np.require(tensor.read(), requirements=["C", "W"]))
        except TrainvetError as error:
            error.message = f"{path_text(path)} cannot be read: {error.message}"
            error.hint = error.hint or "`trainvet show` lists what is intact."
            raise
        self.read.append(tensor)
        is_raw_bits = not (values.is_floating_point() or values.is_complex())
        return (values.view(dtype) if is_raw_bits else values.to(dtype)).reshape(tensor.shape)
