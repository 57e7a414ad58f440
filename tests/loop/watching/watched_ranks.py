"""Watches each scenario on two real ranks, and pickles how it ended into the given folder."""

import contextlib
import gc
import os
import pickle
import sys
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

LOOP = """
from contextlib import nullcontext
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
rank, x, y = dist.get_rank(), torch.randn(96, 4), torch.arange(96) % 2
{plant}
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
{wrap}
optimizer = {optimizer}(model.parameters(), lr=0.01)
sampler = torch.utils.data.DistributedSampler(x, shuffle=False)
scaler = torch.amp.GradScaler("cpu", 2.**19, growth_interval=2)
def root(inputs): return (net[0].weight.sum() * inputs[:, 0]).abs().sqrt().mean()
def train():
    for number, (inputs, labels) in enumerate(DataLoader(TensorDataset(x, y), 4, sampler=sampler)):
        {start}
        with {context}:
            loss = {loss}
            {test}
            {backward}
        {before_step}
        {step}
        optimizer.zero_grad()
        {after_step}
{train}
"""


def loop(**changes):
    parts = dict.fromkeys(("plant", "start", "test", "before_step", "after_step"), "pass")
    parts |= {"wrap": "model = DDP(net)", "optimizer": "torch.optim.Adam", "train": "train()"}
    parts |= {"context": "nullcontext()", "loss": "F.cross_entropy(model(inputs), labels)"}
    parts |= {"backward": "loss.backward()", "step": "optimizer.step()"}
    return LOOP.format_map(parts | changes)


# Each is in batch 7 of rank 1.
SAMPLES = (57, 59, 61, 63)
NAN, IGNORED = "x[59, 2] = float('nan')", "y[57:64:2] = -100"
ROOT = {"plant": "x[59, 0] = 0", "loss": "F.cross_entropy(model(inputs), labels) + root(inputs)"}
HALF = "F.cross_entropy(model(inputs).half().float(), labels)"
SCALED = {"backward": "scaler.scale(loss).backward()", "loss": HALF}
SCALED["step"] = "scaler.step(optimizer); scaler.update()"
ACCUMULATED = {
    "context": "nullcontext() if number % 3 == 2 else model.no_sync()",
    "before_step": "if number % 3 != 2: continue",
}
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), 1)"
AVERAGE = "[dist.all_reduce(p.grad.div_(2)) for p in net.parameters()]"
BRANCH = """
net.append(nn.Linear(2, 2))
net.forward = lambda x, n: net[: 3 if n > 5 else 4](x)
model = DDP(net, find_unused_parameters=True)"""
GAN = {
    "wrap": "model, critic = DDP(net), DDP(nn.Linear(2, 2))\n"
    "other = torch.optim.SGD(critic.parameters(), 0.01)",
    "start": "other.zero_grad(); critic(model(inputs).detach()).mean().backward(); other.step()",
    "loss": "F.cross_entropy(critic(model(inputs)), labels)",
}
ZERO = "(lambda p, lr: dist.optim.ZeroRedundancyOptimizer(p, torch.optim.Adam, lr=lr))"
STYLES = {
    "clipped": {"before_step": CLIP},
    "scaled": SCALED,
    "no_sync": ACCUMULATED,
    "unused": {"wrap": BRANCH, "loss": "F.cross_entropy(model(inputs, number), labels)"},
    "static": {"wrap": "model = DDP(net, static_graph=True, gradient_as_bucket_view=True)"},
    "by hand": {"wrap": "model = net", "before_step": f"{AVERAGE}; {CLIP}"},
    "gan": GAN,
    "zero": {"optimizer": ZERO},
}
STEPS = {"no_sync": 2, "gan": 15}  # of batch 7, where it is not 7
FSDP = "model = dist.fsdp.fully_shard(net, mesh=dist.device_mesh.init_device_mesh('cpu', (2,)))"
JOIN = SCALED | {
    "start": "if rank and number == 3: break",
    "train": "for epoch in range(2):\n    with model.join(): train()",
}
AGREED_TEST = "bad = loss.isnan().float(); dist.all_reduce(bad)\n            if bad: continue"
# Rank 0 is late for the first fault, as if it saved there, and is in time for the second.
SLOW = """model = DDP(net)
from trainvet.loop.watching.response.ranks import Ranks
def gather(self, topic, value, seconds, gather=Ranks.gather):
    Ranks.gather = gather
    rank or dist.barrier()
    answers = gather(self, topic, value, 0)
    rank and dist.barrier()
    return answers
Ranks.gather = gather"""
RATE = "optimizer.param_groups[0]['lr'] = float('nan') if number == 7 else 0.01"
HEALTHY = {name: loop(**STYLES[name]) for name in ("scaled", "no_sync", "unused", "static")}
HEALTHY |= {"join": loop(**JOIN), "fsdp": loop(wrap=FSDP)}
SCENARIOS = {
    **{(name, "healthy"): source for name, source in HEALTHY.items()},
    **{(name, "skip"): loop(plant=IGNORED, **style) for name, style in STYLES.items()},
    ("plain", "stop"): loop(plant=NAN),
    ("plain", "continue"): loop(plant=NAN),
    ("buffer", "stop"): loop(plant="x[59, 2] = 1e22"),
    ("gradient", "stop"): loop(**ROOT),
    ("gradient, no_sync", "stop"): loop(**ROOT, **ACCUMULATED),
    ("update, saved", "stop"): loop(start=RATE, after_step="torch.save({}, f'{rank}.pt')"),
    ("own test on all", "stop"): loop(plant="x[58:60] = float('nan')", test="assert loss == loss"),
    ("own test", "skip"): loop(plant=NAN, test=AGREED_TEST),
    ("raising clip", "stop"): loop(plant=NAN, before_step=CLIP[:-1] + ", error_if_nonfinite=True)"),
    ("spike", "stop"): loop(
        loss="F.cross_entropy(model(inputs), labels) * (1 + 999 * ((rank, epoch, number) == (1, 5, 7)))",  # noqa: E501
        train="for epoch in range(6): train()",
    ),
    ("shared loss", "stop"): loop(plant=NAN, start="dist.all_reduce(inputs)"),
    ("joined", "skip"): loop(
        plant=NAN, start="if not rank and number == 3: break", train="with model.join(): train()"
    ),
    ("unsynced gradient", "stop"): loop(**ROOT, wrap="model = net"),
    ("slow", "skip"): loop(plant=f"{NAN}; x[75] = x[59]", wrap=SLOW),
    ("many", "skip"): loop(plant="y[1::2] = -100"),
    ("unsynced", "skip"): loop(plant=NAN, wrap="model = net"),
    ("two machines", "stop"): loop(plant=NAN),
    ("two machines, gradient", "stop"): loop(**ROOT),
    ("fsdp", "skip"): loop(wrap=FSDP, plant=IGNORED),
    ("fsdp", "stop"): loop(wrap=FSDP, plant=IGNORED),
}
# In these, only rank 1 learns of the fault.
ALONE = ("own test", "unsynced", "unsynced gradient", "joined")


class Ending(NamedTuple):
    summary: object
    error: str | None
    weights: object
    bare_weights: object  # of a healthy run without the watcher
    is_finite: bool  # the buffers too
    missed: list[str]  # the topics on which it has waited for the other rank in vain
    files: list[str]  # in its `out`


def weights_of(variables):
    return torch.cat([local_values(p).flatten() for p in variables["net"].parameters()])


def run(source, mode, is_alone):
    missed, gather = [], Ranks.gather

    def noting(self, topic, value, seconds):
        answers = gather(self, topic, value, 0 if is_alone or not seconds else 60)
        missed.extend([topic] if answers is None else [])
        return answers

    bare = weights_of(run_script(source)[0]) if mode == "healthy" else None
    with mock.patch.object(Ranks, "gather", noting):
        watched = watch(source, may_fail=True, on_nan="stop" if mode == "healthy" else mode)
    torch.distributed.barrier()
    state = watched.variables["net"].state_dict().values()
    is_finite = all(local_values(tensor).isfinite().all() for tensor in state)
    error, weights = watched.error and repr(watched.error), weights_of(watched.variables)
    files = sorted(os.listdir("watched"))
    return Ending(watched.summary, error, weights, bare, is_finite, missed, files)


def read_own(folder):
    """Read an incident through this rank's `out`, as another machine would have to."""
    return read_incident(Path("watched", Path(folder).name).absolute())


def one_rank(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    endings = {}
    for number, ((name, mode), source) in enumerate(SCENARIOS.items()):
        # Each rank writes its own copy of the script.
        shared, own = folder / str(number), folder / str(number) / f"rank {rank}"
        own.mkdir(parents=True)
        is_apart = name.startswith("two machines")
        out = shared / (f"disk {rank}" if is_apart else "disk")
        out.mkdir(exist_ok=True)
        (own / "watched").symlink_to(out)
        store, timeout = (shared / "store").as_uri(), timedelta(minutes=1)
        torch.distributed.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
        host = mock.patch("socket.gethostname", return_value=out.name)
        reading = mock.patch(
            "trainvet.loop.watching.response.incident_writer.read_incident", read_own
        )
        with contextlib.chdir(own), host, reading:
            endings[name, mode] = tuple(run(source, mode, is_alone=name in ALONE))
        torch.distributed.destroy_process_group()
    (folder / f"rank_{rank}.pickle").write_bytes(pickle.dumps(endings))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from unittest import mock

    import torch._dynamo  # once, before the forks
    import torch.distributed.fsdp
    import torch.distributed.optim
    from watching import run_script, watch

    from trainvet.loop.incidents.reading import read_incident
    from trainvet.loop.tensors import local_values
    from trainvet.loop.watching.response.ranks import Ranks

    gc.freeze()  # so that each search of the heap is short
    torch.multiprocessing.start_processes(one_rank, (Path(sys.argv[1]),), 2, start_method="fork")
