"""One model of the script: its parameters, its wrappers and copies of its buffers."""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainvet.loop.ranks.parallelism import sharded_by
from trainvet.loop.tensors import has_plain_values, norms, stamp_of
from trainvet.setups.wrappers import unwrap

_MAX_COPIED = 1 << 16  # values. A larger buffer, such as a mask, is copied once it has changed.


class Slot(NamedTuple):
    """The place of a buffer, whose tensor the script may replace."""

    buffers: dict[str, Any]
    name: str

    @property
    def tensor(self) -> Any:
        return self.buffers[self.name] if self.name in self.buffers else None  # noqa: SIM401 (scripted)

    @property
    def is_statistic(self) -> bool:
        """Whether it is a normalization layer's, which is never meant to hold NaN or Inf."""
        return self.name in ("running_mean", "running_var")


class Model:
    """A module that the script calls from outside any other."""

    def __init__(self, module: nn.Module) -> None:
        self.class_name = type(unwrap(module)).__name__
        self.module = weakref.ref(module)
        self.is_trained = False  # it has been called with gradients
        self._layout = _layout_of(module)
        self.may_have_changed = False  # Comparing the layout is too slow for every call.
        # Under `functional_call` it holds other tensors in their place.
        self.parameters = [p for p in module.parameters() if isinstance(p, nn.Parameter)]
        self._lazy = list(filter(nn.parameter.is_lazy, (*self.parameters, *module.buffers())))
        self.is_sharded = bool(sharded_by([module], self.parameters))
        wrappers = [m for m in module.modules() if isinstance(m, DistributedDataParallel)]
        self._wrappers = weakref.WeakSet(wrappers)
        self.replicated = {id(p) for wrapper in wrappers for p in wrapper.parameters()}
        self._shared = self.replicated or set(map(id, self.parameters))
        slots = [
            Slot(part._buffers, name)
            for part in module.modules()
            for name, _ in part._buffers.items()
        ]
        slots = [slot for slot in slots if has_plain_values(slot.tensor)]
        self._copied = [slot for slot in slots if slot.tensor.numel() <= _MAX_COPIED]
        self._large = [(s, stamp_of(s.tensor)) for s in slots if s.tensor.numel() > _MAX_COPIED]
        self.finite = _finite(self._copied)  # A mask may start with -Inf.
        self._stamps: list[object] = []
        self._copies: list[Tensor] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []

    def is_outdated(self, module: nn.Module) -> bool:
        """Whether the module has gained or lost layers or buffers, or has initialized lazy ones."""
        if self._lazy and not all(map(nn.parameter.is_lazy, self._lazy)):
            return True
        is_due, self.may_have_changed = self.may_have_changed, False
        return is_due and _layout_of(module) != self._layout

    def may_share(self, parameter: Tensor) -> bool:
        """Whether its gradient may go to other ranks. FSDP computes with tensors of its own."""
        return self.is_sharded or id(parameter) in self._shared

    @property
    def has_synced_all_ranks(self) -> bool:
        """Whether DDP has averaged over all ranks. Under Join, some only pretend to take part."""
        return any(
            wrapper.require_forward_param_sync
            and not wrapper._join_config.enable
            and torch.distributed.is_initialized()
            and wrapper.process_group.size() == torch.distributed.get_world_size()
            for wrapper in self._wrappers
        )

    def copy_buffers(self) -> None:
        if changed := [slot for slot, stamp in self._large if stamp_of(slot.tensor) != stamp]:
            self._large = [entry for entry in self._large if stamp_of(entry[0].tensor) == entry[1]]
            self._copied += changed
            self.finite += _finite(changed)
        if not (sources := [slot.tensor for slot in self._copied]):
            return
        # A quantization observer resizes its buffers, and `to` replaces them.
        stamps: list[object] = [
            None if s is None else (s.data_ptr(), s.shape, s.dtype) for s in sources
        ]
        if stamps == self._stamps:
            for copies, tensors in self._groups:
                torch._foreach_copy_(copies, tensors)
        else:
            self._stamps = stamps
            with torch.inference_mode(False):  # Such copies can be written to in any mode.
                self._allocate([None if s is None else s.detach() for s in sources])

    def _allocate(self, sources: list[Any]) -> None:
        """Copy the buffers, in groups of one dtype and device, so that each takes one kernel."""
        self._copies = [None if source is None else source.clone() for source in sources]  # type: ignore[misc]
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for copy, source in zip(self._copies, sources, strict=True):
            if source is not None:
                copies, tensors = groups.setdefault((source.device, source.dtype), ([], []))
                copies.append(copy)
                tensors.append(source)
        self._groups = list(groups.values())

    def earlier_buffers(self) -> Iterator[tuple[Slot, Tensor]]:
        pairs = zip(self._copied, self._copies, strict=False)
        return ((slot, copy) for slot, copy in pairs if copy is not None)


def _layout_of(module: nn.Module) -> list[tuple[int, int]]:
    """Return the id and the number of buffers of each layer that has parameters or buffers."""
    return [
        (id(part), sum(buffer is not None for _, buffer in part._buffers.items()))
        for part in module.modules()
        if len(part._buffers) or len(part._parameters)
    ]


def _finite(slots: list[Slot]) -> list[Slot]:
    floats = [slot for slot in slots if slot.tensor is not None and slot.tensor.is_floating_point()]
    sizes = norms([slot.tensor for slot in floats], 1)
    return [slot for slot, size in zip(floats, sizes, strict=True) if math.isfinite(size)]
