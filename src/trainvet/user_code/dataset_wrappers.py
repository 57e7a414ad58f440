"""Find the user's own dataset inside torch's Subset, ConcatDataset and ChainDataset."""

import sys
from bisect import bisect_right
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


def subsets_around(dataset: Any) -> list[Any]:
    """Return the dataset if it is a Subset, and each Subset that this wraps directly."""
    data = sys.modules.get("torch.utils.data")
    is_subset = data and isinstance(dataset, data.Subset)
    return [dataset, *subsets_around(dataset.dataset)] if is_subset else []


def inner_dataset(dataset: Any) -> Any:
    return list(_nested_datasets(dataset))[-1]


def inner_datasets(dataset: Any) -> list[Any]:
    """Return all of the user's own datasets, also each of several that are joined."""
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(dataset, data.Subset):
        return inner_datasets(dataset.dataset)
    if data and isinstance(dataset, data.ConcatDataset):
        parts = (inner for part in dataset.datasets for inner in inner_datasets(part))
        return list({id(part): part for part in parts}.values())
    return [dataset]


def inner_row(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Return the user's own dataset that has this sample, and its index there."""
    data = sys.modules["torch.utils.data"]
    while isinstance(dataset, data.Subset | data.ConcatDataset):
        if isinstance(dataset, data.Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            part = bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
    return dataset, index


def dataset_collate_fn(dataset: Any, *names: str) -> Callable[[list[Any]], Any] | None:
    """Return the outermost dataset's function that has one of these names, or None."""
    parts = [part for part in _nested_datasets(dataset) if not is_datapipe(part)]
    found = filter(callable, (getattr(part, name, None) for part in parts for name in names))
    return next((function for function in found if not _packs_storage(function)), None)


def is_datapipe(dataset: Any) -> bool:
    """Whether it is a DataPipe, whose `collate` adds a stage and is no collate function."""
    data = sys.modules.get("torch.utils.data")
    return bool(data and isinstance(dataset, (data.IterDataPipe, data.MapDataPipe)))


def _packs_storage(function: Any) -> bool:
    """Whether it is PyG's `InMemoryDataset.collate`, which is for saving and adds no offsets."""
    return getattr(function, "__module__", None) == "torch_geometric.data.in_memory_dataset"


def has_own_getitems(dataset: Any) -> bool:
    """Whether it fetches a batch in one call. A Subset only passes that call on, if it can."""
    subset = sys.modules["torch.utils.data"].Subset
    while getattr(type(dataset), "__getitems__", None) is subset.__getitems__:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def only_slices_tensors(dataset: Any) -> bool:
    """Whether it is a TensorDataset or a Subset of one, so that reading runs no user code."""
    data = sys.modules["torch.utils.data"]
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return type(dataset) is data.TensorDataset
