"""PyTorch Geometric's datasets."""

import sys
from typing import Any


def collate_fn_for(dataset: Any) -> Any:
    """Return the function with which PyG's DataLoader batches, or None for other datasets."""
    module = sys.modules.get("torch_geometric")
    if module and isinstance(dataset, module.data.Dataset):
        return module.loader.DataLoader(dataset).collate_fn
    return None
