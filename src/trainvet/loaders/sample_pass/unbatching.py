"""Taking a batch apart into its samples."""

from collections.abc import Mapping
from typing import Any

from trainvet.loaders.splits import is_array


def samples_in(batch: Any) -> list[Any] | None:
    """Split a collated batch, or return None if its fields differ in length."""

    def lengths(value: Any, is_top: bool) -> set[int]:
        if isinstance(value, Mapping) or (is_top and isinstance(value, tuple | list)):
            parts = value.values() if isinstance(value, Mapping) else value
            return set().union(*(lengths(part, False) for part in parts))
        is_sized = (is_array(value) and value.ndim) or isinstance(value, tuple | list)
        return {len(value) if is_sized else 0}

    def part(value: Any, position: int, is_top: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: part(item, position, False) for key, item in value.items()}
        if is_top and isinstance(value, tuple | list):
            return tuple(part(item, position, False) for item in value)
        return value[position]

    found = lengths(batch, True)
    size = found.pop() if len(found) == 1 else 0
    return [part(batch, position, True) for position in range(size)] or None


def is_list_of_samples(fetched: Any, size: int) -> bool:
    """Tell it from a batch that happens to have as many fields as samples, such as [x, y]."""
    if not isinstance(fetched, list | tuple) or len(fetched) != size:
        return False
    ranks = {getattr(item, "ndim", None) for item in fetched}
    return len(ranks) == 1 or len(samples_in(fetched) or ()) != size


def samples_fetched(fetched: Any, size: int) -> list[Any] | None:
    """Return the samples that a dataset gave for `size` indices, or None if it is not clear."""
    samples = list(fetched) if is_list_of_samples(fetched, size) else samples_in(fetched)
    return samples if samples and len(samples) == size else None
