"""Trains a step under FSDP in two processes, and saves in each way: save_on_two_ranks.py FOLDER"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only


def save_all(folder, rank):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(40, 5), torch.nn.Linear(5, 1))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model(torch.randn(8, 40)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    columns = torch.randn(6, 7)
    columns[4, 1] = columns[2, 5] = float("nan")
    data = {
        "columns": distribute_tensor(columns, mesh, [Shard(1)]),
        "tiny": distribute_tensor(torch.arange(6).view(2, 3), mesh, [Shard(1)]),
        "copied": distribute_tensor(torch.ones(3).bfloat16(), mesh, [Replicate()]),
    }
    state = {"model": weights, "optimizer": moments, "data": data, "epoch": 3, "val_loss": 0.5}
    dcp.save(state, checkpoint_id=folder / "usual")
    dcp.save(state, checkpoint_id=folder / "index_per_rank", use_collectives=False)
    form = SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(folder / "safetensors", serialization_format=form)
    dcp.save(state, storage_writer=writer)
    dcp.save({"model": weights, "step": 100}, checkpoint_id=folder / "run/step-100")
    whole = tree_map_only(DTensor, DTensor.full_tensor, state)
    if rank == 0:
        torch.save(whole, folder / "whole.pt")
    summed = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    older = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 3)
    own = {**weights, "copied": data["copied"], "summed": summed, "older": older}
    torch.save(own, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    child = os.fork()  # after the imports, which are most of the time
    folder, rank = Path(sys.argv[1]), int(child == 0)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    save_all(folder, rank)
    dist.barrier()
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
