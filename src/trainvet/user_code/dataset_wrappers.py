"""Find the user's own dataset inside torch's Subset, ConcatDataset and ChainDataset."""

import sys
from collections.abc import Callable, Iterator
from typing import Any


def _nested_datasets(dataset: Any) -> Iterator[Any]:
    """Yield the dataset and each that it wraps. Of several joined ones, take the first."""
    yield dataset
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(dataset, data.Subset):
        yield from _nested_datasets(dataset.dataset)
    elif data and isinstance(dataset, data.ConcatDataset | data.ChainDataset):
        parts = dataset.datasets
        if parts and not isinstance(parts, Iterator):  # which reading would exhaust
            yield from _nested_datasets(next(iter(parts)))


def inner_dataset(dataset: Any) -> Any:
    return list(_nested_datasets(dataset))[-1]


def dataset_collate_fn(dataset: Any, *names: str) -> Callable[[list[Any]], Any] | None:
    """Return the outermost dataset's function that has one of these names, or None."""
    found = (getattr(part, name, None) for part in _nested_datasets(dataset) for name in names)
    return next(filter(callable, found), None)
