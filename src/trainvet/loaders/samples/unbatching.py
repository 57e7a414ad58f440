"""Taking a batch apart into its samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trainvet.loaders.splits import is_array

_MAX_SLOTS = 16


def samples_in(batch: Any) -> list[Any] | None:
    """Split a collated batch, or return None if its fields differ in length."""
    # A list inside it has an item for each sample or, as a batch of several crops does, a field.
    readings = _has_unlike_arrays, lambda _: False, _has_only_arrays
    return next(filter(None, (_split(batch, holds_fields) for holds_fields in readings)), None)


def _has_only_arrays(items: Sequence[Any]) -> bool:
    return 0 < len(items) <= _MAX_SLOTS and all(map(is_array, items))


def _has_unlike_arrays(items: Sequence[Any]) -> bool:
    """Whether it is like [images, labels], which `zip` of two loaders puts inside a batch."""
    return _has_only_arrays(items) and len({(item.ndim, item.dtype) for item in items}) > 1


def _split(batch: Any, holds_fields: Callable[[Sequence[Any]], bool]) -> list[Any] | None:
    def has_slots(value: Any) -> bool:
        return isinstance(value, tuple | list) and (value is batch or holds_fields(value))

    def columns(value: Any) -> Iterator[Any]:
        if isinstance(value, Mapping) or has_slots(value):
            for part in value.values() if isinstance(value, Mapping) else value:
                yield from columns(part)
        else:
            yield value

    def row(value: Any, position: int) -> Any:
        if isinstance(value, Mapping):
            return {key: row(item, position) for key, item in value.items()}
        if has_slots(value):
            return tuple(row(item, position) for item in value)
        return value[position]

    lengths = set(map(_rows, columns(batch)))
    size = lengths.pop() if len(lengths) == 1 else 0
    return [row(batch, position) for position in range(size)] or None


def _rows(column: Any) -> int:
    is_sized = (is_array(column) and column.ndim) or isinstance(column, tuple | list)
    return len(column) if is_sized else 0


def is_list_of_samples(fetched: Any, size: int) -> bool:
    """Whether it lists `size` samples, and is no batch of as many fields, such as [x, y]."""
    if not isinstance(fetched, list | tuple) or len(fetched) != size:
        return False
    ranks = {getattr(item, "ndim", None) for item in fetched}
    return len(ranks) == 1 or len(samples_in(fetched) or ()) != size


def samples_fetched(fetched: Any, size: int) -> list[Any] | None:
    """Return the samples that a dataset gave for `size` indices, or None if it is not clear."""
    samples = list(fetched) if is_list_of_samples(fetched, size) else samples_in(fetched)
    return samples if samples and len(samples) == size else None
