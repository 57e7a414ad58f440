"""Put the tensors of a state, which are read onto the CPU, on the devices where they belong."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trainvet.core.tensor import Tensor


def to_own_devices(state: Any, live: Any, model: nn.Module, node: Any = None) -> Any:
    """Return `state` with each tensor where the object's `live` state has its own.

    The saved device is rank 0's, and may be another machine's. So it counts only for a tensor that
    `live` lacks. It is in `node`, from which the state was read.
    """
    if isinstance(state, torch.Tensor):
        if isinstance(live, torch.Tensor):
            return state.to(live.device)
        return state.to(_device_for(node.device, model)) if isinstance(node, Tensor) else state
    if isinstance(state, dict):
        own = live if isinstance(live, Mapping) else {}
        for key, value in state.items():
            state[key] = to_own_devices(value, own.get(key), model, node and node[key])
    elif type(state) in (list, tuple):
        items = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        moved = (
            to_own_devices(v, items.get(n), model, node and node[n]) for n, v in enumerate(state)
        )
        return type(state)(moved)
    return state


def _device_for(saved: str, model: nn.Module) -> torch.device:
    """For a tensor that the object has yet to make, such as a running average."""
    if saved == "cpu":
        return torch.device("cpu")
    in_use = {str(parameter.device): parameter.device for parameter in model.parameters()}
    return in_use.get(saved) or next(iter(in_use.values()), torch.device("cpu"))
