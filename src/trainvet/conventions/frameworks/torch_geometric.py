"""PyTorch Geometric's graphs and datasets."""

import sys
from typing import Any


def is_graph(value: object) -> bool:
    """A graph, or a batch of them, has a length and items, but they are its attributes."""
    module = sys.modules.get("torch_geometric.data.data")
    return bool(module and isinstance(value, module.BaseData))


def collate_fn_for(dataset: Any) -> Any:
    """Return the function with which PyG's DataLoader batches, or None for other datasets."""
    module = sys.modules.get("torch_geometric")
    if module and isinstance(dataset, module.data.Dataset):
        return module.loader.DataLoader(dataset).collate_fn
    return None
