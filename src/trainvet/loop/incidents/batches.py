"""Turning any batch into tensors and plain containers, and back.

The stored form names no class. Classes, devices and whatever could not be stored come from a
live batch of the same loader, so that nothing is imported or called on a file's word.
"""

import copy
import enum
import os
import sys
from collections import UserList, deque
from collections.abc import Mapping, MutableMapping, Set
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from trainvet.core.urls import without_secrets
from trainvet.loop.incidents.secrets import Secrets

NOT_STORED = "<not stored>"
_MAX_DEPTH = 12
_SEQUENCES = (list, tuple, Set, deque, UserList)
_GRAPH_COUNTS = ("_num_graphs", "_num_nodes", "_slice_dict", "_inc_dict")
_NOT_DATA = (type, ModuleType, nn.Module, Dataset, DataLoader, torch.optim.Optimizer)


def stored(batch: Any) -> Any:
    """Return what torch.load(weights_only=True) accepts. The batch is not changed."""
    return _Storer().store(batch, None)


def compact(tensor: Tensor) -> Tensor:
    """Copy a view of a larger tensor, such as a whole data set, which torch.save would store."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


class _Storer:
    def __init__(self) -> None:
        self._secrets = Secrets()
        self._ancestors: list[int] = []

    def store(self, value: Any, name: Any) -> Any:
        if id(value) in self._ancestors or len(self._ancestors) > _MAX_DEPTH:
            return NOT_STORED
        self._ancestors.append(id(value))
        try:
            return NOT_STORED if self._secrets.include(name, value) else self._plain(value, name)
        except Exception:  # of an object of any class, which must not lose the rest
            return NOT_STORED
        finally:
            self._ancestors.pop()

    def _plain(self, value: Any, name: Any) -> Any:
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, np.generic):
            return self.store(value.item(), name)
        if value is None or isinstance(value, bool | int | float):
            return next((k(value) for k in (bool, int, float) if isinstance(value, k)), None)
        if isinstance(value, str | os.PathLike):
            return without_secrets(str(os.fspath(value)))
        if isinstance(value, bytes | bytearray):
            if value.isascii() and self.store(text := value.decode(), name) != text:
                return NOT_STORED
            value = np.frombuffer(value, np.uint8)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray) or _is_image(value):
            array = np.asarray(value)
            if array.dtype.kind not in "biufc":
                return self._plain(array.tolist(), name)
            return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
        if isinstance(value, _SEQUENCES) and not hasattr(value, "_fields"):
            items = [self.store(item, name) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        fields = _fields(value)
        if fields is None:
            return NOT_STORED
        return {self._key(key): self.store(item, key) for key, item in fields.items()}

    def _key(self, key: Any) -> Any:
        plain = self.store(key, None)
        return str(plain) if isinstance(plain, dict | list | Tensor) else plain

    def _tensor(self, tensor: Tensor) -> Any:
        values = getattr(tensor, "_local_tensor", tensor).detach()
        if values.is_nested:
            return [self._tensor(row) for row in values.unbind()]
        if values.layout != torch.strided:
            values = values.to_sparse().coalesce()
            parts = {"indices": values.indices(), "values": values.values()}
            return {k: self._tensor(v) for k, v in parts.items()} | {"shape": tuple(values.shape)}
        if values.is_quantized:
            return NOT_STORED
        values = compact(values.as_subclass(Tensor).resolve_conj().resolve_neg().cpu())
        if attributes := _tensor_attributes(tensor):  # such as the canvas of boxes
            return {"data": values} | {k: self.store(v, k) for k, v in attributes.items()}
        return values


def _is_image(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _tensor_attributes(tensor: Tensor) -> dict[str, Any]:
    own = {} if type(tensor) is Tensor else vars(tensor)
    return {name: value for name, value in own.items() if not name.startswith("_")}


def _is_graph(value: Any) -> bool:
    """Whether it is PyG's Data or Batch: a mapping with private attributes among its items."""
    return hasattr(type(value), "stores") and hasattr(type(value), "to_dict")


def _fields(value: Any) -> dict[Any, Any] | None:
    """Return the items or attributes of a container or object, or None if it is not data."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if _is_graph(value):
        stores = {s._key: dict(s) | _counts(s) for s in value.stores}
        return stores.pop(None) | stores  # a heterogeneous one has a store for each type
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, _NOT_DATA) or callable(value):
        return None
    state = object.__getstate__(value)  # its __dict__, or that and its slots
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})} or None


def _counts(store: Any) -> dict[str, Any]:
    """Return how a PyG Batch is split into its graphs."""
    return {name: vars(store)[name] for name in _GRAPH_COUNTS if name in vars(store)}


def rebuilt(stored: Any, like: Any) -> Any:
    """Return a stored value in the classes and on the devices of `like`. Both stay unchanged.

    Its tensors are copies, so that a step may change them in place.
    """
    if isinstance(stored, str) and stored == NOT_STORED:
        return like
    if isinstance(like, Tensor) and (tensor := _rebuilt_tensor(stored, like)) is not None:
        return tensor
    if isinstance(stored, dict):
        return _rebuilt_fields(stored, like)
    if isinstance(like, np.ndarray) and isinstance(stored, list):
        items = _rebuilt_items(stored, like.tolist())
        if like.dtype == object and like.ndim == 1:  # its items may be ragged
            return np.fromiter(items, object)
        return np.array(items, like.dtype.kind if like.dtype.kind in "US" else like.dtype)
    if isinstance(stored, list | tuple):
        is_sequence = isinstance(like, _SEQUENCES) and not hasattr(like, "_fields")
        items = _rebuilt_items(stored, list(like) if is_sequence else [])
        with suppress(TypeError):  # a subclass may take other arguments
            return type(like if is_sequence else stored)(items)
        return items
    if isinstance(stored, Tensor):
        return _rebuilt_array(stored.clone(), like)
    if isinstance(like, enum.Enum):
        return type(like).__members__.get(stored, like)
    is_converted = isinstance(like, np.generic | os.PathLike) and stored is not None
    return type(like)(stored) if is_converted else stored


def _rebuilt_items(stored: Any, live: list[Any]) -> list[Any]:
    """Rebuild each item like the live one at its place, or like the last if there are fewer."""
    live = live or [None]
    return [rebuilt(item, live[min(n, len(live) - 1)]) for n, item in enumerate(stored)]


def _rebuilt_array(values: Tensor, like: Any) -> Any:
    if isinstance(like, bytes | bytearray):
        return type(like)(values.numpy().tobytes())
    if _is_image(like):
        image = sys.modules["PIL.Image"].fromarray(values.numpy())
        if like.mode == "P" and image.mode == "L":
            image.putpalette(like.getpalette())
        return image
    return values.numpy() if isinstance(like, np.ndarray) else values


def _rebuilt_tensor(stored: Any, like: Tensor) -> Tensor | None:
    if like.is_nested and isinstance(stored, list):
        return torch.nested.nested_tensor(stored, layout=like.layout, device=like.device)
    fields = dict(stored) if isinstance(stored, dict) else {"data": stored}
    if fields.keys() == {"indices", "values", "shape"}:
        parts = fields["indices"].clone(), fields["values"].clone(), fields["shape"]
        sparse = torch.sparse_coo_tensor(*parts, device=like.device, check_invariants=True)
        return sparse.coalesce().to_sparse(layout=like.layout)
    if not isinstance(values := fields.pop("data", None), Tensor):
        return None
    values = values.to(like.device, copy=True)
    if values.ndim == like.ndim == 4 and like.stride(1) == 1 < like.shape[1]:
        values = values.contiguous(memory_format=torch.channels_last)
    if type(like) is not Tensor and not hasattr(like, "__tensor_flatten__"):
        values = values.as_subclass(type(like))
        own = _tensor_attributes(like)
        attributes = {name: rebuilt(fields.get(name, NOT_STORED), own[name]) for name in own}
        vars(values).update(vars(like) | attributes)
    return values.requires_grad_(like.requires_grad and values.is_floating_point())


def _rebuilt_fields(stored: dict[Any, Any], like: Any) -> Any:
    live = _fields(like)
    keys = {_Storer()._key(key) if not isinstance(key, str) else key: key for key in live or ()}
    fields = {keys.get(k, k): rebuilt(v, (live or {}).get(keys.get(k))) for k, v in stored.items()}
    if live is None:
        return fields
    if isinstance(like, tuple):
        return tuple.__new__(type(like), (fields.get(name, live[name]) for name in live))
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return type(like)(fields)  # type: ignore[call-arg]
    result = copy.copy(like)
    if _is_graph(like):
        for store in result.stores:
            own = fields if store._key is None else fields.get(store._key, {})
            for key in [*store, *_counts(store)]:
                if key in own:
                    setattr(store, key, own[key])
    elif isinstance(like, MutableMapping):
        for key in live.keys() - fields.keys():
            del result[key]
        for key, value in fields.items():
            result[key] = value
    else:
        for name in live.keys() & fields.keys():  # a file chooses no attribute's name
            object.__setattr__(result, name, fields[name])
    return result
