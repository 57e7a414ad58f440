"""Looking through torch's Subset, ConcatDataset and ChainDataset to the user's own dataset."""

import sys
from collections.abc import Callable, Iterator
from typing import Any


def _nested_datasets(dataset: Any) -> Iterator[Any]:
    """The dataset, and each that it wraps in turn. Of several joined, the first stands for all."""
    yield dataset
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(dataset, data.Subset):
        yield from _nested_datasets(dataset.dataset)
    elif data and isinstance(dataset, data.ConcatDataset | data.ChainDataset):
        parts = dataset.datasets
        if parts and not isinstance(parts, Iterator):  # which looking would use up
            yield from _nested_datasets(next(iter(parts)))


def inner_dataset(dataset: Any) -> Any:
    return list(_nested_datasets(dataset))[-1]


def own_collate(dataset: Any, *names: str) -> Callable[[list[Any]], Any] | None:
    """The outermost function under one of these names."""
    found = (getattr(part, name, None) for part in _nested_datasets(dataset) for name in names)
    return next(filter(callable, found), None)
