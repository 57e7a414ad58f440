"""How a script divides its work between the ranks."""

import gc
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

# torch's and accelerate's helpers for it, and what people call their own.
_AVERAGES = re.compile("LocalSGD|Averager|DiLoCo", re.IGNORECASE)
# The attributes by which DTensor, FSDP, DeepSpeed and Megatron mark a part of a weight.
_SHARD_MARKS = ("placements", "_fsdp_flattened", "_is_flat_param", "ds_id", "tensor_model_parallel")
_SHARDED_MODULES = {"FSDPModule": "FSDP2", "FullyShardedDataParallel": "FSDP"}
_SHARDED_TENSORS = {"_local_tensor": "DTensor", "_fsdp_flattened": "FSDP", "ds_id": "DeepSpeed"}
_DATA_AXES = re.compile(r"(dp|ddp|fsdp|data|replicate|shard)(_(replicate|shard|parallel))?")


class Parallelism(NamedTuple):
    wrappers: list[DistributedDataParallel]
    peers: tuple[int, ...] | None  # the ranks that only split the data with this one, if known
    is_averaged: bool  # as by local SGD


def is_shard(weight: Tensor) -> bool:
    return any(hasattr(weight, mark) for mark in _SHARD_MARKS)


def parallelism_of(models: list[nn.Module]) -> Parallelism:
    """Return how the models are spread. The heap is searched, as a wrapper may never be called."""
    objects = gc.get_objects()
    kinds = set(map(type, objects))
    of_wrappers = {kind for kind in kinds if issubclass(kind, DistributedDataParallel)}
    own = {id(p) for model in models for p in model.parameters()}
    wrappers = [
        value
        for value in objects
        if type(value) in of_wrappers and not own.isdisjoint(map(id, value.parameters()))
    ]
    is_averaged = any(_AVERAGES.search(kind.__name__) for kind in kinds)
    if wrappers:
        peers = distributed.get_process_group_ranks(wrappers[0].process_group)
        return Parallelism(wrappers, tuple(peers), is_averaged)
    everyone = tuple(range(distributed.get_world_size()))
    groups = distributed.distributed_c10d._world.pg_group_ranks.values()
    is_whole = all(len(group) == len(everyone) for group in groups)
    is_known = is_whole and all(map(_splits_only_data, models))
    return Parallelism([], everyone if is_known else None, is_averaged)


def _splits_only_data(model: nn.Module) -> bool:
    """Return False for tensor, sequence or context parallelism, whose ranks share a batch."""
    meshes = {p.device_mesh for p in model.parameters() if hasattr(p, "device_mesh")}
    axes = (axis for mesh in meshes for axis in mesh.mesh_dim_names or ())
    has_fsdp = any(hasattr(type(module), "unshard") for module in model.modules())
    return not meshes or (has_fsdp and all(map(_DATA_AXES.fullmatch, axes)))


def sharded_by(models: Iterable[nn.Module], parameters: Sequence[Tensor]) -> str | None:
    """Return what spreads the weights over the ranks. Gathering them would take a collective."""
    kinds = {type(module) for model in models for module in model.modules()}
    found = [_SHARDED_MODULES.get(base.__name__) for kind in kinds for base in kind.__mro__]
    found += [by for key, by in _SHARDED_TENSORS.items() for p in parameters if hasattr(p, key)]
    return next(filter(None, found), None)
