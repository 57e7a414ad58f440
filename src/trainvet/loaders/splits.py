"""Finding the splits in what a target gives, and choosing one."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, count, islice
from typing import Any

from trainvet.conventions.frameworks import FRAMEWORKS, torch_geometric
from trainvet.conventions.frameworks.framework import Splits
from trainvet.core.errors import TargetError
from trainvet.core.text import listing
from trainvet.loaders.wrappers import loader_in

_SPELLINGS = {
    "train": ("train", "training", "trn", "fit"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "tst"),
    "predict": ("predict",),
}
_BY_POSITION = ("train", "val", "test")
_MAX_PARTS = 32  # a longer list holds batches


def standard_name(split: str) -> str | None:
    """Return a name such as "val" for "valid_loader", or None for an unknown one."""
    word = split.lower().replace("-", "_").replace("/", "_").partition("_")[0]
    return next((name for name, words in _SPELLINGS.items() if word in words), None)


def _is_standard(split: str) -> bool:
    return any(split.lower() in words for words in _SPELLINGS.values())


def is_array(value: object) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "ndim") and not is_torch_data(value)


def is_one_batch(value: object) -> bool:
    """Whether it is a batch, although it can be iterated over."""
    return isinstance(value, Mapping) or is_array(value) or torch_geometric.is_graph(value)


def is_torch_data(value: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(data) and isinstance(value, (data.Dataset, data.DataLoader))  # type: ignore[union-attr]


def is_dataset(value: object) -> bool:
    if is_torch_data(value):
        return not isinstance(value, sys.modules["torch.utils.data"].DataLoader)
    is_indexed = hasattr(type(value), "__len__") and any(
        hasattr(type(value), name) for name in ("__getitem__", "__getitems__")
    )
    is_plain = isinstance(value, str | bytes | list | tuple | range) or is_one_batch(value)
    return is_indexed and not is_plain and not _is_model_or_optimizer(value)


def _is_model_or_optimizer(value: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, (torch.nn.Module, torch.optim.Optimizer)))


def is_setup(value: Any) -> bool:
    """Whether it is a model or an optimizer, or holds one and no array, so that it is no batch."""
    parts = list(islice(value.values(), _MAX_PARTS)) if isinstance(value, Mapping) else [value]
    if isinstance(value, tuple | list):
        return any(map(_is_model_or_optimizer, value[:_MAX_PARTS]))
    return any(map(_is_model_or_optimizer, parts)) and not any(map(is_array, parts))


def models_in(value: Any) -> list[Any]:
    """Return the models that a target gives beside its data."""
    parts = value.values() if isinstance(value, Mapping) else value
    if not isinstance(value, Mapping | tuple | list):
        parts = [value, *getattr(value, "__dict__", {}).values()]  # such as a trainer
    torch = sys.modules.get("torch")
    return [p for p in islice(parts, _MAX_PARTS) if torch and isinstance(p, torch.nn.Module)]


def is_data(value: object) -> bool:
    """Whether it can only be a source of batches, and not a batch or a part of one."""
    if is_torch_data(value) or hasattr(value, "__next__"):
        return True
    data = sys.modules.get("torch.utils.data")
    is_plain = isinstance(value, str | bytes | list | tuple | range | set)
    if is_plain or is_one_batch(value) or (data and isinstance(value, data.Sampler)):
        return False
    if _is_model_or_optimizer(value):
        return False
    # An object that is both iterable and indexable may be a batch, unless it is Hugging Face's.
    if hasattr(value, "column_names"):
        return True
    is_config = hasattr(type(value), "to_dict")  # which iterates over its keys
    return not is_config and hasattr(type(value), "__iter__") != hasattr(type(value), "__getitem__")


def splits_of(value: Any, name: str) -> Splits | None:
    """Return the splits, or None if `value` is a single dataset, loader or iterable."""
    for framework in FRAMEWORKS:
        if framework.splits_of and (found := framework.splits_of(value, name)) is not None:
            return found
    if _is_certainly_data(value):
        return None
    if isinstance(value, Mapping):
        parts = dict(value)
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        parts = value._asdict()
    elif dataclasses.is_dataclass(value) and not (is_dataset(value) or is_data(value)):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list):
        return _splits_by_position(value[:_MAX_PARTS], name)
    else:
        return None
    named = dict(_named_data(parts, ""))
    beside = _beside_loaders(named.values())
    splits: Splits = {k: partial(_identity, v) for k, v in named.items() if not beside(v)}
    return splits or _nested_splits(islice(parts.values(), _MAX_PARTS), name)


def _splits_by_position(parts: Sequence[Any], name: str) -> Splits | None:
    """Name the data train, val and test in turn, skipping models, samplers and the like."""
    if not any(map(_is_certainly_data, parts)):
        if found := _nested_splits(parts, name):
            return found
        if not any(map(is_data, parts[: len(_BY_POSITION)])):
            return None
    beside = _beside_loaders(parts)
    slots = [part for part in parts if part is None or (is_data(part) and not beside(part))]
    while slots[0] is None and is_setup(parts):  # such as a scheduler, and no missing split
        del slots[0]
    names = chain(_BY_POSITION, map("split {}".format, count(len(_BY_POSITION))))
    named = zip(names, slots, strict=False)
    return {key: partial(_identity, part) for key, part in named if part is not None}


def _is_certainly_data(value: object) -> bool:
    return is_torch_data(value) or loader_in(value) is not None


def _beside_loaders(parts: Iterable[Any]) -> Callable[[Any], bool]:
    """Return a test for what is no split beside these loaders: their datasets, or a vocabulary."""
    loaders = [loader for loader in map(loader_in, parts) if loader is not None]

    def is_no_split(part: Any) -> bool:
        if any(part is loader.dataset for loader in loaders):
            return True
        is_source = hasattr(type(part), "__iter__") or is_torch_data(part)
        return bool(loaders) and not is_source

    return is_no_split


def _nested_splits(parts: Iterable[Any], name: str) -> Splits | None:
    """Return the splits of the first part that is a data module, or a container of loaders."""
    for part in parts:
        inside = part.values() if isinstance(part, Mapping) else part
        if not isinstance(part, Mapping | tuple | list):
            inside = getattr(part, "__dict__", {}).values()
        holds_data = any(map(_is_certainly_data, islice(inside, _MAX_PARTS)))
        if (holds_data or hasattr(part, "train_dataloader")) and (found := splits_of(part, name)):
            return found
    return None


def _identity(value: Any) -> Any:
    return value


def _named_data(parts: Mapping[Any, Any], prefix: str) -> Iterable[tuple[str, Any]]:
    for key, part in parts.items():
        is_split = _is_standard(str(key))
        if isinstance(part, Mapping) and is_split and not prefix:
            yield from _named_data(part, f"{key}/")
        elif is_data(part) or (is_split and (isinstance(part, list) or is_dataset(part))):
            yield f"{prefix}{key}", part


def choose(splits: Splits, asked: str, name: str) -> str:
    if asked in splits:
        return asked
    standard = standard_name(asked) if _is_standard(asked) else ""
    matches = [s for s in splits if s.endswith(f"/{asked}") or standard_name(s) == standard]
    if len(matches) == 1:
        return matches[0]
    hint = f"Choose one with --split: {listing(list(splits), 20) or 'it has none'}."
    raise TargetError(f"{name} has no split {asked!r}", hint)
