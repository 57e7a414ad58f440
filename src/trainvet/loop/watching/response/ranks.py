"""How the ranks of a distributed run come to act together.

No collective is ever started, since one that a rank misses would hang the run. A bad loss is put
into the gradient, which the run spreads anyway. Then each rank knows that something is wrong, and
they tell each other the rest through the process group's store, where a wait has a time limit.
"""

import json
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from trainvet.loop.graph import nodes_behind
from trainvet.loop.tensors import local_values, start_norms
from trainvet.loop.watching.models import Models
from trainvet.loop.watching.readings import is_loss
from trainvet.loop.watching.watched_model import Model

_POLL_SECONDS = 0.01
_SMALL_GRADIENT = 1 << 16  # values


class Ranks:
    def __init__(self) -> None:
        self.rank, self.world_size = 0, 1
        self._missed: dict[str, str] = {}  # for each topic, the last meeting that a rank has missed

    def join(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank = torch.distributed.get_rank()
            self.world_size = torch.distributed.get_world_size()

    def gather(self, topic: str, value: Any, seconds: float) -> list[Any] | None:
        """Return each rank's value, or on all ranks None if one is late.

        Until that rank has come, nobody waits under this topic again.
        """
        if self.world_size == 1:
            return [value]
        if not torch.distributed.is_initialized() or torch.distributed.get_backend() == "mpi":
            return None  # There is no store.
        store: Any = torch.distributed.distributed_c10d._get_default_store()
        # torchrun's store outlives a restart of the ranks.
        prefix = f"trainvet/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{topic}"
        deadline = time.monotonic() + seconds
        with suppress(RuntimeError):  # The rank that serves the store may have ended.
            missed = self._missed.get(topic)
            if missed and store.add(f"{missed}/count", 0) < self.world_size:
                return None
            # Meetings are counted, since the ranks' steps differ after uneven inputs.
            meeting = f"{prefix}/{store.add(f'{prefix}/of {self.rank}', 1)}"
            store.append(f"{meeting}/values", json.dumps([self.rank, value]) + "\n")
            if store.add(f"{meeting}/count", 1) < self.world_size:
                while not store.check([meeting]) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)  # `store.wait` would log errors of its own.
                outcome = "missed"
            else:
                outcome = "met"
            # The first to set the outcome decides for all, also if the last comes just too late.
            if store.compare_set(meeting, "", outcome) == b"met":
                values = dict(map(json.loads, store.get(f"{meeting}/values").splitlines()))
                return [values[rank] for rank in range(self.world_size)]
            self._missed[topic] = meeting
        return None

    def spread_faults(self, roots: list[Tensor], models: Models) -> ExitStack:
        """Until the result is closed, a bad loss or buffer makes one gradient of each model NaN.

        In a healthy step that gradient is multiplied by 1, which needs no wait for the device.
        Only running statistics count as buffers here, since another may have become a mask.
        """
        hooks = ExitStack()
        values = [local_values(root).reshape(()) for root in roots if is_loss(root)]
        statistics = [slot.tensor for slot in models.finite_buffers if slot.is_statistic]
        values += start_norms(statistics, 1)
        if values:
            factor = torch.stack([v.to(values[0].device) for v in values]).mul(0).sum().add(1)
            for parameter in self._small_parameters(roots, models.trained_in_step):
                hook = parameter.register_hook(lambda g: g if g is None else g * factor.to(g))  # type: ignore[no-untyped-call]
                hooks.enter_context(hook)
        return hooks

    def _small_parameters(self, roots: list[Tensor], models: list[Model]) -> Iterable[Tensor]:
        """Return a small parameter of each model, among those that this step has used."""
        best: dict[Model | None, tuple[tuple[bool, int], Tensor]] = {}
        wanted: set[Model | None] = set(models) or {None}
        for node in nodes_behind(root.grad_fn for root in roots):
            if isinstance(parameter := getattr(node, "variable", None), nn.Parameter):
                owner = next((model for model in models if model.may_share(parameter)), None)
                # FSDP gives each rank some rows of a gradient, and a rank may get none.
                rows = len(parameter) if parameter.ndim else 1
                may_miss_a_shard = bool(owner and owner.is_sharded and rows % self.world_size)
                cost = may_miss_a_shard, parameter.numel()
                if owner not in best or cost < best[owner][0]:
                    best[owner] = cost, parameter
                if cost <= (False, _SMALL_GRADIENT):
                    wanted.discard(owner)
            if not wanted:
                break
        return [parameter for _, parameter in best.values()]
