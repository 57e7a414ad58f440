"""Objects around a DataLoader, such as timm's PrefetchLoader, Fabric's loader and a WebLoader."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from trainvet.conventions.frameworks import webdataset

# The loaders of these packages only move, share out or count the batches of torch's.
_SETS_EPOCHS = ("accelerate", "lightning", "lightning_fabric")
_KEEPS_BATCHES = ("torch", "torchdata", "trainvet", *_SETS_EPOCHS)
_MAX_DEPTH = 4


def length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # TypeError or NotImplementedError, depending on the class
        return None


def is_loader(value: object) -> bool:
    """Whether it is a DataLoader. A subclass that never called its `__init__` does not count."""
    data = sys.modules.get("torch.utils.data")
    return bool(data and isinstance(value, data.DataLoader) and hasattr(value, "batch_sampler"))


def is_running(value: object) -> bool:
    """Whether it keeps an iterator of its own, which a copy would share."""
    attributes = getattr(value, "__dict__", {})
    return any(hasattr(v, "__next__") for name, v in attributes.items() if name != "_iterator")


def held_loaders(value: object, depth: int = _MAX_DEPTH) -> list[str]:
    """Return the names of its attributes that are DataLoaders, or wrappers of one."""
    attributes = getattr(value, "__dict__", {})
    return [name for name, held in attributes.items() if loader_in(held, depth - 1) is not None]


def _inner(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Return the loader or wrapper whose batches it passes on, or None."""
    if stages := webdataset.stages_of(value):
        return stages[0] if is_loader(stages[0]) else None
    kind, data = type(value), sys.modules.get("torch.utils.data")
    if not (data and hasattr(kind, "__iter__")) or isinstance(value, data.Dataset | Mapping):
        return None
    if any(hasattr(kind, name) for name in ("__getitem__", "__next__", "__del__")):
        return None
    names = [] if is_running(value) else held_loaders(value, depth)
    inner = vars(value)[names[0]] if len(names) == 1 else None
    # With another length it may read only a part, or other data too.
    return inner if inner is not None and length(inner) == length(value) else None


def _layers(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Yield the object and each that it wraps, down to the DataLoader."""
    while value is not None and depth:
        yield value
        value, depth = None if is_loader(value) else _inner(value, depth), depth - 1


def loader_in(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Return the DataLoader that it is or wraps, or None."""
    return next(filter(is_loader, _layers(value, depth)), None)


def shallow_copy(value: Any) -> Any:
    """Copy the attributes. Under `copy.copy`, some classes would build a new loader."""
    copied = object.__new__(type(value))
    vars(copied).update(vars(value))
    return copied


def rewrapped(wrapper: Any, loader: Any) -> Any:
    """Return a copy of the wrapper that has this loader in place of its own."""
    if is_loader(wrapper):
        return loader
    copied = shallow_copy(wrapper)
    if stages := webdataset.stages_of(wrapper):
        copied.pipeline = [loader, *stages[1:]]
    else:
        (name,) = held_loaders(wrapper)
        vars(copied)[name] = rewrapped(vars(wrapper)[name], loader)
    return copied


def _iterating_packages(layer: Any) -> set[str]:
    methods = (getattr(type(layer), name, None) for name in ("__iter__", "_get_iterator"))
    return {getattr(m, "__module__", "builtins").partition(".")[0] for m in methods if m}


def changer_of_batches(value: Any) -> str | None:
    """Return the name of a wrapper or subclass that may change what the collate function gives."""
    for layer in _layers(value) if loader_in(value) is not None else ():
        if stages := webdataset.stages_of(layer):
            may_change = len(stages) > 1
        else:
            may_change = not _iterating_packages(layer).issubset(_KEEPS_BATCHES)
        if may_change:
            return type(layer).__name__
    return None


def seeds_samples(value: Any) -> bool:
    """Whether it seeds the draws for each sample by its index, as `training.make_loaders` does."""
    return "trainvet" in _iterating_packages(loader_in(value))


def sets_epochs(value: Any) -> bool:
    """Whether it calls its sampler's `set_epoch` itself."""
    return any(_iterating_packages(layer).intersection(_SETS_EPOCHS) for layer in _layers(value))
