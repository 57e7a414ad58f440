"""Short values that are equal on two ranks if their tensors or datasets are."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainvet.loaders.wrappers import length
from trainvet.loop.ranks.traces import Digest
from trainvet.loop.tensors import local_values, sample_of

_ITEMS = 16  # of a list in a dataset
_DEPTH = 6


def digest(value: object) -> Digest:
    """Return a checksum that, unlike `hash`, is the same in every process."""
    return zlib.crc32(repr(value).encode())


def weight_digest(weight: Tensor) -> Digest:
    return zlib.crc32(sample_of(weight).contiguous().view(torch.uint8).numpy(force=True).data)


def data_digest(tensors: Iterable[Tensor]) -> Digest | None:
    """Digest each tensor's shape, a sample and its sum, which tells mostly padded ones apart."""
    plain = (local_values(tensor) for tensor in tensors if not tensor.is_nested)
    parts = [(t.shape, weight_digest(t), t.sum().item()) for t in plain]
    return digest(parts) if parts else None


def dataset_digest(dataset: Any) -> Digest | None:
    """Return a digest of its arrays, lists and paths, or None if none has an item for each sample.

    Equal indices then mean equal samples. Its own numbers are left out: one may be a rank's seed.
    """
    stored = list(_stored(dataset))
    is_listed = any(length(value) == length(owner) for owner, value in stored)
    return digest([_summary(value, _DEPTH) for _, value in stored]) if is_listed else None


def _stored(dataset: Any, depth: int = _DEPTH) -> Iterator[tuple[Any, Any]]:
    """Yield what it and the datasets inside it hold, each with its owner."""
    values = [dataset] if isinstance(dataset, list) else getattr(dataset, "__dict__", {}).values()
    for value in values:
        members = list(value.values()) if isinstance(value, dict) else value
        is_fields = isinstance(members, list | tuple) and len(members) < min(_ITEMS, len(dataset))
        for member in members if is_fields else [value]:
            if isinstance(member, Dataset):
                yield from _stored(member, depth - 1) if depth and length(member) else ()
            elif isinstance(member, list | tuple | range | str | os.PathLike) or _is_array(member):
                yield dataset, member


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") and bool(getattr(value, "shape", None))


def _summary(value: Any, depth: int) -> object:
    """Return a few of its items, and not all, since an array may be mapped from a large file."""
    if isinstance(value, int | float | str | bytes | range | os.PathLike):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    if depth and (isinstance(value, list | tuple) or _is_array(value)):
        items = getattr(value, "iloc", value)  # the rows of a DataFrame
        chosen = (items[index] for index in range(0, len(value), len(value) // _ITEMS + 1))
        return len(value), [_item_summary(item, depth - 1) for item in chosen]
    return None


def _item_summary(item: Any, depth: int) -> object:
    if isinstance(item, Tensor):
        return data_digest([item])
    if hasattr(item, "flat"):  # NumPy's
        return item.ravel()[:: item.size // _ITEMS**2 | 1].tolist()
    return _summary(item, depth)
