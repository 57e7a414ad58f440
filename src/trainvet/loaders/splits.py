"""Finding the splits in what a target gives, and choosing one."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from trainvet.conventions.frameworks import FRAMEWORKS
from trainvet.conventions.frameworks.framework import Splits
from trainvet.core.errors import TargetError
from trainvet.core.text import listing

_SPELLINGS = {
    "train": ("train", "training", "trn", "fit"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "tst"),
    "predict": ("predict",),
}


def standard_name(split: str) -> str | None:
    """Return a name such as "val" for "valid_loader", or None for an unknown one."""
    word = split.lower().replace("-", "_").replace("/", "_").partition("_")[0]
    return next((name for name, words in _SPELLINGS.items() if word in words), None)


def _is_standard(split: str) -> bool:
    return any(split.lower() in words for words in _SPELLINGS.values())


def is_array(value: object) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "ndim") and not is_torch_data(value)


def is_torch_data(value: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(data) and isinstance(value, (data.Dataset, data.DataLoader))  # type: ignore[union-attr]


def is_dataset(value: object) -> bool:
    if is_torch_data(value):
        return not isinstance(value, sys.modules["torch.utils.data"].DataLoader)
    is_indexed = hasattr(type(value), "__len__") and any(
        hasattr(type(value), name) for name in ("__getitem__", "__getitems__")
    )
    is_plain = isinstance(value, str | bytes | list | tuple | range | Mapping) or is_array(value)
    return is_indexed and not is_plain


def is_data(value: object) -> bool:
    """Whether it can only be a source of batches, and not a batch or a part of one."""
    if is_torch_data(value) or hasattr(value, "__next__"):
        return True
    data = sys.modules.get("torch.utils.data")
    is_plain = isinstance(value, str | bytes | list | tuple | range | set | Mapping)
    if is_plain or is_array(value) or (data and isinstance(value, data.Sampler)):
        return False
    # An object that is both iterable and indexable may be a batch, unless it is Hugging Face's.
    return hasattr(value, "column_names") or (
        hasattr(type(value), "__iter__") != hasattr(type(value), "__getitem__")
    )


def splits_of(value: Any, name: str) -> Splits | None:
    """Return the splits, or None if `value` is a single dataset, loader or iterable."""
    for framework in FRAMEWORKS:
        if framework.splits_of and (found := framework.splits_of(value, name)) is not None:
            return found
    if is_torch_data(value):
        return None
    if isinstance(value, Mapping):
        parts = dict(value)
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        parts = value._asdict()
    elif dataclasses.is_dataclass(value) and not (is_dataset(value) or is_data(value)):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list) and any(map(is_data, value[:3])):
        # Samplers, class counts and the like often come with the loaders.
        datasets = [part for part in value if part is None or is_data(part)]
        parts = dict(zip(("train", "val", "test"), datasets, strict=False))
    else:
        return None
    return {key: partial(_identity, part) for key, part in _named_data(parts, "")} or None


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
