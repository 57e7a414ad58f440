"""A call of a model, kept so that it can be made again with other tensors."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from trainvet.conventions.name_words import vocabulary, word_set
from trainvet.loop.events import Forward
from trainvet.loop.frames import Site, site_here, stack
from trainvet.loop.tensors import tensors_by_path
from trainvet.setups.model_copy import Copier
from trainvet.setups.wrappers import unwrap

HALF_DTYPES = (torch.float16, torch.bfloat16)
# In the names of arguments that describe the data, and may not take just any value.
_AUXILIARY = vocabulary("mask masks label labels length lengths lens position positions edge adj")


class ProbeError(Exception):
    """A probe cannot tell. Its text is the reason."""


@dataclass(frozen=True, eq=False)
class Call:
    """A module and its arguments.

    Attributes:
        site: Where the script made it.
        autocast: The dtype for each type of device, or None if autocast was off there.
        substitutes: What to pass instead of some of the arguments' tensors, by their ids.
        is_widened: Whether to turn 16-bit weights and inputs into float32.
    """

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    autocast: dict[str, torch.dtype | None]
    substitutes: dict[int, Tensor] = field(default_factory=dict)
    is_widened: bool = False

    @classmethod
    def of(cls, forward: Forward) -> Self:
        """Keep a call that is about to be made. Its arguments are copied, as it may change them."""
        module, copier = unwrap(forward.module), _ArgumentCopier(lambda t: t.detach().clone())
        devices = {parameter.device.type for parameter in module.parameters()}
        autocast = {device: autocast_dtype(device) for device in devices - {"meta"}}
        args, kwargs = copier.copy(forward.args), copier.copy(forward.kwargs)
        return cls(module, args, kwargs, site_here(module), autocast)

    def inputs(self) -> list[tuple[str, Tensor]]:
        """Return the tensors among the arguments, with their names and in the signature's order."""
        arguments: object = (self.args, self.kwargs)
        with suppress(TypeError, ValueError):  # a hook may rearrange the arguments
            bound = inspect.signature(self.module.forward).bind(*self.args, **self.kwargs)
            arguments = bound.arguments
        return list(named_tensors(arguments))

    def data_inputs(self) -> list[Tensor]:
        """Return the inputs that are not masks, labels, lengths or positions."""
        return [
            tensor
            for name, tensor in self.inputs()
            if tensor.dtype != torch.bool and not word_set(name) & _AUXILIARY
        ]

    def passed_for(self, tensor: Tensor) -> Tensor:
        return self.substitutes.get(id(tensor), tensor)

    def passing(self, substitutes: Mapping[Tensor, Tensor]) -> Self:
        by_id = {id(tensor): substitute for tensor, substitute in substitutes.items()}
        return replace(self, substitutes=self.substitutes | by_id)

    def in_float32(self) -> Self | None:
        """Return the call with 16-bit floats widened, or None if it has none."""
        has_halves = any(p.dtype in HALF_DTYPES for p in self.module.parameters())
        if has_halves or any(self.autocast.values()):
            return replace(self, autocast=dict.fromkeys(self.autocast), is_widened=True)
        return None

    def with_rows(self, rows: slice, size: int, axis: int) -> Self:
        """Keep only these rows of every input that has `size` of them, on `axis` if it can be.

        On a GPU, an index out of range does not just raise: it leaves the device unusable.
        """
        cut = {}
        for _, tensor in self.inputs():
            if axes := [n for n in (axis, 0, 1) if tensor.shape[n : n + 1] == (size,)]:
                index = (slice(None),) * axes[0] + (rows,)
                cut[tensor] = self.passed_for(tensor)[index].contiguous()
            elif not (tensor.is_cpu or tensor.is_floating_point() or tensor.dtype == torch.bool):
                raise ProbeError("an input may hold indices of the rows that would be cut")
        return self.passing(cut)


def running_forward() -> Forward | None:
    """Return the outermost running `forward` method of a trained module, however it was called."""
    for frame in reversed([frame for frame in stack() if frame.f_code.co_name == "forward"]):
        names, rest, keywords, values = inspect.getargvalues(frame)
        module = values.get(names[0]) if names else None
        if isinstance(module, nn.Module) and module is unwrap(module) and is_trained(module):
            split = frame.f_code.co_argcount
            args = (*map(values.get, names[1:split]), *values.get(rest or "", ()))
            kwargs = {name: values.get(name) for name in names[split:]}
            kwargs |= values.get(keywords or "", {})
            return Forward(module, args, kwargs, torch.is_grad_enabled())
    return None


def is_in_transform() -> bool:
    """Whether `vmap` or `torch.func.grad` is running, whose tensors must not be kept."""
    return torch._C._are_functorch_transforms_active()


def is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class _ArgumentCopier(Copier):
    def copy(self, value: Any, depth: int = 0) -> Any:
        return value if isinstance(value, nn.Module) else super().copy(value, depth)


def named_tensors(value: object) -> Iterator[tuple[str, Tensor]]:
    """Yield the dense tensors in arguments or outputs, each with the innermost name above it."""
    for path, tensor in tensors_by_path(value, depth=4, opaque=(PackedSequence,)):
        if tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            yield next((key for key in reversed(path) if isinstance(key, str)), ""), tensor


def autocast_dtype(device: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if is_on else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
