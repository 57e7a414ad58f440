"""Make a call again, and leave no trace of it.

The call is made on a copy of the model's Python objects, so that counters, caches and hidden states
advance only there. The copy's tensors share their memory with the model's, since a second set of
weights may not fit. What the call writes to that memory is undone.
"""

import copy
import inspect
import io
import random
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainvet.loop.frames import is_users_class, is_users_function
from trainvet.loop.probes.calls import HALF_DTYPES, Call, ProbeError, autocast_dtype
from trainvet.loop.tensors import has_plain_values
from trainvet.setups.model_copy import Copier
from trainvet.setups.wrappers import unwrap
from trainvet.user_code.random_state import random_state, set_random_state

_SHARDING_PACKAGES = (
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "torch.distributed.tensor",
    "torch.distributed._tensor",
    "deepspeed",
    "fairscale",
)
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")
_UNDECLARED_WRITES = ("running_mean", "running_var")  # the schemas of batch norm omit these
_SHARED = frozenset([bool, int, float, str, type(None), *weakref.ProxyTypes])
_MAX_ARRAY_BYTES = 1 << 26  # a larger array holds data, and is shared


class CallCopy(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    originals: dict[int, Any]  # by the id of each object's copy


@contextmanager
def isolated(call: Call) -> Iterator[CallCopy]:
    """Yield a copy of the call. Making it within this context changes nothing outside it.

    Each copy starts from the same state of the model and of the random generators.
    """
    _refuse_unless_copyable(call.module)
    with ExitStack() as stack:
        stack.callback(set_random_state, random_state())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(torch.no_grad())
        copier = _CallCopier(call)
        module, args, kwargs = map(copier.copy, (call.module, call.args, call.kwargs))
        _lend_globals(call.module, copier, stack)
        for device, dtype in call.autocast.items():
            if dtype or autocast_dtype(device):
                stack.enter_context(torch.autocast(device, dtype, bool(dtype), cache_enabled=False))
        stack.enter_context(_UndoWrites())
        originals = {id(made): original for original, made in copier.copies.values()}
        yield CallCopy(module, args, kwargs, originals)


def _refuse_unless_copyable(model: nn.Module) -> None:
    kinds = {type(part) for part in (*model.modules(), *model.parameters())}
    if any(issubclass(kind, torch.jit.ScriptModule) for kind in kinds):
        raise ProbeError("a TorchScript module cannot be run again safely")
    if any(base.__module__.startswith(_SHARDING_PACKAGES) for k in kinds for base in k.__mro__):
        raise ProbeError("a sharded model cannot be run on one rank alone")


class _CallCopier(Copier):
    def __init__(self, call: Call) -> None:
        super().__init__(self._values)
        self.call = call

    def copy(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)][1]
        if type(value) in _SHARED:
            return value
        if type(value) in (dict, OrderedDict, set) and not value:  # most of a module, so for speed
            return self._remember(value, type(value)())
        if isinstance(value, nn.Module):
            return self._module(unwrap(value))
        if isinstance(value, torch.Generator):
            return self._remember(value, torch.Generator(value.device).set_state(value.get_state()))
        is_small_array = isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES
        if is_small_array or isinstance(value, deque):
            return self._remember(value, copy.copy(value))
        if type(value) in (random.Random, np.random.RandomState, np.random.Generator):
            return self._remember(value, copy.deepcopy(value))
        return super().copy(value, depth)

    def _module(self, module: nn.Module) -> nn.Module:
        made: nn.Module = super().copy(module)
        vars(made).pop("_compiled_call_impl", None)  # `Module.compile` bound it to the original
        if isinstance(made, nn.SyncBatchNorm):  # use this rank's statistics
            vars(made)["forward"] = MethodType(_BatchNorm.forward, made)
        return made

    def _tensor(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.call.substitutes:
            return self._values(self.call.passed_for(tensor))
        return super()._tensor(tensor) if type(tensor) in (Tensor, nn.Parameter) else tensor

    def _values(self, tensor: Tensor) -> Tensor:
        if self.call.is_widened and tensor.dtype in HALF_DTYPES:
            return tensor.float()
        # Unlike `detach`, `data` has a version counter of its own, so a pending backward is safe.
        return tensor.data


def _lend_globals(model: nn.Module, copier: Copier, stack: ExitStack) -> None:
    """Until the stack closes, bind the globals and class attributes of user code to copies.

    A forward hook often keeps activations in a global, where the script's loss then finds them.
    """
    pending: list[Any] = []
    for module in model.modules():
        pending += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        pending.append(inspect.unwrap(type(module).forward))
    classes = {b for module in model.modules() for b in type(module).__mro__ if is_users_class(b)}
    seen: set[tuple[int, str]] = set()
    while pending:
        function = pending.pop()
        function = getattr(function, "__func__", function)
        if not is_users_function(function):
            continue
        for name in function.__code__.co_names:
            for owner in (function.__globals__, *classes):
                names = owner if isinstance(owner, dict) else vars(owner)
                if name not in names or (id(owner), name) in seen:
                    continue
                seen.add((id(owner), name))
                bind = owner.__setitem__ if isinstance(owner, dict) else partial(setattr, owner)
                if isinstance(value := names[name], FunctionType):
                    pending.append(value)
                elif not hasattr(value, "__get__"):
                    stack.callback(bind, name, value)
                    bind(name, copier.copy(value))


class _UndoWrites(TorchDispatchMode):
    """Refuses collectives, and on exit undoes each write to memory that is older than itself."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.new_memory: set[int] = set()
        self.old_values: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in _COLLECTIVES:
            raise ProbeError("the model's forward communicates with other ranks")
        kwargs, schema = kwargs or {}, func._schema
        for position, argument in enumerate(schema.arguments):
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written or argument.name in _UNDECLARED_WRITES:
                self._save(args[position] if position < len(args) else kwargs.get(argument.name))
        result = func(*args, **kwargs)
        is_new = type(result) is Tensor and not schema.returns[0].alias_info
        if is_new and (address := _address(result)):
            self.new_memory.add(address)
        return result

    def _save(self, written: object) -> None:
        for tensor in tree_leaves(written):
            if isinstance(tensor, Tensor) and _address(tensor) not in self.new_memory:
                self.old_values.append((tensor.detach(), tensor.clone()))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for tensor, values in reversed(self.old_values):
            tensor.data.copy_(values)


def _address(tensor: Tensor) -> int:
    """Return the address of its storage, or 0 if it has none."""
    return tensor.untyped_storage().data_ptr() if has_plain_values(tensor) else 0
